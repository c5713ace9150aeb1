//! A pull gives one whole version, and the right one.

use actix_mesh_integration::weights::{
    Model, checksums,
    member::{Change, Checksums, Mode, Pull, Train},
    set_step,
};
use actix_rdma::Transport;
use actix_tensor_store::{Dtype, Error, Publisher, Store, Subscriber};
use futures_util::future::{join, join_all};

use crate::{BRIEF, Home, UNTRAINED, assert_says, bytes, dict, train_one_step};

/// Two ranks, each a replica, train at their own pace while two generators pull.
pub async fn each_pull_holds_one_step(home: &Home, mode: Mode, steps: u64) {
    let model = Model::new([4000; 200]);
    let trainers = [
        home.trainer_at(&model, mode, 0, 2, 0).await,
        home.trainer_at(&model, mode, 1, 2, 0).await,
    ];
    let generators = [
        home.generator(&model, None).await,
        home.generator(&model, None).await,
    ];

    let training = trainers.each_ref().map(|trainer| {
        trainer.send(Train {
            change: Change::Step,
            times: steps,
        })
    });
    let follow = async |generator: &actix_mesh::RemoteAddr<_>| {
        let mut last = None;
        while last != Some(steps) {
            let version = match generator.send(Pull { next: true }).await.unwrap() {
                Ok(pulled) => pulled.version(),
                Err(error) => panic!("{error}"),
            };
            assert!(Some(version) > last);
            home.assert_holds(generator, &model, version).await;
            last = Some(version);
        }
    };

    join_all(generators.iter().map(follow)).await;
    assert!(
        join_all(training)
            .await
            .into_iter()
            .all(|last| last.unwrap().unwrap() == steps)
    );
}

#[actix::test]
async fn each_pull_of_snapshots_holds_one_step() {
    each_pull_holds_one_step(&Home::start().await, Mode::Snapshots, 300).await;
}

#[actix::test]
async fn each_pull_of_snapshots_holds_one_step_over_tcp() {
    each_pull_holds_one_step(&Home::on(Transport::Tcp).await, Mode::Snapshots, 100).await;
}

#[actix::test]
async fn each_direct_pull_holds_one_step() {
    let home = Home::start().await;
    let model = Model::new([4000; 200]);
    let trainer = home.trainer(&model, Mode::Direct).await;
    let generator = home.generator(&model, None).await;

    for _ in 0..40 {
        // The first update races with the pull, and the others with its retries.
        let (pulled, trained) = join(
            generator.send(Pull { next: false }),
            trainer.send(Train {
                change: Change::Step,
                times: 3,
            }),
        )
        .await;
        let version = pulled.unwrap().unwrap().version();
        let last = trained.unwrap().unwrap();
        assert!((last - 3..=last).contains(&version));
        home.assert_holds(&generator, &model, version).await;
    }
}

#[actix::test]
async fn a_direct_pull_waits_out_an_open_update_and_an_abandoned_one() {
    let home = Home::start().await;
    let model = Model::new([1000, 0, 2]);
    let source = model.at(&home.rdma, 0);
    let dest = model.at(&home.rdma, UNTRAINED);
    let subscriber = home.subscriber(&dest).await;
    assert!(matches!(
        subscriber.pull().timeout(BRIEF).await,
        Err(Error::Timeout { .. })
    ));

    let publisher = Publisher::builder(&home.feed)
        .direct()
        .start(&home.proc, &source)
        .await
        .unwrap();

    assert_says(publisher.publish().await, "wrap each change in update()");
    let update = publisher.update().unwrap();
    assert_says(publisher.update(), "still open");
    set_step(&source, 1);
    drop(update);
    assert!(matches!(
        subscriber.pull().timeout(BRIEF).await,
        Err(Error::Timeout { .. })
    ));
    assert_eq!(
        (subscriber.version(), checksums(&dest)),
        (None, home.sums_at(&model, UNTRAINED))
    );

    let (pulled, committed) = join(
        subscriber.pull().into_future(),
        publisher.update().unwrap().commit(),
    )
    .await;
    assert_eq!(
        (
            pulled.unwrap().version(),
            committed.unwrap(),
            subscriber.version()
        ),
        (1, 1, Some(1))
    );
    assert_eq!(checksums(&dest), home.sums_at(&model, 1));
}

#[actix::test]
async fn the_last_versions_are_kept_and_the_next_can_be_awaited() {
    let home = Home::start().await;
    let model = Model::new([700_000, 6]);
    let source = model.at(&home.rdma, 0);
    let dest = model.at(&home.rdma, UNTRAINED);
    let publisher = Publisher::builder(&home.feed)
        .snapshots(3)
        .start(&home.proc, &source)
        .await
        .unwrap();
    let subscriber = home.subscriber(&dest).await;

    for step in 1..=5 {
        set_step(&source, step);
        assert_eq!(publisher.publish().await.unwrap(), step);
    }
    set_step(&source, 6);

    assert!(matches!(
        subscriber.pull().version(2).await,
        Err(Error::VersionGone(2))
    ));
    for version in [3, 5] {
        subscriber.pull().version(version).await.unwrap();
        assert_eq!(checksums(&dest), home.sums_at(&model, version));
    }

    assert!(matches!(
        subscriber.pull().next().timeout(BRIEF).await,
        Err(Error::Timeout { .. })
    ));
    let (available, _) = join(subscriber.pull().next().available(), publisher.publish()).await;
    assert_eq!((available.unwrap(), subscriber.version()), (6, Some(5)));
    assert_eq!(subscriber.pull().next().await.unwrap().version(), 6);
    assert_eq!(checksums(&dest), home.sums_at(&model, 6));
}

