//! The store and weight sync. Every case checks its bytes.

use actix_mesh::{BoxError, Proc, RemoteAddr};
use actix_mesh_integration::{
    data::Kind,
    owner::Expose,
    rig::{Setup, spawn_owner},
    weights::{
        Model, checksums,
        member::{Change, Checksums, HostVolume, Member, Mode, Publish, Train},
        shaped::{self, Hosts},
        spawn_member,
    },
};
use actix_rdma::{Rdma, Transport};
use actix_tensor_store::{Feed, StateDict, Store, Subscriber};

use crate::{
    report::{ROUNDS, Report, Row, Samples},
    setup::{PATHS, program, program_on, qwen},
};

/// A trainer in another process, and a subscriber in this one.
struct Pair {
    trainer: RemoteAddr<Member>,
    subscriber: Subscriber,
}

impl Pair {
    async fn start(
        proc: &Proc,
        model: &Model,
        mode: Mode,
        tensors: &StateDict,
    ) -> Result<Self, BoxError> {
        let feed = Feed::start(proc, &format!("{mode:?}")).await?;
        let trainer = spawn_member(proc, model, 0, "").await;

        let publish = Publish {
            feed: feed.clone(),
            mode,
            rank: 0,
            ranks: 1,
            step: 0,
        };
        trainer.send(publish).await??;

        let subscriber = Subscriber::builder(&feed).start(proc, tensors).await?;
        Ok(Self {
            trainer,
            subscriber,
        })
    }

    /// Has the trainer commit one version.
    async fn train(&self, change: Change) {
        let answer = self.trainer.send(Train { change, times: 1 }).await;
        answer.expect("the trainer lives").expect("it has room");
    }

    /// Commits and pulls one version, and gives the bytes that were read.
    async fn sync(&self, change: Change) -> usize {
        self.train(change).await;
        self.subscriber
            .pull()
            .await
            .expect("the trainer lives")
            .bytes()
    }

    async fn check(&self, tensors: &StateDict) -> Result<(), BoxError> {
        assert_eq!(self.trainer.send(Checksums {}).await?, checksums(tensors));
        Ok(())
    }
}

/// A commit and a pull of the `sync` case's tensors, against one raw read of as many bytes.
pub async fn pull(report: &Report) -> Result<(), BoxError> {
    for setup in PATHS {
        pull_on(report, setup).await?;
    }
    Ok(())
}

async fn pull_on(report: &Report, setup: Setup) -> Result<(), BoxError> {
    let kind = setup.remote;
    let proc = program_on(setup.transport).start().await?;
    let rdma = Rdma::of(&proc)?;
    let model = Model {
        sizes: qwen(),
        kind,
    };
    let bytes = model.bytes();

    let owner = spawn_owner(&proc, &[]).await;
    let expose = Expose {
        kind,
        sizes: vec![bytes],
        seed: 1,
        writable: false,
    };
    let remote = owner.send(expose).await?.remove(0);
    let local = kind.make(&rdma, bytes, 2);
    let raw_read = async || {
        let read = rdma.read(&remote, local.clone());
        read.await.expect("the owner lives");
    };

    let tensors = model.at(&rdma, 1);
    for (case, mode) in [
        ("pull_direct", Mode::Direct),
        ("pull_snapshot", Mode::Snapshots),
    ] {
        let pair = Pair::start(&proc, &model, mode, &tensors).await?;
        let sync = async || assert_eq!(pair.sync(Change::Nothing).await, bytes);

        // Each snapshot's pages are new the first time.
        pair.sync(Change::Step).await;

        let mut raw = Samples::default();
        let mut ours = Samples::default();
        for _ in 0..ROUNDS {
            raw.round(raw_read).await;
            ours.round(sync).await;
        }
        pair.check(&tensors).await?;

        let row = Row::new(case, setup.transport, bytes)
            .with("memory", kind)
            .timed(&ours)
            .against("raw read", &raw)
            .with("time_ratio", ours.median() / raw.median());
        report.print(row);

        pair.trainer.stop().await;
    }

    proc.stop().await;
    Ok(())
}

