//! The layouts that inference engines have, and the snapshots that are made to suit them.

use actix_mesh::Proc;
use actix_rdma::{Rdma, Transport};
use actix_tensor_store::{
    Dtype, Error, Feed, Publisher, Pulled, StateDict, Subscriber, Tensor, bf16, f16, shard_key,
};
use fastrand::Rng;

use crate::{
    Home, assert_says, bytes, dict,
    layouts::{Ranges, Shard, Whole},
};

/// The most versions that it takes a rank to hear of a subscriber, which is told without a wait.
const PATIENCE: usize = 1000;

fn rounded(whole: &Whole, dtype: Dtype) -> Whole {
    let values = whole
        .bytes
        .as_chunks()
        .0
        .iter()
        .copied()
        .map(f32::from_le_bytes);
    let bytes = match dtype {
        Dtype::BF16 => values
            .flat_map(|value| bf16::from_f32(value).to_le_bytes())
            .collect(),
        Dtype::F16 => values
            .flat_map(|value| f16::from_f32(value).to_le_bytes())
            .collect(),
        _ => whole.bytes.clone(),
    };

    let shape = whole.shape.clone();
    Whole {
        dtype,
        shape,
        bytes,
    }
}

/// One rank's boxes of a tensor.
struct Boxes(Vec<Shard>);

impl Boxes {
    fn new(whole: &Whole, boxes: impl IntoIterator<Item = Ranges>, rng: &mut Rng) -> Self {
        Self(
            boxes
                .into_iter()
                .map(|ranges| Shard::new(whole, ranges, rng))
                .collect(),
        )
    }

    fn state_dict(&self) -> StateDict {
        let entry = |(index, shard): (_, &Shard)| (shard_key("w", index), shard.tensor.clone());
        self.0.iter().enumerate().map(entry).collect()
    }

    fn fill(&self, whole: &Whole) {
        self.0.iter().for_each(|shard| shard.fill(whole));
    }

    fn hold(&self, whole: &Whole) -> bool {
        self.0.iter().all(|shard| shard.holds(whole))
    }
}

/// Cuts one dimension into `sections` x `ranks` uneven parts, and gives each rank one of each
/// section, as tensor parallelism does with a fused matrix.
fn fused(whole: &Whole, ranks: usize, rng: &mut Rng) -> Vec<Vec<Ranges>> {
    let dim = rng.usize(..whole.shape.len());
    let parts = ranks * rng.usize(1..=3);

    let mut cuts: Vec<_> = (1..parts).map(|_| rng.usize(..=whole.shape[dim])).collect();
    cuts.extend([0, whole.shape[dim]]);
    cuts.sort_unstable();

    let mut by_rank = vec![Vec::new(); ranks];
    for (part, ends) in cuts.windows(2).enumerate() {
        let mut ranges: Ranges = whole.shape.iter().map(|size| 0..*size).collect();
        ranges[dim] = ends[0]..ends[1];
        by_rank[part % ranks].push(ranges);
    }
    by_rank
}

async fn publish(publisher: &Publisher, tensors: &StateDict, is_piecemeal: bool) {
    let mut update = publisher.update().unwrap();
    if is_piecemeal {
        for (key, tensor) in tensors {
            update.add(&dict([(key, tensor)])).await.unwrap();
        }
    }
    update.commit().await.unwrap();
}

#[actix::test]
async fn fused_and_stacked_layouts_agree_with_plain_slicing_as_engines_come() {
    let home = Home::start().await;

    for seed in 0..40 {
        let rng = &mut Rng::with_seed(seed);
        let feed = Feed::start(&home.proc, &format!("feed-{seed}"))
            .await
            .unwrap();
        let shape = match rng.bool() {
            true => vec![rng.usize(100..300), rng.usize(200..400)],
            false => vec![rng.usize(2..5), rng.usize(50..100), rng.usize(150..250)],
        };
        let mut whole = Whole::new(Dtype::F32, &shape, seed);

        let mut trainers = Vec::new();
        let ranks = rng.usize(1..=2);
        for (rank, boxes) in fused(&whole, ranks, rng).into_iter().enumerate() {
            let boxes = Boxes::new(&whole, boxes, rng);
            let builder = Publisher::builder(&feed).rank(rank, ranks);
            let publisher = builder.start(&home.proc, &boxes.state_dict()).await;
            trainers.push((publisher.unwrap(), boxes));
        }

        let mut generators = Vec::new();
        for version in 1..=5 {
            whole = Whole::new(Dtype::F32, &shape, rng.u64(..));
            for (publisher, boxes) in &trainers {
                boxes.fill(&whole);
                publish(publisher, &boxes.state_dict(), rng.bool()).await;
            }

            // A new engine finds a version that was made for the others.
            if version % 2 == 1 {
                let dtype = rng.choice([Dtype::F32, Dtype::BF16, Dtype::F16]).unwrap();
                let like = rounded(&whole, dtype);
                for boxes in fused(&whole, rng.usize(1..=3), rng) {
                    let boxes = Boxes::new(&like, boxes, rng);
                    let builder = Subscriber::builder(&feed).cast(true).relay(rng.bool());
                    let subscriber = builder.start(&home.proc, &boxes.state_dict()).await;
                    generators.push((subscriber.unwrap(), boxes, dtype));
                }
            }

            for (subscriber, boxes, dtype) in &generators {
                assert_eq!(subscriber.pull().await.unwrap().version(), version);
                assert!(
                    boxes.hold(&rounded(&whole, *dtype)),
                    "seed {seed}, version {version}"
                );
            }
        }
    }
}

