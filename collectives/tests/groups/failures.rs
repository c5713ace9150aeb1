//! Collectives that can't succeed fail on every rank, and the group goes on.

use actix_collectives::{Algorithm, Array, Dtype, Error, Group, Reduction, Work};

use crate::world::{BRIEFLY, LARGE, World, random};

fn array(dtype: Dtype, count: usize) -> Array {
    Array::new(random(count * dtype.size(), 1), dtype).unwrap()
}

fn parts(on: &Group, count: usize) -> Vec<Array> {
    (0..on.size()).map(|_| array(Dtype::I32, count)).collect()
}

async fn assert_usable(world: &World) {
    let data = Vec::from_iter(
        world
            .ranks
            .iter()
            .map(|on| Array::from_slice(&[1u64 << on.rank()])),
    );

    world
        .all(|on| on.all_reduce(&data[on.rank()], Reduction::Sum))
        .await;

    assert!(
        data.iter()
            .all(|sum| sum.to_vec::<u64>().unwrap() == [(1 << data.len()) - 1])
    );
    assert_eq!(world.exposures(), 0);
}

type Call = fn(&Group) -> Work<()>;

/// No two of these agree.
const CALLS: [Call; 16] = [
    |on| on.barrier(),
    |on| on.all_reduce(&array(Dtype::I32, 8), Reduction::Sum),
    |on| on.all_reduce(&array(Dtype::I32, 8), Reduction::Max),
    |on| on.all_reduce(&array(Dtype::F32, 8), Reduction::Sum),
    |on| on.all_reduce(&array(Dtype::I32, 0), Reduction::Sum),
    |on| {
        on.with_algorithm(Algorithm::HalvingDoubling)
            .all_reduce(&array(Dtype::U8, LARGE), Reduction::Sum)
    },
    |on| {
        on.with_algorithm(Algorithm::Ring)
            .all_reduce(&array(Dtype::U8, LARGE), Reduction::Sum)
    },
    |on| on.broadcast(&array(Dtype::I32, 8), 0),
    |on| on.with_label("pixels").broadcast(&array(Dtype::I32, 8), 0),
    |on| on.broadcast(&array(Dtype::I32, 8), 1),
    |on| on.reduce(&array(Dtype::U8, LARGE), Reduction::Sum, 1),
    |on| on.all_gather(&array(Dtype::I32, 8), &parts(on, 8)),
    |on| on.all_gather(&array(Dtype::I32, 9), &parts(on, 9)),
    |on| on.gather(&array(Dtype::I32, 8), &parts(on, 8), 0),
    |on| on.scatter(&parts(on, 8), &array(Dtype::I32, 8), 0),
    |on| on.reduce_scatter(&parts(on, 8), &array(Dtype::I32, 8), Reduction::Sum),
];

#[actix::test]
async fn any_two_calls_that_disagree_fail_on_every_rank() {
    let mut rng = fastrand::Rng::with_seed(1);
    for size in [2, 3, 4, 7] {
        let world = World::new(size).await;

        for (a, b) in (0..CALLS.len()).flat_map(|a| (0..a).map(move |b| (a, b))) {
            let camp = rng.usize(1..(1 << size) - 1);
            let errors = world
                .errors(|on| CALLS[if camp >> on.rank() & 1 == 1 { a } else { b }](on))
                .await;

            assert!(
                errors
                    .iter()
                    .all(|error| matches!(error, Error::Mismatch { .. })),
                "{a}, {b}, {camp:b}: {errors:?}"
            );
        }

        assert_usable(&world).await;
    }
}

#[actix::test]
async fn one_part_of_the_wrong_length_fails_every_rank_and_is_named() {
    let world = World::new(5).await;

    for count in [8, LARGE / 4] {
        let inputs = |on: &Group| {
            let mut inputs = parts(on, count);
            inputs[1] = array(Dtype::I32, count + usize::from(on.rank() == 3));
            inputs
        };
        let named = format!(
            "rank 3 sends {} elements where rank 1 expects {count}",
            count + 1
        );

        let mut errors = world
            .errors(|on| on.all_to_all(&inputs(on), &parts(on, count)))
            .await;
        errors.extend(
            world
                .errors(|on| on.gather(&inputs(on)[1], &parts(on, count), 1))
                .await,
        );

        assert!(
            errors
                .iter()
                .all(|error| error.to_string().contains(&named)),
            "{errors:?}"
        );
    }

    assert_usable(&world).await;
}

#[actix::test]
async fn one_bad_call_fails_every_rank_with_its_reason() {
    let world = World::new(3).await;
    let bad: [(Call, &str); 6] = [
        (|on| on.broadcast(&array(Dtype::U8, 1), 3), "no rank 3"),
        (
            |on| on.all_reduce(&array(Dtype::F32, 1), Reduction::BitOr),
            "BitOr needs integers",
        ),
        (
            |on| on.all_gather(&array(Dtype::I32, 1), &[]),
            "gave 0 outputs",
        ),
        (
            |on| on.all_gather(&array(Dtype::F32, 1), &parts(on, 1)),
            "one dtype",
        ),
        (
            |on| on.reduce_scatter(&parts(on, 2), &array(Dtype::I32, 1), Reduction::Sum),
            "has 2 elements",
        ),
        (|on| on.refuse("the loader is empty"), "the loader is empty"),
    ];

    for (call, reason) in bad {
        let only_on_rank_1 = |on: &Group| match on.rank() {
            1 => call(on),
            _ => on.barrier(),
        };

        for error in world.errors(only_on_rank_1).await {
            assert!(
                matches!(error, Error::Invalid { rank: 1, .. })
                    && error.to_string().contains(reason),
                "{error}"
            );
        }
    }

    assert_usable(&world).await;
}

