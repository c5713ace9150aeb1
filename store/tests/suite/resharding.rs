//! Each side gets its own elements, however the two are sharded, strided, tied or cast.

use actix_mesh_integration::weights::perturb;
use actix_tensor_store::{Dtype, Error, Feed, Publisher, StateDict, Store, Subscriber, Tensor};
use fastrand::Rng;
use futures_util::future::try_join_all;

use crate::{
    Home, assert_says, bytes, dict,
    layouts::{Shard, Whole},
};

/// For each rank, a shard of each tensor.
fn shard(model: &[Whole], ranks: usize, rng: &mut Rng) -> Vec<Vec<Shard>> {
    let mut shards: Vec<Vec<_>> = (0..ranks).map(|_| Vec::new()).collect();
    for whole in model {
        for (rank, ranges) in whole.partition(ranks, rng).into_iter().enumerate() {
            shards[rank].push(Shard::new(whole, ranges, rng));
        }
    }
    shards
}

fn named(shards: &[Shard]) -> StateDict {
    shards
        .iter()
        .enumerate()
        .map(|(index, shard)| (index.to_string(), shard.tensor.clone()))
        .collect()
}

fn fill(ranks: &[Vec<Shard>], model: &[Whole]) {
    for shards in ranks {
        for (shard, whole) in shards.iter().zip(model) {
            shard.fill(whole);
        }
    }
}

fn holds(shards: &[Shard], model: &[Whole]) -> bool {
    shards
        .iter()
        .zip(model)
        .all(|(shard, whole)| shard.holds(whole))
}

/// Direct, snapshot and delta pulls in turn, with and without relays.
pub async fn sync_agrees_with_plain_slicing(home: &Home, seeds: std::ops::Range<u64>) {
    for seed in seeds {
        let rng = &mut Rng::with_seed(seed);
        let feed = Feed::start(&home.proc, &format!("feed-{seed}"))
            .await
            .unwrap();
        let mut model: Vec<_> = (0..4).map(|_| Whole::random(rng)).collect();

        let trainers = shard(&model, rng.usize(1..=5), rng);
        let mut generators = shard(&model, rng.usize(1..=4), rng);
        let relay = seed % 2 == 0;
        if relay {
            // Replicas of one generator, in memory of their own.
            generators = (0..3)
                .map(|_| shard(&model, 2, &mut Rng::with_seed(seed)).remove(0))
                .collect();
        }
        fill(&trainers, &model);

        let mut publishers = Vec::new();
        let mut subscribers = Vec::new();
        for (rank, shards) in trainers.iter().enumerate() {
            let builder = Publisher::builder(&feed)
                .rank(rank, trainers.len())
                .deltas(seed % 3 == 2);
            let builder = match seed % 3 {
                0 => builder.direct(),
                1 => builder.snapshots(1),
                _ => builder,
            };
            publishers.push(builder.start(&home.proc, &named(shards)).await.unwrap());
        }

        for shards in &generators {
            subscribers.push(
                Subscriber::builder(&feed)
                    .relay(relay)
                    .start(&home.proc, &named(shards))
                    .await
                    .unwrap(),
            );
        }

        for version in 0..2 {
            let pulls = try_join_all(
                subscribers
                    .iter()
                    .map(|subscriber| subscriber.pull().into_future()),
            )
            .await
            .unwrap();
            assert!(
                pulls.iter().all(|pulled| pulled.version() == version),
                "seed {seed}"
            );
            assert!(
                generators.iter().all(|shards| holds(shards, &model)),
                "seed {seed}, version {version}"
            );

            let updates: Vec<_> = publishers
                .iter()
                .map(|publisher| publisher.update().unwrap())
                .collect();
            for whole in &mut model {
                let tensor = Tensor::new(whole.bytes.clone(), whole.dtype, &whole.shape).unwrap();
                perturb(&dict([("", &tensor)]), 3, seed);
                whole.bytes = bytes(&tensor);
            }
            fill(&trainers, &model);
            try_join_all(updates.into_iter().map(|update| update.commit()))
                .await
                .unwrap();
        }
    }
}

#[actix::test]
async fn sync_agrees_with_plain_slicing_on_random_layouts() {
    sync_agrees_with_plain_slicing(&Home::start().await, 0..120).await;
}