/// The pull of a step that changed 2% of the elements. Over loopback it shows the cost in time;
/// `relay` has the gain.
pub async fn delta(report: &Report) -> Result<(), BoxError> {
    let proc = program_on(Transport::Tcp).start().await?;
    let model = Model::new([4 << 20; 64]);
    let tensors = model.at(&Rdma::of(&proc)?, 1);

    // The first pull is dense.
    let pair = Pair::start(&proc, &model, Mode::Deltas, &tensors).await?;
    pair.sync(Change::Nothing).await;

    let mut samples = Samples::default();
    let mut read = 0;
    for _ in 0..ROUNDS {
        pair.train(Change::Percent(2)).await;

        let start = std::time::Instant::now();
        read = pair.subscriber.pull().await?.bytes();
        samples.push(start.elapsed());
    }
    pair.check(&tensors).await?;

    let row = Row::new("pull_delta", Transport::Tcp, model.bytes())
        .with("memory", Kind::Foreign)
        .timed(&samples)
        .with("fraction_read", read as f64 / model.bytes() as f64);
    report.print(row);

    proc.stop().await;
    Ok(())
}

/// A state dict of 64 MiB and one of the `sync` case's size, to and from a volume in another
/// process.
pub async fn store(report: &Report) -> Result<(), BoxError> {
    for setup in PATHS {
        store_on(report, setup).await?;
    }
    Ok(())
}

async fn store_on(report: &Report, setup: Setup) -> Result<(), BoxError> {
    let kind = setup.remote;
    let proc = program_on(setup.transport).start().await?;
    let rdma = Rdma::of(&proc)?;

    let store = Store::start(&proc, "store").await?;
    let host = spawn_member(&proc, &Model::new([]), 0, setup.transport.name()).await;
    let host_volume = HostVolume {
        store: store.id(),
        limit: None,
    };
    host.send(host_volume).await??;

    for sizes in [vec![4 << 20; 16], qwen()] {
        let model = Model { sizes, kind };
        let source = model.at(&rdma, 1);
        let dest = model.at(&rdma, 2);

        let put = async || {
            let put = store.put_state_dict("model", &source);
            put.await.expect("there is room");
        };
        let get = async || {
            let get = store.get_state_dict_into("model", &dest);
            get.await.expect("it was put");
        };

        let mut puts = Samples::default();
        let mut gets = Samples::default();
        for _ in 0..ROUNDS {
            puts.round(put).await;
            gets.round(get).await;
        }
        assert_eq!(checksums(&source), checksums(&dest));

        for (case, samples) in [("store_put", puts), ("store_get", gets)] {
            let row = Row::new(case, setup.transport, model.bytes());
            report.print(row.with("memory", kind).timed(&samples));
        }
    }

    proc.stop().await;
    Ok(())
}

/// Eight generators against one, each on a host of its own behind a slow link. It needs root.
pub async fn relay(report: &Report) -> Result<(), BoxError> {
    let model = Model::new([4 << 20; 32]);
    relay_on(report, "relay", Hosts::EIGHT, &model).await
}

/// The same with 32 generators, which form trees.
pub async fn tree(report: &Report) -> Result<(), BoxError> {
    let model = Model::new([4 << 20; 8]);
    relay_on(report, "tree", Hosts::THIRTY_TWO, &model).await
}

async fn relay_on(
    report: &Report,
    case: &str,
    hosts: Hosts,
    model: &Model,
) -> Result<(), BoxError> {
    // Only the run on the trainer's host has anything to print.
    let arguments = report.arguments_for(case);
    let measured =
        shaped::measure(program(Rdma::default()), hosts, &arguments, model, ROUNDS).await?;
    let Some(rounds) = measured else {
        return Ok(());
    };

    let samples_of = |side: usize| {
        let mut samples = Samples::default();
        for round in &rounds {
            samples.push(round[side].time);
        }
        samples
    };
    let dense_to_one = samples_of(0).median();

    // In the order of a `shaped::Round`.
    let sides = [
        (case, 1),
        (case, hosts.generators),
        (&format!("{case}_delta"), 1),
    ];

    for (side, (case, generators)) in sides.into_iter().enumerate() {
        let samples = samples_of(side);
        let most_sent = rounds.iter().map(|round| round[side].sent).max();
        let sent_ratio = most_sent.unwrap_or(0) as f64 / model.bytes() as f64;

        let row = Row::new(case, Transport::Tcp, model.bytes())
            .timed(&samples)
            .with("link", hosts.rate)
            .with("generators", generators)
            .with("time_ratio", samples.median() / dense_to_one)
            .with("trainer_sent_ratio", sent_ratio);
        report.print(row);
    }
    Ok(())
}