#[actix::test]
async fn a_pull_takes_the_version_that_every_rank_has() {
    let home = Home::start().await;
    let store = Store::start(&home.proc, "store").await.unwrap();
    let feed = store.feed("policy").await.unwrap();
    let steps = [0, 1, 2, 3].map(|step| home.random(Dtype::U8, &[2, 9], step));
    assert_eq!(feed, store.feed("policy").await.unwrap());

    let live = home.random(Dtype::U8, &[2, 9], 0);
    let dest = home.random(Dtype::U8, &[2, 9], 9);
    let mut publishers = Vec::new();
    for rank in 0..2 {
        let tensors = dict([("w", &live.slice(&[rank..rank + 1, 0..9]).unwrap())]);
        publishers.push(
            Publisher::builder(&feed)
                .rank(rank, 2)
                .snapshots(2)
                .start(&home.proc, &tensors)
                .await
                .unwrap(),
        );
    }

    let publish = async |rank: usize| {
        live.copy_from_slice(&bytes(&steps[publishers[rank].version() as usize + 1]))
            .unwrap();
        publishers[rank].publish().await.unwrap();
    };
    let subscriber = Subscriber::builder(&feed)
        .start(&home.proc, &dict([("w", &dest)]))
        .await
        .unwrap();

    publish(0).await;
    assert_eq!(
        (subscriber.pull().await.unwrap().version(), bytes(&dest)),
        (0, bytes(&steps[0]))
    );

    // Rank 0 now keeps only 2 and 3, so the pull has to wait for rank 1.
    publish(0).await;
    publish(0).await;
    let catch_up = async {
        for _ in 0..3 {
            publish(1).await;
        }
    };
    let version = join(subscriber.pull().into_future(), catch_up)
        .await
        .0
        .unwrap()
        .version();
    assert_eq!(bytes(&dest), bytes(&steps[version as usize]));

    // A step that only one rank commits is no version, and the next has one number at both.
    publishers[0].publish().await.unwrap();
    drop(publishers[1].update().unwrap());
    assert!(matches!(
        subscriber.pull().version(4).await,
        Err(Error::VersionGone(4))
    ));
    assert_eq!(
        [
            publishers[0].publish().await.unwrap(),
            publishers[1].publish().await.unwrap()
        ],
        [5, 5]
    );
}

#[actix::test]
async fn settings_that_make_no_sense_are_refused() {
    let home = Home::start().await;
    let tensors = Model::new([1000]).at(&home.rdma, 0);
    let builder = Publisher::builder(&home.feed);
    let _first = builder.clone().start(&home.proc, &tensors).await.unwrap();

    for (builder, words) in [
        (builder.clone().rank(2, 2), "no rank 2 among 2"),
        (builder.clone().snapshots(0), "at least one snapshot"),
        (builder.clone().snapshots(1).deltas(true), "at least two"),
        (builder.clone().direct().memory_limit(1), "is for snapshots"),
        (
            builder.clone().direct().cast(Dtype::BF16),
            "is for snapshots",
        ),
        (
            builder.clone().memory_limit(999),
            "can't hold 1 snapshots of 1000",
        ),
        (
            builder.clone().snapshots(2).memory_limit(1999),
            "can't hold 2 snapshots of 1000",
        ),
        (builder.clone().cast(Dtype::I8), "not to I8"),
        (builder.clone().rank(1, 2), "rank 0 of 1 is publishing"),
        (builder, "rank 0 of 1 is publishing"),
    ] {
        assert_says(builder.start(&home.proc, &tensors).await, words);
    }
}

#[actix::test]
async fn thousands_of_tensors_need_no_new_exposures_from_step_to_step() {
    let home = Home::start().await;
    let model = Model::new([64; 5000]);
    let trainer = home.trainer(&model, Mode::Direct).await;
    let dest = model.at(&home.rdma, UNTRAINED);
    let subscriber = home.subscriber(&dest).await;

    for _ in 0..3 {
        train_one_step(&trainer).await;
        assert_eq!(
            subscriber.pull().await.unwrap().transports(),
            [Transport::Shm]
        );
        assert_eq!(trainer.send(Checksums {}).await.unwrap(), checksums(&dest));

        let (_, stats) = trainer
            .send(actix_mesh_integration::weights::member::Inspect {})
            .await
            .unwrap();
        assert_eq!(stats.exposures, 5000);
    }
}
