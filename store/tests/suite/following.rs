//! Sync follows the tensors that each side has now, and nothing changes them behind their user.

use actix_mesh_integration::{
    process::eventually,
    weights::{Model, checksums, member::Mode, set_step},
};
use actix_rdma::Transport;
use actix_tensor_store::{Dtype, Error, Publisher, Store, Subscriber};
use futures_util::{FutureExt, future::join};

use crate::{BRIEF, Home, UNTRAINED, assert_says, bytes, dict, process_of};

#[actix::test]
async fn an_update_that_is_dropped_leaves_the_last_version_to_be_pulled() {
    let home = Home::start().await;
    let model = Model::new([1000, 2]);
    let source = model.at(&home.rdma, 0);
    let dest = model.at(&home.rdma, UNTRAINED);
    let publisher = home.publisher(&source).await;
    let subscriber = home.subscriber(&dest).await;

    let mut update = publisher.update().unwrap();
    set_step(&source, 1);
    assert_eq!(subscriber.pull().await.unwrap().version(), 0);
    update.capture(&source).await.unwrap();
    drop(update);
    assert_eq!(subscriber.pull().await.unwrap().version(), 0);
    assert_eq!(checksums(&dest), home.sums_at(&model, 0));
}

#[actix::test]
async fn each_version_may_have_other_memory_names_and_layouts_at_both_ends() {
    let home = Home::start().await;
    for mode in [Mode::Direct, Mode::Snapshots, Mode::Deltas] {
        let first = home.random(Dtype::U8, &[4, 6], 0);
        let builder = mode
            .apply(Publisher::builder(&home.feed))
            .attach(b"first".to_vec());
        let publisher = builder
            .start(&home.proc, &dict([("w", &first)]))
            .await
            .unwrap();
        let dest = home.random(Dtype::U8, &[4, 6], 9);
        let subscriber = home.subscriber(&dict([("w", &dest)])).await;

        assert_eq!(subscriber.pull().await.unwrap().attachments(), [b"first"]);

        publisher.unbind();
        subscriber.unbind().await.unwrap();
        assert_says(subscriber.pull().await, "give some to read_into");

        let shapes = [
            ("w", Dtype::U8, 6),
            ("w", Dtype::U8, 6),
            ("w", Dtype::F32, 6),
            ("v", Dtype::F32, 9),
        ];
        for (version, (name, dtype, columns)) in (1..).zip(shapes) {
            let source = home.random(dtype, &[4, columns], version);
            let mut update = publisher.update().unwrap();
            update.capture(&dict([(name, &source)])).await.unwrap();
            assert_eq!(update.commit().await.unwrap(), version);

            let part = [1..3, version as usize..6];
            let dest = home.random(dtype, &[4, columns], 9).slice(&part).unwrap();
            let reserved = subscriber.pull().next().reserve().await.unwrap();
            assert_eq!(
                reserved
                    .read_into(&dict([(name, &dest)]))
                    .await
                    .unwrap()
                    .version(),
                version
            );
            assert_eq!(
                bytes(&dest),
                bytes(&source.slice(&part).unwrap()),
                "{mode:?} {version}"
            );
        }

        assert_says(publisher.update().unwrap().commit().await, "capture some");
    }
}

#[actix::test]
async fn a_pull_under_way_keeps_the_layout_of_its_version() {
    let home = Home::start().await;
    let [old, new, dest] =
        [(8, 1), (3, 2), (8, 3)].map(|(len, seed)| home.random(Dtype::U8, &[len], seed));
    let publisher = home.publisher(&dict([("w", &old)])).await;
    let subscriber = home.subscriber(&dict([("w", &dest)])).await;
    let reserved = subscriber.pull().reserve().await.unwrap();

    for _ in 0..3 {
        let mut update = publisher.update().unwrap();
        update.capture(&dict([("other", &new)])).await.unwrap();
        update.commit().await.unwrap();
    }

    reserved.read().await.unwrap();
    assert_eq!(bytes(&dest), bytes(&old));
}

#[actix::test]
async fn a_reservation_that_is_read_past_its_deadline_times_out_and_writes_nothing() {
    let home = Home::start().await;
    let [source, dest] = [1, 2].map(|seed| home.random(Dtype::U8, &[8], seed));
    let before = bytes(&dest);
    let publisher = home.publisher(&dict([("w", &source)])).await;
    let subscriber = home.subscriber(&dict([("w", &dest)])).await;
    let reserved = loop {
        if let Ok(reserved) = subscriber.pull().timeout(BRIEF).reserve().await {
            break reserved;
        }
    };

    // This one waits behind the reservation, until a later deadline than the reservation's.
    subscriber.pull().timeout(BRIEF).await.unwrap_err();
    for _ in 0..3 {
        publisher.publish().await.unwrap();
    }
    let error = reserved.read().await.unwrap_err();
    assert!(matches!(error, Error::Timeout { .. }), "{error}");
    assert_eq!(bytes(&dest), before);
}

#[actix::test]
async fn a_commit_during_which_a_tensor_changes_publishes_nothing() {
    let home = Home::start().await;
    let model = Model::new([8 << 20]);
    let source = model.at(&home.rdma, 0);
    let dest = model.at(&home.rdma, UNTRAINED);
    let publisher = home.publisher(&source).await;
    let subscriber = home.subscriber(&dest).await;

    set_step(&source, 1);
    let (committed, ()) = join(publisher.publish(), async { set_step(&source, 2) }).await;
    // It has the old values only if it had ended before the change began.
    let version = match committed {
        Ok(version) => version,
        Err(error) => {
            assert_says(
                Err::<(), _>(error),
                "\"00000\": it was changed during the commit",
            );
            0
        }
    };

    assert_eq!(subscriber.pull().await.unwrap().version(), version);
    assert_eq!(checksums(&dest), home.sums_at(&model, version));
}