#[actix::test]
async fn a_timeout_or_an_abort_fails_that_collective_on_the_late_rank_too() {
    let world = World::new(2).await;
    let sum = |on: &Group| on.all_reduce(&array(Dtype::I32, LARGE), Reduction::Sum);
    let error = sum(&world.ranks[0].with_timeout(BRIEFLY))
        .await
        .unwrap_err();

    assert!(matches!(&error, Error::Timeout { rank: 0, awaited, .. } if *awaited == [1]));
    assert_eq!(sum(&world.ranks[1]).await, Err(error));

    // The middle one of three is given up while it waits for its turn.
    let [first, second, third] = [(); 3].map(|()| sum(&world.ranks[0]));
    second.cancel();

    assert!(matches!(
        second.await,
        Err(Error::Cancelled { rank: 0, .. })
    ));

    sum(&world.ranks[1]).await.unwrap();

    assert!(matches!(
        sum(&world.ranks[1]).await,
        Err(Error::Cancelled { rank: 0, .. })
    ));

    sum(&world.ranks[1]).await.unwrap();
    assert_eq!((first.await, third.await), (Ok(()), Ok(())));

    assert_usable(&world).await;
}

#[actix::test]
async fn queued_collectives_run_in_the_order_of_their_calls() {
    let world = World::new(3).await;
    let data = [(); 3].map(|()| Array::from_slice(&vec![1u64; 30_000]));
    let queue = |on: &Group| {
        for _ in 0..19 {
            on.all_reduce(&data[on.rank()], Reduction::Sum).detach();
        }
        on.all_reduce(&data[on.rank()], Reduction::Sum)
    };

    world.all(queue).await;

    assert!(
        data.iter()
            .all(|data| data.to_vec::<u64>().unwrap() == vec![3u64.pow(20); 30_000])
    );
}

#[actix::test]
async fn leaving_or_stopping_ends_pending_ops_at_both_ends() {
    for stops in [false, true] {
        let world = World::new(3).await;
        let pending = |on: &Group| {
            (
                on.barrier(),
                on.recv(2 - on.rank(), 0, random(1, 0)),
                on.send(2 - on.rank(), 1, random(LARGE, 0)),
            )
        };
        let ops = [pending(&world.ranks[0]), pending(&world.ranks[2])];

        if stops {
            world.procs[2].stop().await;
        } else {
            world.ranks[2].leave().await.unwrap();
        }

        for (on, (barrier, receive, send)) in [0, 2].into_iter().zip(ops) {
            for result in [
                barrier.await,
                receive.await.map(drop),
                send.await,
                world.ranks[on].barrier().await,
            ] {
                assert!(
                    matches!(result, Err(Error::Gone { rank: 2, .. })),
                    "{result:?} on {on}"
                );
            }
        }
    }
}

/// Memory whose owner panics when it gets it back.
struct Treacherous(#[allow(dead_code, reason = "it only keeps the memory")] Vec<u8>);

impl Drop for Treacherous {
    fn drop(&mut self) {
        panic!("the owner objects");
    }
}

#[allow(unsafe_code)]
fn treacherous() -> Array {
    let mut bytes = vec![0; 8];
    // SAFETY: the vector lives as long as the region, and nothing else uses it.
    let region =
        unsafe { actix_rdma::Region::from_raw(bytes.as_mut_ptr(), 8, true, Treacherous(bytes)) };
    Array::new(region, Dtype::I32).unwrap()
}

#[actix::test]
async fn an_op_that_panics_ends_with_an_error() {
    let world = World::new(2).await;
    let [first, second] = &world.ranks[..] else {
        unreachable!()
    };

    let sum = first.all_reduce(&treacherous(), Reduction::Sum);
    let _either_way = second
        .all_reduce(&array(Dtype::I32, 2), Reduction::Sum)
        .await;
    let receive = first.recv(1, 7, treacherous());
    let _either_way = second.send(0, 7, &array(Dtype::I32, 2)).await;

    for error in [sum.wait().unwrap_err(), receive.wait().unwrap_err()] {
        let Error::Panicked {
            rank: 0, message, ..
        } = &error
        else {
            panic!("{error}");
        };
        assert_eq!(message, "the owner objects");
    }

    assert_usable(&world).await;
}

#[actix::test]
async fn a_panic_fails_the_collective_on_the_other_ranks_too() {
    let world = World::new(2).await;
    let [first, second] = &world.ranks[..] else {
        unreachable!()
    };

    // The sum times out behind the barrier, and panics as it lets go of its memory. By then this
    // thread has long let go of its own reference.
    let barrier = first.barrier();
    let impatient = first.with_timeout(20 * BRIEFLY);
    let sum = impatient.all_reduce(&treacherous(), Reduction::Sum);
    let error = sum.await.unwrap_err();

    assert!(matches!(error, Error::Panicked { rank: 0, .. }), "{error}");

    second.barrier().await.unwrap();
    barrier.await.unwrap();
    let late = second.all_reduce(&array(Dtype::I32, 2), Reduction::Sum);
    assert_eq!(late.await, Err(error));

    assert_usable(&world).await;
}

#[actix::test]
async fn ops_end_even_when_nothing_else_of_their_proc_is_left() {
    let mut world = World::new(2).await;
    let group = world.ranks.remove(0);
    let proc = world.procs.remove(0);

    let barrier = group.barrier();
    let receive = group.recv(1, 0, random(1, 0));
    drop(group);
    proc.stop().await;
    drop(proc);

    for result in [barrier.wait(), receive.wait().map(drop)] {
        assert!(matches!(result, Err(Error::Gone { .. })), "{result:?}");
    }
}
