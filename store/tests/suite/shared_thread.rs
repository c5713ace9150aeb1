//! The store's work and its small actors run on the thread that a proc's plugins share.

use actix_mesh::plugin::ProcExt;
use actix_mesh_integration::{data::random, process::PATIENCE};
use actix_tensor_store::{Dtype, Error, Store};
use futures_util::future::join;

use crate::{Home, assert_says, dict};

async fn local_store(home: &Home) -> Store {
    let store = Store::start(&home.proc, "store").await.unwrap();
    store.add_volume(None).await.unwrap();
    store
}

#[actix::test]
async fn a_get_on_the_shared_thread_is_refused_since_its_drop_would_hang() {
    let home = Home::start().await;
    let store = local_store(&home).await;
    store.put("key", vec![1, 2, 3]).await.unwrap();

    let thread = home.proc.shared_thread().unwrap();
    let get = async move { store.get("key").await };
    let outcome = thread.handle().unwrap().spawn(get).await.unwrap();

    assert_says(outcome, "shared thread");
}

#[actix::test]
async fn bytes_that_are_too_many_to_copy_on_the_shared_thread_come_back() {
    let home = Home::start().await;
    let store = local_store(&home).await;
    let value = random(3 << 20, 1);

    store.put("key", value.clone()).await.unwrap();

    assert!(store.get("key").await.unwrap().into_bytes() == Some(value));
}

#[actix::test]
async fn a_waiting_pull_hears_that_its_publishers_proc_has_stopped() {
    let home = Home::start().await;
    let tensors = |seed| dict([("w", &home.random(Dtype::U8, &[8], seed))]);
    let _publisher = home.publisher(&tensors(1)).await;
    let subscriber = home.subscriber(&tensors(2)).await;
    subscriber.pull().await.unwrap();

    let pull = || subscriber.pull().version(1).timeout(PATIENCE);
    let stop = async {
        // This asks after the other pull has, so by its answer that one is waiting.
        subscriber.pull().available().await.unwrap();
        home.proc.stop().await;
    };
    let (waited, ()) = join(pull().available(), stop).await;
    assert!(
        matches!(waited, Err(Error::PublisherGone { .. })),
        "{waited:?}"
    );

    // The thread is still there, for calls that come later.
    let late = pull().await;
    assert!(matches!(late, Err(Error::PublisherGone { .. })), "{late:?}");
}
