//! Subscribers pass versions on to each other, and route around those that fail.

use std::time::Duration;

use actix_mesh::RemoteAddr;
use actix_mesh_integration::{
    process::{PATIENCE, eventually},
    weights::{
        Model, builder, checksums,
        member::{Member, Mode, Overwrite, Pull},
        set_step, shaped,
    },
};
use actix_rdma::{Rdma, Transport};
use actix_tensor_store::{Error, Publisher, PublisherBuilder, Pulled, Subscriber};
use futures_util::future::join_all;

use crate::{BRIEF, Home, UNTRAINED, process_of, train_one_step};

fn model() -> Model {
    Model::new([1_500_000, 0, 2, 40_000, 40_000, 900_000])
}

async fn pull(home: &Home, generator: &RemoteAddr<Member>) -> Pulled {
    let pulled = generator.send(Pull { next: false }).await.unwrap().unwrap();
    home.assert_holds(generator, &model(), pulled.version())
        .await;
    pulled
}

async fn generators(home: &Home, count: usize, patience: Duration) -> Vec<RemoteAddr<Member>> {
    join_all((0..count).map(async |_| home.generator(&model(), Some(patience)).await)).await
}

pub async fn the_trainer_sends_each_version_once(home: &Home, count: usize) {
    let trainer = home.trainer(&model(), Mode::Direct).await;
    let generators = generators(home, count, PATIENCE).await;

    for _ in 0..2 {
        train_one_step(&trainer).await;

        let pulls = join_all(generators.iter().map(|generator| pull(home, generator))).await;
        assert_eq!(
            pulls
                .iter()
                .map(|pulled| pulled.bytes() - pulled.relayed_bytes())
                .sum::<usize>(),
            model().bytes()
        );
    }
}

#[actix::test]
async fn the_trainer_sends_each_version_once_to_five_generators() {
    the_trainer_sends_each_version_once(&Home::on(Transport::Tcp).await, 5).await;
}

#[actix::test]
async fn a_relay_that_is_dead_or_has_changed_its_tensors_is_routed_around() {
    let home = Home::on(Transport::Tcp).await;
    let _trainer = home.trainer(&model(), Mode::Snapshots).await;
    let generators = generators(&home, 4, PATIENCE).await;
    for generator in &generators[..3] {
        pull(&home, generator).await;
    }

    process_of(&generators[2]).await.kill();
    generators[1]
        .send(Overwrite { step: UNTRAINED })
        .await
        .unwrap();

    assert_eq!(
        pull(&home, &generators[3]).await.relayed_bytes(),
        model().bytes(),
        "the first still serves"
    );
}

/// Holds a pull of version 1 on a stopped relay, and publishes version 2 meanwhile.
async fn overtaken(home: &Home, publisher: PublisherBuilder) -> Result<Pulled, Error> {
    let source = model().at(&home.rdma, 0);
    let dest = model().at(&home.rdma, UNTRAINED);
    let publisher = publisher.start(&home.proc, &source).await?;
    let relay = home.generator(&model(), Some(PATIENCE)).await;
    let subscriber = Subscriber::builder(&home.feed)
        .relay(true)
        .relay_patience(PATIENCE)
        .start(&home.proc, &dest)
        .await?;

    let train = async |step| {
        let update = publisher.update().unwrap();
        set_step(&source, step);
        update.commit().await.unwrap();
    };

    subscriber.pull().await?;
    train(1).await;
    pull(home, &relay).await;

    let stopped = process_of(&relay).await;
    stopped.suspend().await;
    let (pulled, ()) = tokio::join!(subscriber.pull().into_future(), async {
        eventually("the pull began", async || subscriber.version().is_none()).await;
        train(2).await;
        stopped.resume();
    });

    pulled.inspect(|pulled| assert_eq!(checksums(&dest), home.sums_at(&model(), pulled.version())))
}

#[actix::test]
async fn a_direct_pull_that_overlaps_an_update_starts_again() {
    let home = Home::start().await;
    let pulled = overtaken(&home, Publisher::builder(&home.feed).direct())
        .await
        .unwrap();
    assert_eq!((pulled.version(), pulled.retries()), (2, 1));
}

#[actix::test]
async fn a_relayed_pull_keeps_its_snapshot() {
    let home = Home::start().await;
    let publisher = Publisher::builder(&home.feed).snapshots(1);
    let pulled = overtaken(&home, publisher.memory_limit(model().bytes() * 5 / 2)).await;
    assert_eq!(pulled.unwrap().version(), 1);
}

#[actix::test]
async fn a_stopped_relay_is_routed_around() {
    let home = Home::on(Transport::Tcp).await;
    let _trainer = home.trainer(&model(), Mode::Snapshots).await;
    let generators = generators(&home, 2, BRIEF).await;

    pull(&home, &generators[0]).await;
    let stopped = process_of(&generators[0]).await;
    stopped.suspend().await;
    assert_eq!(pull(&home, &generators[1]).await.relayed_bytes(), 0);
    stopped.resume();
}

#[actix::test]
async fn the_others_finish_when_one_of_a_chain_stops_at_any_point() {
    let home = Home::on(Transport::Tcp).await;
    let trainer = home.trainer(&model(), Mode::Snapshots).await;
    let generators = generators(&home, 4, BRIEF).await;
    let victim = process_of(&generators[0]).await;

    for millis in [0, 2, 5] {
        train_one_step(&trainer).await;

        let stalled = generators[0].send(Pull { next: false });
        let stop = async {
            // This only varies the point; the test holds wherever it falls.
            tokio::time::sleep(Duration::from_millis(millis)).await;
            victim.suspend().await;
        };
        tokio::join!(
            stop,
            join_all(
                generators[1..]
                    .iter()
                    .map(|generator| pull(&home, generator))
            )
        );

        victim.resume();
        home.assert_holds(
            &generators[0],
            &model(),
            stalled.await.unwrap().unwrap().version(),
        )
        .await;
    }
}

#[actix::test]
#[ignore = "needs root and iproute2, to make network namespaces"]
async fn behind_shaped_links_eight_generators_cost_the_trainer_one_copy() {
    generators_cost_the_trainer_one_copy(shaped::Hosts::EIGHT, Model::new([4 << 20; 8])).await;
}

#[actix::test]
#[ignore = "needs root and iproute2, to make network namespaces"]
async fn behind_shaped_links_thirty_two_generators_cost_the_trainer_one_copy() {
    generators_cost_the_trainer_one_copy(shaped::Hosts::THIRTY_TWO, Model::new([2 << 20; 4])).await;
}

async fn generators_cost_the_trainer_one_copy(hosts: shaped::Hosts, model: Model) {
    let name = std::thread::current().name().unwrap().to_owned();
    let arguments = [&name, "--exact", "--ignored", "--nocapture", "--quiet"];
    let rounds = shaped::measure(builder(Rdma::default()), hosts, &arguments, &model, 1)
        .await
        .unwrap();

    for [to_one, to_all, sparse] in rounds.into_iter().flatten() {
        println!(
            "{} bytes: to one {to_one:?}, to all {to_all:?}, 2% changed {sparse:?}",
            model.bytes()
        );
        assert!(to_one.sent >= model.bytes() && to_all.sent <= model.bytes() * 3 / 2);
        assert!(sparse.sent <= model.bytes() / 20);
    }
}