pub async fn store_agrees_with_plain_slicing(store: &Store, seeds: std::ops::Range<u64>) {
    for seed in seeds {
        let rng = &mut Rng::with_seed(seed);
        let model: Vec<_> = (0..4).map(|_| Whole::random(rng)).collect();
        let writers = shard(&model, rng.usize(1..=5), rng);
        let readers = shard(&model, rng.usize(1..=4), rng);
        fill(&writers, &model);

        let put = async |rank| {
            store
                .with_rank(rank, writers.len())?
                .put_state_dict("model", named(&writers[rank]))
                .await
        };
        try_join_all((0..writers.len()).map(put)).await.unwrap();

        for shards in &readers {
            store
                .get_state_dict_into("model", &named(shards))
                .await
                .unwrap();
            assert!(holds(shards, &model), "seed {seed}");
        }

        for (value, whole) in store
            .get_state_dict("model")
            .await
            .unwrap()
            .into_values()
            .zip(&model)
        {
            assert!(
                bytes(&value.into_tensor().unwrap()) == whole.bytes,
                "seed {seed}"
            );
        }
    }
}

#[actix::test]
async fn the_store_agrees_with_plain_slicing_on_random_layouts() {
    let home = Home::start().await;
    store_agrees_with_plain_slicing(&home.store(None).await.0, 1000..1060).await;
}

#[actix::test]
async fn with_runs_of_a_kibibyte_only_the_bytes_needed_move() {
    let home = Home::start().await;
    let shape = [48, 3072];
    let whole = Whole::new(Dtype::BF16, &shape, 1);
    let source = Tensor::new(whole.bytes.clone(), whole.dtype, &shape).unwrap();

    // Rows, columns, both, and replicas. Cuts between columns fall on multiples of 512 elements.
    let layouts =
        [(1, 1, 3), (5, 1, 1), (1, 2, 1), (1, 3, 2), (2, 6, 1)].map(|(rows, columns, replicas)| {
            let cut = |dim: usize, parts: usize, index: usize| {
                shape[dim] * index / parts..shape[dim] * (index + 1) / parts
            };
            let part = |rank| {
                vec![
                    cut(0, rows, rank / columns % rows),
                    cut(1, columns, rank % columns),
                ]
            };
            (0..rows * columns * replicas).map(part).collect::<Vec<_>>()
        });

    for (index, from) in layouts.iter().enumerate() {
        let feed = Feed::start(&home.proc, &index.to_string()).await.unwrap();
        let mut publishers = Vec::new();
        for (rank, ranges) in from.iter().enumerate() {
            let tensors = dict([("w", &source.slice(ranges).unwrap())]);
            publishers.push(
                Publisher::builder(&feed)
                    .rank(rank, from.len())
                    .start(&home.proc, &tensors)
                    .await
                    .unwrap(),
            );
        }

        for (seed, ranges) in layouts.iter().flatten().enumerate() {
            let shard = Shard::new(&whole, ranges.clone(), &mut Rng::with_seed(seed as u64));
            let subscriber = Subscriber::builder(&feed)
                .start(&home.proc, &dict([("w", &shard.tensor)]))
                .await
                .unwrap();

            let moved = || {
                home.rdma
                    .stats()
                    .transport(actix_rdma::Transport::Loopback)
                    .bytes as usize
            };
            let before = moved();
            let pulled = subscriber.pull().await.unwrap();
            assert_eq!(
                [pulled.bytes(), moved() - before],
                [shard.tensor.byte_len(); 2]
            );
            assert!(shard.holds(&whole));
        }
    }
}

#[actix::test]
async fn tied_weights_move_once() {
    let home = Home::start().await;
    let [embedding, tied, first, second] =
        [1, 2, 3, 4].map(|seed| home.random(Dtype::BF16, &[700, 500], seed));
    let published = dict([
        ("embed", &embedding),
        ("head", &embedding),
        ("other", &home.random(Dtype::BF16, &[700, 500], 5)),
    ]);
    let _publisher = home.publisher(&published).await;

    let also_tied = dict([("alias", &tied), ("embed", &tied), ("head", &tied)]);
    for tensors in [also_tied, dict([("embed", &first), ("head", &second)])] {
        let subscriber = home.subscriber(&tensors).await;
        assert_eq!(
            subscriber.pull().await.unwrap().bytes(),
            embedding.byte_len()
        );
        assert!(
            tensors
                .values()
                .all(|tensor| bytes(tensor) == bytes(&embedding))
        );
    }

    let wrongly_tied = Subscriber::builder(&home.feed)
        .start(&home.proc, &dict([("embed", &tied), ("other", &tied)]))
        .await;
    assert_says(wrongly_tied.unwrap().pull().await, "but not at the source");
}

