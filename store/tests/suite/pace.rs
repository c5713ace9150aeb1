//! No pace of commits fails a pull or keeps it from ending, and snapshots stay within their limit.

use actix_mesh_integration::{
    process::{PATIENCE, eventually},
    weights::{
        Model, checksums,
        member::{Pull, Reserve},
        set_step,
    },
};
use actix_tensor_store::{Error, Publisher, PublisherBuilder, StateDict, Subscriber};
use futures_util::{
    FutureExt,
    future::{join, join_all},
};

use crate::{BRIEF, Home, UNTRAINED, process_of};

const LEN: usize = 1 << 20;

fn model() -> Model {
    Model::new([LEN])
}

struct Trainer {
    publisher: Publisher,
    tensors: StateDict,
}

impl Trainer {
    async fn start(home: &Home, builder: PublisherBuilder) -> Self {
        let tensors = model().at(&home.rdma, 0);
        let publisher = builder.start(&home.proc, &tensors).await.unwrap();
        Self { publisher, tensors }
    }

    async fn step(&self) {
        set_step(&self.tensors, self.publisher.version() + 1);
        self.publisher.publish().await.unwrap();
    }
}

async fn generator(home: &Home) -> (Subscriber, StateDict) {
    let tensors = model().at(&home.rdma, UNTRAINED);
    let subscriber = Subscriber::builder(&home.feed).start(&home.proc, &tensors);
    (subscriber.await.unwrap(), tensors)
}

fn snapshots(home: &Home) -> usize {
    home.rdma.stats().allocated / LEN
}

#[actix::test]
async fn by_default_each_pull_keeps_its_version_and_no_other_stays() {
    let home = Home::start().await;
    let trainer = Trainer::start(&home, Publisher::builder(&home.feed)).await;
    assert_eq!(snapshots(&home), 1);

    let mut pulls = Vec::new();
    for _ in 0..12 {
        let (subscriber, tensors) = generator(&home).await;
        pulls.push((subscriber.pull().reserve().await.unwrap(), tensors));
        for _ in 0..3 {
            trainer.step().await;
        }
    }
    assert_eq!(snapshots(&home), 12 + 2);

    for (version, (reserved, tensors)) in (0..).step_by(3).zip(pulls) {
        assert_eq!(reserved.read().await.unwrap().version(), version);
        assert_eq!(checksums(&tensors), home.sums_at(&model(), version));
    }
    eventually("only the last two are left", async || snapshots(&home) == 2).await;
}

#[actix::test]
async fn at_the_memory_limit_new_pulls_wait_and_the_trainer_does_not() {
    let home = Home::start().await;
    let trainer = Trainer::start(&home, Publisher::builder(&home.feed).memory_limit(2 * LEN)).await;
    let (slow, slow_tensors) = generator(&home).await;
    let reserved = slow.pull().reserve().await.unwrap();
    for _ in 0..5 {
        trainer.step().await;
        assert_eq!(snapshots(&home), 2);
    }

    let (late, late_tensors) = generator(&home).await;
    assert!(matches!(
        late.pull().timeout(BRIEF).await,
        Err(Error::Timeout { .. })
    ));
    let (second, first) = join(late.pull().into_future(), reserved.read()).await;
    assert_eq!(
        [first.unwrap().version(), second.unwrap().version()],
        [0, 5]
    );
    assert_eq!(checksums(&slow_tensors), home.sums_at(&model(), 0));
    assert_eq!(checksums(&late_tensors), home.sums_at(&model(), 5));
}

#[actix::test]
async fn with_room_for_one_snapshot_a_commit_waits_for_the_pull_under_way() {
    let home = Home::start().await;
    let trainer = Trainer::start(&home, Publisher::builder(&home.feed).memory_limit(LEN)).await;
    let (subscriber, tensors) = generator(&home).await;
    let reserved = subscriber.pull().reserve().await.unwrap();

    let mut step = trainer.step().boxed_local();
    assert!(tokio::time::timeout(BRIEF, &mut step).await.is_err());
    reserved.read().await.unwrap();
    assert_eq!(checksums(&tensors), home.sums_at(&model(), 0));
    step.await;

    assert_eq!(
        (subscriber.pull().await.unwrap().version(), snapshots(&home)),
        (1, 1)
    );
}

/// As in a collective, rank 1 can't end its commit until rank 0 has begun its own.
#[actix::test]
async fn with_room_for_one_snapshot_a_pull_between_two_ranks_commits_holds_up_neither() {
    let home = Home::start().await;
    let rank = |rank| Publisher::builder(&home.feed).rank(rank, 2);
    let start = |index| Trainer::start(&home, rank(index).memory_limit(LEN));
    let (behind, ahead) = join(start(0), start(1)).await;
    let (subscriber, tensors) = generator(&home).await;

    let mut update = ahead.publisher.update().unwrap();
    update.add(&model().at(&home.rdma, 1)).await.unwrap();
    let mut pull = subscriber.pull().into_future();
    assert!(tokio::time::timeout(BRIEF, &mut pull).await.is_err());

    let step = tokio::time::timeout(PATIENCE / 2, behind.step());
    step.await.expect("the pull has let go of version 0");
    update.commit().await.unwrap();

    assert_eq!(pull.await.unwrap().version(), 1);
    assert_eq!(checksums(&tensors), home.sums_at(&model(), 1));
}

#[actix::test]
async fn a_dead_generator_gives_its_snapshot_back() {
    let home = Home::start().await;
    let trainer = Trainer::start(&home, Publisher::builder(&home.feed).memory_limit(2 * LEN)).await;
    let doomed = home.generator(&model(), None).await;
    doomed.send(Reserve {}).await.unwrap().unwrap();
    trainer.step().await;

    process_of(&doomed).await.kill();
    let (subscriber, _) = generator(&home).await;
    // Its own deadline is far later than this one.
    let pull = subscriber.pull().timeout(PATIENCE / 2);
    assert_eq!(pull.await.unwrap().version(), 1);
}

/// Three ranks commit as fast as they can, in step as a collective would keep them.
#[actix::test]
async fn many_generators_get_whole_versions_from_ranks_that_never_pause() {
    let home = Home::start().await;
    let model = Model::new([2000; 4]);
    for limit in [None, Some(2 * 8192), Some(3 * 8192)] {
        let mut trainers = Vec::new();
        for rank in 0..3 {
            let mut builder = Publisher::builder(&home.feed).rank(rank, 3);
            if let Some(limit) = limit {
                builder = builder.memory_limit(limit);
            }
            let tensors = model.at(&home.rdma, 0);
            let publisher = builder.start(&home.proc, &tensors).await.unwrap();
            trainers.push(Trainer { publisher, tensors });
        }

        let generators = join_all((0..4).map(|_| home.generator(&model, None))).await;

        let follow = async |generator| {
            for _ in 0..10 {
                let pull = Pull { next: true };
                let pulled = actix_mesh::RemoteAddr::send(generator, pull)
                    .await
                    .unwrap()
                    .unwrap();
                home.assert_holds(generator, &model, pulled.version()).await;
            }
        };
        let train = async {
            loop {
                join_all(trainers.iter().map(Trainer::step)).await;
            }
        };

        tokio::select! {
            _ = join_all(generators.iter().map(follow)) => {}
            never = train => never,
        }
    }
}