#[actix::test]
async fn a_direct_publishers_change_outside_an_update_is_no_version() {
    let home = Home::start().await;
    let model = Model::new([1000]);
    let source = model.at(&home.rdma, 0);
    let dest = model.at(&home.rdma, UNTRAINED);
    let publisher = Publisher::builder(&home.feed)
        .direct()
        .start(&home.proc, &source)
        .await
        .unwrap();
    let subscriber = home.subscriber(&dest).await;

    set_step(&source, 1);
    assert_says(subscriber.pull().await, "changed outside an update");
    assert!(matches!(subscriber.hold().await, Err(Error::Mixed(_))));

    publisher.update().unwrap().commit().await.unwrap();
    subscriber.pull().await.unwrap();
    assert_eq!(subscriber.hold().await.unwrap().version(), Some(1));
    assert_eq!(checksums(&dest), home.sums_at(&model, 1));
}

#[actix::test]
async fn a_hold_and_a_pull_exclude_each_other() {
    let home = Home::start().await;
    let model = Model::new([1000; 3]);
    let _trainer = home.trainer(&model, Mode::Snapshots).await;
    let dest = model.at(&home.rdma, UNTRAINED);
    let subscriber = home.subscriber(&dest).await;

    let hold = subscriber.hold().await.unwrap();
    assert_says(subscriber.pull().timeout(BRIEF * 5).await, "deadline");
    let mut pull = subscriber.pull().reserve().await.unwrap().read().boxed();
    assert!((&mut pull).now_or_never().is_none() && subscriber.hold().now_or_never().is_none());
    assert_eq!(
        (hold.version(), checksums(&dest)),
        (None, home.sums_at(&model, UNTRAINED))
    );

    drop(hold);
    let (_, hold) = join(pull, subscriber.hold()).await;
    assert_eq!(
        (hold.unwrap().version(), checksums(&dest)),
        (Some(0), home.sums_at(&model, 0))
    );
}

#[actix::test]
async fn a_pull_that_is_not_awaited_does_not_begin_to_write() {
    let home = Home::start().await;
    let model = Model::new([1000]);
    let source = model.at(&home.rdma, 0);
    let dest = model.at(&home.rdma, UNTRAINED);
    let publisher = home.publisher(&source).await;
    let subscriber = home.subscriber(&dest).await;
    subscriber.pull().await.unwrap();

    let mut pull = subscriber.pull().next().into_future();
    assert!(tokio::time::timeout(BRIEF, &mut pull).await.is_err());
    set_step(&source, 1);
    publisher.publish().await.unwrap();
    assert_eq!(subscriber.pull().next().available().await.unwrap(), 1);
    assert_eq!(checksums(&dest), home.sums_at(&model, 0));
    assert_eq!(pull.await.unwrap().version(), 1);
}

#[actix::test]
async fn nothing_lands_once_a_pull_has_been_dropped() {
    let home = Home::on(Transport::Tcp).await;
    let model = Model::new([1 << 20; 16]);
    let trainer = home.trainer(&model, Mode::Snapshots).await;
    let dest = model.at(&home.rdma, UNTRAINED);
    let subscriber = home.subscriber(&dest).await;
    subscriber.pull().await.unwrap();

    let process = process_of(&trainer).await;
    let reserved = subscriber.pull().reserve().await.unwrap();
    process.suspend().await;
    tokio::select! {
        outcome = reserved.read() => panic!("it read from a stopped trainer: {outcome:?}"),
        () = eventually("it began to write", async || subscriber.version().is_none()) => {}
    }
    assert!(subscriber.idle().now_or_never().is_some());
    set_step(&dest, 7);
    process.resume();
    subscriber.pull().available().await.unwrap();
    assert_eq!(checksums(&dest), home.sums_at(&model, 7));
}

#[actix::test]
async fn an_empty_set_of_tensors_is_refused() {
    let home = Home::start().await;
    assert_says(
        Publisher::builder(&home.feed)
            .start(&home.proc, &dict([]))
            .await,
        "no tensors to publish",
    );
    assert_says(
        Subscriber::builder(&home.feed)
            .start(&home.proc, &dict([]))
            .await,
        "no tensors to pull into",
    );
}

#[actix::test]
async fn a_stores_feeds_leave_nothing_behind() {
    let home = Home::start().await;
    let before = home.proc.stats().actors;
    let store = Store::start(&home.proc, "store").await.unwrap();
    assert!(Store::start(&home.proc, "store").await.is_err());
    let [source, dest] = [1, 2].map(|seed| dict([("w", &home.random(Dtype::U8, &[8], seed))]));

    for round in 0..50 {
        let feed = store.feed(&(round % 40).to_string()).await.unwrap();
        let _publisher = Publisher::builder(&feed)
            .start(&home.proc, &source)
            .await
            .unwrap();
        let subscriber = Subscriber::builder(&feed)
            .start(&home.proc, &dest)
            .await
            .unwrap();
        subscriber.pull().await.unwrap();
    }

    let is_back_to = async |count| {
        eventually("their actors stopped", async || {
            home.proc.stats().actors == count
        })
        .await
    };
    is_back_to(before + 2).await;
    store.shutdown().await.unwrap();
    is_back_to(before).await;
}