/// Publishes and pulls until a pull reads exactly `len` bytes.
async fn pull_until_it_reads(publisher: &Publisher, subscriber: &Subscriber, len: usize) -> Pulled {
    for _ in 0..PATIENCE {
        publisher.publish().await.unwrap();
        let pulled = subscriber.pull().await.unwrap();
        if pulled.bytes() == len {
            return pulled;
        }
    }
    panic!("no snapshot came to suit the subscriber");
}

#[actix::test]
async fn the_source_casts_and_gathers_columns_and_a_newcomer_still_gets_float32() {
    let home = Home::on(Transport::Tcp).await;
    let whole = Whole::new(Dtype::F32, &[512, 256], 1);
    let weight = Tensor::new(whole.bytes.clone(), Dtype::F32, &whole.shape).unwrap();
    let publisher = home.publisher(&dict([("w", &weight)])).await;

    let columns = home.random(Dtype::BF16, &[512, 64], 2);
    let columns = columns.shard_of(&whole.shape, &[0, 64]).unwrap();
    let builder = Subscriber::builder(&home.feed).cast(true);
    let narrow = builder
        .start(&home.proc, &dict([("w", &columns)]))
        .await
        .unwrap();

    assert!(narrow.pull().await.unwrap().bytes() > 2 * columns.byte_len());
    let pulled = pull_until_it_reads(&publisher, &narrow, columns.byte_len()).await;
    assert!(bytes(&columns) == rounded(&whole, Dtype::BF16).slice(&vec![0..512, 64..128]));

    // These read the very version that has the rounded copy.
    let follower = Subscriber::builder(&home.feed).follow(&home.proc).await;
    let model = follower.unwrap().latest().await.unwrap();
    assert_eq!(model.version(), pulled.version());
    assert!(model.bytes("w").unwrap() == whole.bytes);

    let uncast = home.subscriber(&dict([("w", &columns)])).await;
    assert_says(uncast.pull().await, "its dtype is F32");
}

#[actix::test]
async fn on_one_host_even_a_first_pull_reads_no_gaps_between_columns() {
    let builder = Proc::builder().secret("shared").plugin(Rdma::default());
    let trainer = builder.clone().start().await.unwrap();
    let generator = builder.start().await.unwrap();
    let feed = Feed::start(&trainer, "feed").await.unwrap();

    let whole = Whole::new(Dtype::BF16, &[512, 256], 1);
    let weight = Tensor::new(whole.bytes.clone(), Dtype::BF16, &whole.shape).unwrap();
    let weights = dict([("w", &weight)]);
    let publisher = Publisher::builder(&feed).start(&trainer, &weights).await;
    let _publisher = publisher.unwrap();

    let columns = Tensor::new(vec![0; 512 * 64 * 2], Dtype::BF16, &[512, 64]).unwrap();
    let columns = columns.shard_of(&whole.shape, &[0, 64]).unwrap();
    let tensors = dict([("w", &columns)]);
    let subscriber = Subscriber::builder(&feed).start(&generator, &tensors).await;

    let pulled = subscriber.unwrap().pull().await.unwrap();
    assert_eq!(pulled.bytes(), columns.byte_len());
    assert!(bytes(&columns) == whole.slice(&vec![0..512, 64..128]));
}

#[actix::test]
async fn a_rounded_copy_never_takes_the_room_of_a_version() {
    let home = Home::start().await;
    let weight = home.random(Dtype::F32, &[256, 256], 1);
    let builder = Publisher::builder(&home.feed)
        .snapshots(2)
        .memory_limit(2 * weight.byte_len());
    let publisher = builder
        .start(&home.proc, &dict([("w", &weight)]))
        .await
        .unwrap();

    let narrow = dict([("w", &home.random(Dtype::BF16, &[256, 256], 2))]);
    let builder = Subscriber::builder(&home.feed).cast(true);
    let subscriber = builder.start(&home.proc, &narrow).await.unwrap();

    for _ in 0..10 {
        publisher.publish().await.unwrap();
        let pulled = subscriber.pull().await.unwrap();
        assert_eq!(pulled.bytes(), weight.byte_len());
    }
}

