//! Versions that arrive beside the live weights: fetches and applies, and immutable models.

use actix_mesh_integration::weights::{Model, checksums, perturb, set_step};
use actix_tensor_store::{Dtype, Error, Publisher, Subscriber, Tensor, bf16};
use futures_util::FutureExt;

use crate::{Home, UNTRAINED, assert_says, bytes, dict};

fn model() -> Model {
    Model::new([1_500_000, 0, 2, 40_000])
}

#[actix::test]
async fn a_fetch_ignores_holds_and_an_apply_needs_nobody() {
    let home = Home::start().await;
    let source = model().at(&home.rdma, 0);
    let dest = model().at(&home.rdma, UNTRAINED);
    let publisher = home.publisher(&source).await;
    let subscriber = home.subscriber(&dest).await;
    assert_says(subscriber.apply().await, "fetch first");

    let hold = subscriber.hold().await.unwrap();
    let fetched = subscriber.fetch().await.unwrap();
    assert_eq!((fetched.version(), fetched.bytes()), (0, model().bytes()));
    assert_eq!(subscriber.fetch().await.unwrap().bytes(), 0);
    assert_eq!(subscriber.version(), None);

    let mut applying = Box::pin(subscriber.apply());
    assert!((&mut applying).now_or_never().is_none());
    assert_eq!(checksums(&dest), home.sums_at(&model(), UNTRAINED));

    drop(publisher);
    drop(hold);
    assert_eq!(applying.await.unwrap(), 0);
    assert_eq!(checksums(&dest), home.sums_at(&model(), 0));
    assert_eq!(
        (subscriber.version(), subscriber.has_fetched()),
        (Some(0), false)
    );

    // A fetch that fails leaves the weights whole.
    let failed = subscriber.fetch().next().await;
    assert!(
        matches!(failed, Err(Error::PublisherGone { .. })),
        "{failed:?}"
    );
    assert_eq!(subscriber.hold().await.unwrap().version(), Some(0));
}

#[actix::test]
async fn a_waiting_fetch_holds_up_no_apply_and_a_pull_outdates_what_was_fetched() {
    let home = Home::start().await;
    let source = model().at(&home.rdma, 0);
    let dest = model().at(&home.rdma, UNTRAINED);
    let publisher = home.publisher(&source).await;
    let subscriber = home.subscriber(&dest).await;

    subscriber.fetch().await.unwrap();
    let waiting = actix::spawn(subscriber.fetch().next().into_future());
    assert_eq!(subscriber.apply().await.unwrap(), 0);

    set_step(&source, 1);
    publisher.publish().await.unwrap();
    assert_eq!(waiting.await.unwrap().unwrap().version(), 1);

    set_step(&source, 2);
    publisher.publish().await.unwrap();
    subscriber.pull().await.unwrap();
    assert_says(subscriber.apply().await, "a pull or a failed fetch");
    assert_eq!(checksums(&dest), home.sums_at(&model(), 2));
}

#[actix::test]
async fn a_fetch_fits_strided_shards_and_follows_a_change_of_shape() {
    let home = Home::start().await;
    let whole = home.random(Dtype::F32, &[64, 48], 1);
    let _publisher = home.publisher(&dict([("w", &whole)])).await;

    let own = home.random(Dtype::F32, &[64, 48], 2);
    let columns = own.slice(&[0..64, 8..24]).unwrap();
    let subscriber = home.subscriber(&dict([("w", &columns)])).await;
    subscriber.fetch().await.unwrap();
    subscriber.apply().await.unwrap();
    assert_eq!(
        bytes(&columns),
        bytes(&whole.slice(&[0..64, 8..24]).unwrap())
    );

    let all = dict([("w", &own)]);
    let fetched = subscriber.fetched().await.unwrap();
    assert_says(fetched.apply_into(&all).await, "fetch it again");

    subscriber.fetch().await.unwrap();
    subscriber
        .fetched()
        .await
        .unwrap()
        .apply_into(&all)
        .await
        .unwrap();
    assert_eq!(bytes(&own), bytes(&whole));
}

