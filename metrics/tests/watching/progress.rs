use actix_rdma::{Rdma, Transport};
use actix_tensor_store::{Checkpoint, Feed, Progress, Publisher, Pull, Pulled, Subscriber};
use tracing::{Instrument, info_span};

use crate::{model, noise, reaches, start, traces::ended};

/// One tensor of a little over two steps.
const LEN: usize = (16 << 20) + 5;

/// Checks that the reports rise to a total that is what the pull has read.
async fn watch(pull: Pull) -> Pulled {
    let progress = Progress::new();
    let mut seen = Vec::new();

    let pull = pull.progress(&progress);
    let pulled = progress.during(pull, |done, total| seen.push((done, total)));
    let pulled = pulled.await.unwrap();

    assert!(seen.is_sorted(), "{seen:?}");
    assert!(
        seen.iter().all(|(_, total)| *total == pulled.bytes()),
        "{seen:?}"
    );
    assert_eq!(seen.last(), Some(&(pulled.bytes(), pulled.bytes())));
    pulled
}

#[actix::test]
async fn a_pull_reports_by_every_way() {
    let trainer = start(Transport::Shm).await;
    let generator = start(Transport::Shm).await;
    let feed = Feed::start(&trainer, "reported").await.unwrap();

    let mut bytes = noise(LEN);
    let weights = model(bytes.clone());
    let builder = Publisher::builder(&feed).deltas(true);
    let publisher = builder.start(&trainer, &weights).await.unwrap();

    let subscribe = async |relay| {
        let tensors = model(vec![0; LEN]);
        let builder = Subscriber::builder(&feed).relay(relay);
        (builder.start(&generator, &tensors).await.unwrap(), tensors)
    };

    let (plain, tensors) = subscribe(false).await;
    watch(plain.pull()).instrument(info_span!("steps")).await;
    assert!(tensors["w"].to_vec().unwrap() == bytes);
    assert_eq!(ended("steps/pull/transfer").len(), 3);

    bytes[LEN / 2] ^= 1;
    weights["w"].copy_from_slice(&bytes).unwrap();
    publisher.publish().await.unwrap();
    let delta = watch(plain.pull()).await;
    assert!(delta.is_delta() && delta.bytes() > 0);

    let (first, _) = subscribe(true).await;
    let (second, tensors) = subscribe(true).await;
    assert_eq!(watch(first.pull()).await.relayed_bytes(), 0);
    let relayed = watch(second.pull()).await.relayed_bytes();
    assert!(relayed > 0 && tensors["w"].to_vec().unwrap() == bytes);

    let fetched = watch(plain.fetch()).await.bytes();
    assert_eq!(watch(plain.fetch()).await.bytes(), 0);

    let all = 3 * LEN + delta.bytes() + fetched;
    reaches(&generator, "pull_bytes_total", &[], all).await;
    reaches(&generator, "pull_relayed_bytes_total", &[], relayed).await;
    reaches(&trainer, "served_pull_bytes_total", &[], all - relayed).await;
}

#[actix::test]
async fn a_save_and_a_load_report() {
    let proc = start(Transport::Loopback).await;
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    let bytes = noise(LEN);
    let progress = Progress::new();

    let checkpoint = Checkpoint::from(model(bytes.clone()));
    checkpoint.save_with_progress(&path, &progress).unwrap();
    assert_eq!(progress.get(), Some((LEN, LEN)));

    let rdma = Rdma::of(&proc).unwrap();
    let loaded = Checkpoint::load_with_progress(&rdma, &path, &progress).unwrap();
    let file_len = path.metadata().unwrap().len() as usize;
    assert_eq!(progress.get(), Some((file_len, file_len)));
    assert!(loaded.tensors["w"].to_vec().unwrap() == bytes);
    assert!(!progress.is_shared());
}