#[actix::test]
async fn added_tensors_may_share_a_buffer_and_fill_tied_ones_only_if_they_are_equal() {
    let home = Home::start().await;
    let values = [1, 2, 2].map(|seed| bytes(&home.random(Dtype::U8, &[1000], seed)));
    let buffer = home.random(Dtype::U8, &[1000], 0);

    let prepared = Publisher::builder(&home.feed)
        .open(&home.proc)
        .await
        .unwrap();
    let mut update = prepared.update().unwrap();
    for (name, values) in ["first", "second", "tied"].into_iter().zip(&values) {
        buffer.copy_from_slice(values).unwrap();
        update.add(&dict([(name, &buffer)])).await.unwrap();
    }
    update.commit().await.unwrap();
    let _publisher = prepared.join().await.unwrap();

    let [first, second] = [3, 4].map(|seed| home.random(Dtype::U8, &[1000], seed));
    let model = dict([("first", &first), ("second", &second), ("tied", &second)]);
    home.subscriber(&model).await.pull().await.unwrap();
    assert!([bytes(&first), bytes(&second)] == values[..2]);

    let wrongly_tied = dict([("first", &second), ("second", &second)]);
    let refused = home.subscriber(&wrongly_tied).await.pull().await;
    assert_says(refused, "shares memory");
    assert!(bytes(&second) == values[1]);
}

#[actix::test]
async fn a_version_that_lacks_a_tensor_or_has_one_twice_is_never_published() {
    let home = Home::start().await;
    let [matrix, other] = [1, 2].map(|seed| home.random(Dtype::BF16, &[128, 128], seed));
    let builder = Publisher::builder(&home.feed).fp8(|name| name.ends_with("proj"));

    let unjoinable = builder.clone().open(&home.proc).await.unwrap();
    assert_says(unjoinable.join().await, "commit a first version");
    let publisher = builder
        .start(&home.proc, &dict([("proj", &matrix)]))
        .await
        .unwrap();

    let mut update = publisher.update().unwrap();
    update.add(&dict([("w", &matrix)])).await.unwrap();
    let misaligned = other.clone().shard_of(&[512, 128], &[64, 0]).unwrap();
    assert_says(
        update.add(&dict([("proj", &misaligned)])).await,
        "multiples of 128",
    );
    assert_says(update.commit().await, "could not be added");

    for clash in ["proj", "proj_scale_inv"] {
        let mut update = publisher.update().unwrap();
        update.add(&dict([("proj", &matrix)])).await.unwrap();
        update.add(&dict([(clash, &other)])).await.unwrap();
        assert_says(update.commit().await, "given twice");
    }
    assert_eq!(publisher.version(), 0);
}

#[actix::test]
async fn wrappers_are_seen_through_and_what_is_left_is_named() {
    let home = Home::start().await;
    let [up, down, dest] = [1, 2, 3].map(|seed| home.random(Dtype::U8, &[8], seed));
    let untouched = bytes(&dest);
    let names = ["module._orig_mod.mlp.up", "module._orig_mod.mlp.down"];
    let _publisher = home
        .publisher(&dict([(names[0], &up), (names[1], &down)]))
        .await;

    let misspelt = home.subscriber(&dict([("mlp.dwn", &dest)])).await;
    let Err(Error::MissingKey(missing)) = misspelt.pull().await else {
        panic!("the name is missing");
    };
    assert!(missing == "mlp.dwn" && missing.nearest() == [names[1], names[0]]);

    let builder = Subscriber::builder(&home.feed).strict(true);
    let strict = builder.start(&home.proc, &dict([("mlp.up", &dest)])).await;
    assert_says(strict.unwrap().pull().await, names[1]);
    assert_eq!(bytes(&dest), untouched);

    let lenient = home.subscriber(&dict([("mlp.up", &dest)])).await;
    assert_eq!(lenient.pull().await.unwrap().untaken(), [names[1]]);
    assert_eq!(bytes(&dest), bytes(&up));
}

#[actix::test]
async fn the_store_takes_and_fills_several_boxes_of_a_tensor_in_reused_memory() {
    let home = Home::start().await;
    let (store, _host) = home.store(None).await;
    let shape = [300, 400];

    for seed in 0..12 {
        // Three puts in a row have the same sizes, so the third takes the first one's memory.
        let rng = &mut Rng::with_seed(seed / 3);
        let whole = Whole::new(Dtype::F32, &shape, seed);
        let source = Boxes::new(&whole, fused(&whole, 1, rng).remove(0), rng);
        source.fill(&whole);
        store
            .put_state_dict("model", source.state_dict())
            .await
            .unwrap();

        for boxes in fused(&whole, 2, rng) {
            let dest = Boxes::new(&whole, boxes, rng);
            store
                .get_state_dict_into("model", &dest.state_dict())
                .await
                .unwrap();
            assert!(dest.hold(&whole), "seed {seed}");
        }
    }
}