#[actix::test]
async fn fetches_and_models_take_deltas() {
    let home = Home::start().await;
    let source = model().at(&home.rdma, 0);
    let dest = model().at(&home.rdma, UNTRAINED);
    let builder = Publisher::builder(&home.feed).deltas(true);
    let publisher = builder.start(&home.proc, &source).await.unwrap();

    let subscriber = home.subscriber(&dest).await;
    subscriber.pull().await.unwrap();
    let follower = Subscriber::builder(&home.feed)
        .follow(&home.proc)
        .await
        .unwrap();
    let mut latest = follower.latest().await.unwrap();

    for step in 1..=4 {
        perturb(&source, 2, step);
        publisher.publish().await.unwrap();

        let fetched = subscriber.fetch().await.unwrap();
        assert!(fetched.is_delta() && fetched.bytes() < model().bytes() / 10);
        if step % 2 == 0 {
            subscriber.apply().await.unwrap();
            assert_eq!(checksums(&dest), checksums(&source));
        }

        latest = follower.after(&latest).await.unwrap();
        assert!(latest.pulled().is_delta());
        for (name, tensor) in &source {
            assert!(latest.bytes(name).unwrap() == bytes(tensor), "{name}");
        }
    }
}

#[actix::test]
async fn a_model_never_changes_and_its_memory_is_reused_once_it_is_let_go() {
    let home = Home::start().await;
    let weight = home.random(Dtype::BF16, &[300, 500], 0);
    let tied = dict([("w", &weight), ("tied", &weight)]);
    let publisher = home.publisher(&tied).await;
    let follower = Subscriber::builder(&home.feed)
        .follow(&home.proc)
        .await
        .unwrap();

    let first = follower.latest().await.unwrap();
    let first_bytes = bytes(&weight);
    assert_eq!(Vec::from_iter(first.names()), ["tied", "w"]);
    assert_eq!(first.shape("w").unwrap(), [300, 500]);
    assert_eq!(first.slice::<bf16>("w").unwrap().len(), 150_000);
    assert_eq!(
        first.bytes("w").unwrap().as_ptr(),
        first.bytes("tied").unwrap().as_ptr()
    );
    assert_says(first.slice::<f32>("w"), "its dtype is BF16");
    assert_says(first.bytes("v"), "there is no \"v\"");

    let mut latest = first.clone();
    let mut addresses = std::collections::HashSet::new();
    for step in 1..=20 {
        let new = bytes(&home.random(Dtype::BF16, &[300, 500], step));
        weight.copy_from_slice(&new).unwrap();
        publisher.publish().await.unwrap();

        latest = follower.after(&latest).await.unwrap();
        assert!(latest.version() == step && latest.bytes("w").unwrap() == new);
        addresses.insert(latest.bytes("w").unwrap().as_ptr());
    }

    assert_eq!(addresses.len(), 2);
    drop(follower);
    assert!(first.bytes("w").unwrap() == first_bytes);
}

#[actix::test]
async fn a_follower_takes_shards_and_casts_and_says_what_does_not_fit() {
    let home = Home::start().await;
    let values: Vec<_> = (0..8u8)
        .flat_map(|value| f32::from(value).to_le_bytes())
        .collect();
    let weight = Tensor::new(values, Dtype::F32, &[8]).unwrap();
    let _publisher = home.publisher(&dict([("w", &weight)])).await;

    let half = home
        .random(Dtype::BF16, &[2], 0)
        .shard_of(&[8], &[4])
        .unwrap();
    let like = dict([("w", &half)]);
    let builder = Subscriber::builder(&home.feed);

    let strict = builder
        .clone()
        .follow_like(&home.proc, &like)
        .await
        .unwrap();
    assert_says(strict.latest().await, "its dtype is F32");

    let casting = builder
        .cast(true)
        .follow_like(&home.proc, &like)
        .await
        .unwrap();
    let model = casting.latest().await.unwrap();
    assert_eq!(
        model.slice::<bf16>("w").unwrap(),
        [4.0, 5.0].map(bf16::from_f32)
    );
}
