//! The types that have no arithmetic: they can be moved, or are refused.

use actix_collectives::{Array, Dtype, Error, Group, Reduction, Work};

use crate::world::{LARGE, World, assert_holds, random};

/// Each with a part of the cure that its error must give.
const ONLY_MOVED: [(Dtype, &str); 7] = [
    (Dtype::BOOL, "view it as U8"),
    (Dtype::C64, "twice as many F32"),
    (Dtype::F8_E5M2, "convert it"),
    (Dtype::F8_E4M3, "convert it"),
    (Dtype::F8_E8M0, "convert it"),
    (Dtype::F8_E4M3FNUZ, "convert it"),
    (Dtype::F8_E5M2FNUZ, "convert it"),
];

type Reducing = fn(&Group, &Array, Reduction) -> Work<()>;

fn array(dtype: Dtype, count: usize, seed: usize) -> Array {
    Array::new(random(count * dtype.size(), seed as u64), dtype).unwrap()
}

#[actix::test]
async fn types_of_whole_bytes_can_be_moved() {
    let world = World::new(3).await;

    for (dtype, _) in ONLY_MOVED {
        for count in [5, LARGE] {
            let len = count * dtype.size();
            let data = [0, 1, 2].map(|rank| array(dtype, count, rank));
            assert_eq!(data[0].len(), count);

            let gathered = [9; 3].map(|seed| array(dtype, count, seed));
            world
                .all(|on| on.gather(&data[on.rank()], &gathered, 1))
                .await;
            for (seed, part) in (0..).zip(&gathered) {
                assert_holds(part.region(), len, seed);
            }

            world.all(|on| on.broadcast(&data[on.rank()], 2)).await;
            for copy in &data {
                assert_holds(copy.region(), len, 2);
            }

            let send = world.ranks[1].send(0, 0, &gathered[1]);
            world.ranks[0].recv(1, 0, &data[0]).await.unwrap();
            send.await.unwrap();
            assert_holds(data[0].region(), len, 1);
        }
    }
}

#[actix::test]
async fn reducing_a_type_with_no_arithmetic_fails_every_rank_and_changes_nothing() {
    let world = World::new(2).await;
    let calls: [Reducing; 3] = [
        |on, data, reduction| on.all_reduce(data, reduction),
        |on, data, reduction| on.reduce(data, reduction, 0),
        |on, data, reduction| on.reduce_scatter(&[data.clone(), data.clone()], data, reduction),
    ];
    let reductions = [Reduction::Sum, Reduction::Average, Reduction::BitOr];

    for (dtype, cure) in ONLY_MOVED {
        let data = array(dtype, 4, 1);
        let cause = format!("{dtype} can be moved but not reduced");

        for (call, reduction) in calls
            .into_iter()
            .flat_map(|call| reductions.map(|r| (call, r)))
        {
            let by_all = world.errors(|on| call(on, &data, reduction)).await;
            let by_one = world
                .errors(|on| match on.rank() {
                    0 => on.barrier(),
                    _ => call(on, &data, reduction),
                })
                .await;

            for error in by_all.into_iter().chain(by_one) {
                let Error::Invalid { reason, .. } = &error else {
                    panic!("{error}");
                };
                assert!(reason.contains(&cause) && reason.contains(cure), "{error}");
            }
        }
        assert_holds(data.region(), 4 * dtype.size(), 1);
    }

    world.all(Group::barrier).await;
}

#[actix::test]
async fn types_of_one_size_are_told_apart() {
    let world = World::new(2).await;
    let dtypes = [Dtype::F8_E4M3, Dtype::F8_E5M2];

    let broadcast = |on: &Group| on.broadcast(&array(dtypes[on.rank()], 4, 1), 0);
    for error in world.errors(broadcast).await {
        assert!(matches!(error, Error::Mismatch { .. }), "{error}");
    }
}

#[test]
fn no_array_of_a_packed_type_can_be_made() {
    for dtype in [Dtype::F4, Dtype::F6_E2M3, Dtype::F6_E3M2] {
        for len in [0, 1, 3, 12] {
            let error = Array::new(random(len, 1), dtype).unwrap_err();

            let Error::Array { reason, .. } = &error else {
                panic!("{error}");
            };
            assert!(reason.contains(&format!("{dtype}, whose elements are packed")));
            assert!(reason.contains("move its bytes as U8"));
        }
    }
}
