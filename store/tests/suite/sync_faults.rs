//! Weight sync while its parties stop, die or are dropped.

use actix_mesh_integration::{
    process::eventually,
    weights::{
        Model, checksums,
        member::{Mode, Publish, Pull},
        spawn_member,
    },
};
use actix_rdma::{Rdma, Transport};
use actix_tensor_store::Error;
use futures_util::future::join_all;

use crate::{Home, UNTRAINED, assert_says, process_of, train_one_step};

#[actix::test]
async fn a_stopped_generator_delays_neither_the_others_nor_the_trainer() {
    let home = Home::start().await;
    let model = Model::new([300_000; 10]);
    let trainer = home.trainer(&model, Mode::Snapshots).await;
    let generators = join_all((0..4).map(|_| home.generator(&model, None))).await;

    let process = process_of(&generators[0]).await;
    let pull = || Pull { next: true };
    generators[0].send(pull()).await.unwrap().unwrap();

    // It is stopped while it waits for version 1, or before, and so may pin that without ever
    // reading it.
    let stalled = generators[0].send(pull());
    process_of(&generators[0]).await.suspend().await;

    for step in 1..=6 {
        train_one_step(&trainer).await;
        for generator in &generators[1..] {
            assert_eq!(
                generator.send(pull()).await.unwrap().unwrap().version(),
                step
            );
            home.assert_holds(generator, &model, step).await;
        }
    }

    process.resume();
    home.assert_holds(
        &generators[0],
        &model,
        stalled.await.unwrap().unwrap().version(),
    )
    .await;
}

#[actix::test]
async fn a_pull_that_fails_midway_says_that_the_destination_is_mixed() {
    let home = Home::on(Transport::Tcp).await;
    let model = Model::new([1000; 8]);
    // This one answers messages, but shares no transport with the subscriber.
    let unreadable = spawn_member(&home.proc, &model, 0, "shm").await;
    let publish = Publish {
        feed: home.feed.clone(),
        mode: Mode::Direct,
        rank: 1,
        ranks: 2,
        step: 0,
    };
    unreadable.send(publish).await.unwrap().unwrap();
    let _readable = home.trainer_at(&model, Mode::Direct, 0, 2, 0).await;

    let dest = model.at(&home.rdma, UNTRAINED);
    let subscriber = home.subscriber(&dest).await;
    assert_says(subscriber.pull().await, "the destination is mixed");
    let held = checksums(&dest);
    let published = home.sums_at(&model, 0);
    assert_eq!(
        (
            subscriber.version(),
            held.iter().filter(|sum| published.contains(sum)).count()
        ),
        (None, 4)
    );

    process_of(&unreadable).await.kill();
    let still = subscriber.pull().await;
    let Err(Error::Mixed(cause)) = still else {
        panic!("{still:?}")
    };
    assert!(
        matches!(*cause, Error::PublisherGone { rank: 1, .. }),
        "{cause:?}"
    );

    let _replacement = home.trainer_at(&model, Mode::Direct, 1, 2, 0).await;
    subscriber.pull().await.unwrap();
    assert_eq!(
        (subscriber.version(), checksums(&dest)),
        (Some(0), published)
    );
}

#[actix::test]
async fn a_dead_trainer_is_named_and_its_successor_followed() {
    let home = Home::start().await;
    let model = Model::new([1000; 3]);
    let trainer = home.trainer_at(&model, Mode::Direct, 0, 1, 7).await;
    let generator = home.generator(&model, None).await;
    assert_eq!(
        generator
            .send(Pull { next: true })
            .await
            .unwrap()
            .unwrap()
            .version(),
        7
    );

    let waiting = generator.send(Pull { next: true });
    process_of(&trainer).await.kill();
    assert!(matches!(
        waiting.await.unwrap(),
        Err(Error::PublisherGone { rank: 0, .. })
    ));
    home.assert_holds(&generator, &model, 7).await;

    // It counts from 0 again, in another mode.
    let _successor = home.trainer(&model, Mode::Snapshots).await;
    assert_eq!(
        generator
            .send(Pull { next: true })
            .await
            .unwrap()
            .unwrap()
            .version(),
        0
    );
    home.assert_holds(&generator, &model, 0).await;
}

#[actix::test]
async fn a_dropped_pull_never_disturbs_the_next_and_a_dropped_subscriber_leaves_nothing() {
    let home = Home::start_with(Rdma::default().transports([Transport::Tcp]), "").await;
    let model = Model::new([1 << 20; 8]);
    let trainer = home.trainer(&model, Mode::Snapshots).await;
    let dest = model.at(&home.rdma, UNTRAINED);
    let actors = home.proc.stats().actors;
    let subscriber = home.subscriber(&dest).await;

    train_one_step(&trainer).await;

    let expected = home.sums_at(&model, 1);
    for millis in 0..12 {
        let _ = tokio::time::timeout(
            std::time::Duration::from_millis(millis),
            subscriber.pull().version(0),
        )
        .await;
        subscriber.pull().version(1).await.unwrap();
        assert_eq!(checksums(&dest), expected);
    }

    drop(subscriber);
    eventually("its actor stopped", async || {
        home.proc.stats().actors == actors
    })
    .await;
}