#[actix::test]
async fn a_cast_rounds_to_the_nearest_even_on_either_side() {
    const CASES: [(u32, u16); 8] = [
        (0x3f80_8000, 0x3f80), // a tie goes down to even
        (0x3f81_8000, 0x3f82), // and up to even
        (0x3f80_8001, 0x3f81),
        (0xbf80_7fff, 0xbf80),
        (0x7f7f_ffff, 0x7f80), // the largest overflows
        (0x0000_8001, 0x0001), // subnormals stay
        (0x8000_0000, 0x8000),
        (0x7f80_0001, 0x7fc0), // a NaN whose only set bit is cut off stays one
    ];
    let home = Home::start().await;
    let repeats = 600_000;
    let wide = CASES
        .map(|(wide, _)| wide.to_le_bytes())
        .as_flattened()
        .repeat(repeats);
    let narrow = CASES
        .map(|(_, narrow)| narrow.to_le_bytes())
        .as_flattened()
        .repeat(repeats);
    let published = dict([("w", &Tensor::new(wide, Dtype::F32, &[repeats, 8]).unwrap())]);

    for at_publisher in [false, true] {
        let builder = Publisher::builder(&home.feed);
        let dest = home.random(Dtype::BF16, &[repeats, 8], 1);
        let builder = if at_publisher {
            builder.cast(Dtype::BF16)
        } else {
            builder
        };
        let _publisher = builder.start(&home.proc, &published).await.unwrap();

        let subscriber = Subscriber::builder(&home.feed).cast(!at_publisher);
        let pulled = subscriber
            .start(&home.proc, &dict([("w", &dest)]))
            .await
            .unwrap()
            .pull()
            .await
            .unwrap();

        assert_eq!(
            pulled.bytes(),
            narrow.len() * if at_publisher { 1 } else { 2 }
        );
        assert!(bytes(&dest) == narrow);
    }
}

#[actix::test]
async fn a_destination_that_does_not_fit_is_named_and_left_alone() {
    let home = Home::start().await;
    let top = home
        .random(Dtype::F32, &[2, 4], 1)
        .shard_of(&[4, 4], &[0, 0])
        .unwrap();
    let _publisher = home.publisher(&dict([("w", &top)])).await;

    for (name, dtype, shape, words) in [
        ("other", Dtype::F32, [4, 4], "there is no \"other\""),
        (
            "w",
            Dtype::F32,
            [2, 8],
            "\"w\": its shape is [4, 4], but the destination's is [2, 8]",
        ),
        (
            "w",
            Dtype::BF16,
            [4, 4],
            "\"w\": its dtype is F32, but the destination's is BF16",
        ),
        (
            "w",
            Dtype::F32,
            [4, 4],
            "\"w\": no rank has its part [2..4, 0..4]",
        ),
    ] {
        let dest = home.random(dtype, &shape, 2);
        let subscriber = home.subscriber(&dict([(name, &dest)])).await;
        let outcome = subscriber.pull().await;
        assert!(
            !matches!(outcome, Err(Error::Mixed(_)))
                && bytes(&dest) == bytes(&home.random(dtype, &shape, 2))
        );
        assert_says(outcome, words);
    }

    let broadcast = Tensor::strided(vec![0; 16], Dtype::F32, &[4, 4], &[0, 1]).unwrap();
    assert_says(
        Subscriber::builder(&home.feed)
            .start(&home.proc, &dict([("w", &broadcast)]))
            .await,
        "share memory",
    );

    assert_says(
        Tensor::new(vec![0; 15], Dtype::F32, &[4]),
        "15 bytes can't hold",
    );
    assert_says(
        Tensor::new(vec![], Dtype::F32, &[usize::MAX, 2]),
        "too large",
    );
    assert_says(top.shard_of(&[4, 4], &[3, 0]), "not inside");
}
