//! The store and weight sync. Every case checks its bytes.

use actix_mesh::{BoxError, Proc, RemoteAddr};
use actix_mesh_integration::{
    data::Kind,
    owner::Expose,
    rig::{Setup, spawn_owner},
    weights::{
        Model, checksums,
        member::{Change, Checksums, HostVolume, Member, Mode, Publish, Train},
        shaped, spawn_member,
    },
};
use actix_rdma::{Rdma, Transport};
use actix_tensor_store::{Feed, StateDict, Store, Subscriber};

use crate::{
    program,
    report::{ROUNDS, Report, Row, Samples},
    transfers::{PATHS, qwen},
};

async fn start(transport: Transport) -> Result<Proc, BoxError> {
    Ok(program(Rdma::default().transports([transport]))
        .start()
        .await?)
}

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
        let (feed, trainer) = (
            Feed::start(proc, &format!("{mode:?}")).await?,
            spawn_member(proc, model, 0, "").await,
        );
        trainer
            .send(Publish {
                feed: feed.clone(),
                mode,
                seat: (0, 1),
                step: 0,
            })
            .await??;
        Ok(Self {
            trainer,
            subscriber: Subscriber::builder(&feed).start(proc, tensors).await?,
        })
    }

    async fn train(&self, change: Change) {
        self.trainer
            .send(Train { change, times: 1 })
            .await
            .expect("the trainer lives")
            .expect("it has room");
    }

    /// Gives the bytes that were read.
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
    for Setup {
        transport,
        remote: kind,
        ..
    } in PATHS
    {
        let (proc, model) = (
            start(transport).await?,
            Model {
                sizes: qwen(),
                kind,
            },
        );
        let (rdma, bytes, owner) = (
            Rdma::of(&proc)?,
            model.bytes(),
            spawn_owner(&proc, &[]).await,
        );
        let remote = owner
            .send(Expose {
                kind,
                sizes: vec![bytes],
                seed: 1,
                writable: false,
            })
            .await?
            .remove(0);
        let (local, tensors) = (kind.make(&rdma, bytes, 2), model.at(&rdma, 1));
        for (case, mode) in [
            ("pull_direct", Mode::Direct),
            ("pull_snapshot", Mode::Snapshots),
        ] {
            let pair = Pair::start(&proc, &model, mode, &tensors).await?;
            let (mut raw, mut ours) = (Samples::default(), Samples::default());
            // Each snapshot's pages are new the first time.
            pair.sync(Change::Step).await;
            for _ in 0..ROUNDS {
                raw.round(async || {
                    drop(
                        rdma.read(&remote, local.clone())
                            .await
                            .expect("the owner lives"),
                    )
                })
                .await;
                ours.round(async || assert_eq!(pair.sync(Change::Nothing).await, bytes))
                    .await;
            }
            pair.check(&tensors).await?;
            let row = Row::new(case, transport, bytes)
                .with("memory", kind)
                .timed(&ours)
                .against("raw read", &raw);
            report.print(row.with("time_ratio", ours.median() / raw.median()));
            pair.trainer.stop().await;
        }
        proc.stop().await;
    }
    Ok(())
}

/// The pull of a step that changed 2% of the elements. Over loopback it shows the cost in time; `relay` has the gain.
pub async fn delta(report: &Report) -> Result<(), BoxError> {
    let (proc, model) = (start(Transport::Tcp).await?, Model::new([4 << 20; 64]));
    let tensors = model.at(&Rdma::of(&proc)?, 1);
    let (pair, mut samples, mut read) = (
        Pair::start(&proc, &model, Mode::Deltas, &tensors).await?,
        Samples::default(),
        0,
    );
    pair.sync(Change::Nothing).await;
    for _ in 0..ROUNDS {
        pair.train(Change::Percent(2)).await;
        let start = std::time::Instant::now();
        read = pair.subscriber.pull().await?.bytes();
        samples.push(start.elapsed());
    }
    pair.check(&tensors).await?;
    let row = Row::new("pull_delta", Transport::Tcp, model.bytes())
        .with("memory", Kind::Foreign)
        .timed(&samples);
    report.print(row.with("fraction_read", read as f64 / model.bytes() as f64));
    proc.stop().await;
    Ok(())
}

/// A state dict of 64 MiB and one of the `sync` case's size, to and from a volume in another process.
pub async fn store(report: &Report) -> Result<(), BoxError> {
    for Setup {
        transport,
        remote: kind,
        ..
    } in PATHS
    {
        let proc = start(transport).await?;
        let (rdma, store) = (Rdma::of(&proc)?, Store::start(&proc, "store").await?);
        let host = spawn_member(&proc, &Model::new([]), 0, transport.name()).await;
        host.send(HostVolume {
            store: store.id(),
            limit: None,
        })
        .await??;
        for model in [vec![4 << 20; 16], qwen()].map(|sizes| Model { sizes, kind }) {
            let (source, dest) = (model.at(&rdma, 1), model.at(&rdma, 2));
            let (mut puts, mut gets) = (Samples::default(), Samples::default());
            for _ in 0..ROUNDS {
                puts.round(async || {
                    store
                        .put_state_dict("model", &source)
                        .await
                        .expect("there is room")
                })
                .await;
                gets.round(async || {
                    drop(
                        store
                            .get_state_dict_into("model", &dest)
                            .await
                            .expect("it was put"),
                    )
                })
                .await;
            }
            assert_eq!(checksums(&source), checksums(&dest));
            for (case, samples) in [("store_put", puts), ("store_get", gets)] {
                report.print(
                    Row::new(case, transport, model.bytes())
                        .with("memory", kind)
                        .timed(&samples),
                );
            }
        }
        proc.stop().await;
    }
    Ok(())
}

/// Eight generators against one, each on a host of its own behind a slow link. It needs root.
pub async fn relay(report: &Report) -> Result<(), BoxError> {
    let (model, arguments) = (
        Model::new([4 << 20; 32]),
        if report.json {
            &["--json", "relay"][..]
        } else {
            &["relay"]
        },
    );
    let Some(rounds) = shaped::measure(program(Rdma::default()), arguments, &model, ROUNDS).await?
    else {
        return Ok(());
    };
    let samples = |side: usize| {
        let mut samples = Samples::default();
        rounds
            .iter()
            .for_each(|round| samples.push(round[side].time));
        samples
    };
    for (side, (case, generators)) in [
        ("relay", 1),
        ("relay", shaped::GENERATORS),
        ("relay_delta", 1),
    ]
    .into_iter()
    .enumerate()
    {
        let sent = rounds
            .iter()
            .map(|round| round[side].sent)
            .max()
            .unwrap_or(0);
        let row = Row::new(case, Transport::Tcp, model.bytes())
            .timed(&samples(side))
            .with("link", shaped::RATE);
        let row = row
            .with("generators", generators)
            .with("time_ratio", samples(side).median() / samples(0).median());
        report.print(row.with("trainer_sent_ratio", sent as f64 / model.bytes() as f64));
    }
    Ok(())
}
