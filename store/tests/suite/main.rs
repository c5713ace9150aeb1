//! The store and weight sync, between real procs.

mod attached;
mod checkpoints;
mod deltas;
mod engines;
mod following;
mod keyed;
mod keyed_faults;
mod layouts;
mod pace;
mod puts;
mod relays;
mod resharding;
mod shared_thread;
mod swaps;
mod sync;
mod sync_faults;
mod verbs;

use std::time::Duration;

use actix_mesh::{Proc, RemoteAddr};
use actix_mesh_integration::{
    data::random,
    process::Process,
    weights::{
        Model, builder, checksums,
        member::{Change, Checksums, HostVolume, Inspect, Member, Mode, Publish, Subscribe, Train},
        spawn_member,
    },
};
use actix_rdma::{Rdma, RdmaClient, Transport};
use actix_tensor_store::{Dtype, Feed, Publisher, StateDict, Store, Subscriber, Tensor};

/// For waits that are meant to fail.
const BRIEF: Duration = Duration::from_millis(200);

/// The test's own proc, with a feed.
struct Home {
    proc: Proc,
    rdma: RdmaClient,
    feed: Feed,
    /// What the members that it spawns may use.
    transports: &'static str,
}

impl Home {
    /// In a spawned child, this serves and never returns.
    async fn start() -> Self {
        Self::start_with(Rdma::default(), "").await
    }

    async fn on(transport: Transport) -> Self {
        Self::start_with(Rdma::default().transports([transport]), transport.name()).await
    }

    async fn start_with(rdma: Rdma, transports: &'static str) -> Self {
        // A child takes its transports from its environment.
        let _ = builder(Rdma::default()).enter();
        let proc = builder(rdma).start().await.unwrap();
        Self {
            rdma: Rdma::of(&proc).unwrap(),
            feed: Feed::start(&proc, "feed").await.unwrap(),
            proc,
            transports,
        }
    }

    fn random(&self, dtype: Dtype, shape: &[usize], seed: u64) -> Tensor {
        let len = shape.iter().product::<usize>() * dtype.bitsize() / 8;
        Tensor::new(random(len, seed), dtype, shape).unwrap()
    }

    /// In this proc, with default settings.
    async fn publisher(&self, tensors: &StateDict) -> Publisher {
        let builder = Publisher::builder(&self.feed);
        builder.start(&self.proc, tensors).await.unwrap()
    }

    /// In this proc, with default settings.
    async fn subscriber(&self, tensors: &StateDict) -> Subscriber {
        let builder = Subscriber::builder(&self.feed);
        builder.start(&self.proc, tensors).await.unwrap()
    }

    async fn member(&self, model: &Model, step: u64) -> RemoteAddr<Member> {
        spawn_member(&self.proc, model, step, self.transports).await
    }

    async fn trainer(&self, model: &Model, mode: Mode) -> RemoteAddr<Member> {
        self.trainer_at(model, mode, 0, 1, 0).await
    }

    async fn trainer_at(
        &self,
        model: &Model,
        mode: Mode,
        rank: usize,
        ranks: usize,
        step: u64,
    ) -> RemoteAddr<Member> {
        let trainer = self.member(model, step).await;
        trainer
            .send(Publish {
                feed: self.feed.clone(),
                mode,
                rank,
                ranks,
                step,
            })
            .await
            .unwrap()
            .unwrap();
        trainer
    }

    async fn generator(
        &self,
        model: &Model,
        relay_patience: Option<Duration>,
    ) -> RemoteAddr<Member> {
        let generator = self.member(model, UNTRAINED).await;
        generator
            .send(Subscribe {
                feed: self.feed.clone(),
                relay_patience,
            })
            .await
            .unwrap()
            .unwrap();
        generator
    }

    /// A store whose one volume is in the member's process.
    async fn store(&self, limit: Option<usize>) -> (Store, RemoteAddr<Member>) {
        let store = Store::start(&self.proc, "store").await.unwrap();
        let host = self.volume(&store, limit).await;
        (store, host)
    }

    async fn volume(&self, store: &Store, limit: Option<usize>) -> RemoteAddr<Member> {
        let host = self.member(&Model::new([]), 0).await;
        host.send(HostVolume {
            store: store.id(),
            limit,
        })
        .await
        .unwrap()
        .unwrap();
        host
    }

    fn sums_at(&self, model: &Model, step: u64) -> Vec<u32> {
        checksums(&model.at(&self.rdma, step))
    }

    async fn assert_holds(&self, member: &RemoteAddr<Member>, model: &Model, step: u64) {
        assert_eq!(
            member.send(Checksums {}).await.unwrap(),
            self.sums_at(model, step),
            "step {step}"
        );
    }
}

/// A step that no trainer reaches.
const UNTRAINED: u64 = 1 << 20;

async fn train_one_step(trainer: &RemoteAddr<Member>) {
    let train = Train {
        change: Change::Step,
        times: 1,
    };
    trainer.send(train).await.unwrap().unwrap();
}

async fn process_of(member: &RemoteAddr<Member>) -> Process {
    member.send(Inspect {}).await.unwrap().0
}

fn dict<const N: usize>(tensors: [(&str, &Tensor); N]) -> StateDict {
    tensors
        .into_iter()
        .map(|(name, tensor)| (name.to_owned(), tensor.clone()))
        .collect()
}

fn bytes(tensor: &Tensor) -> Vec<u8> {
    tensor.to_vec().unwrap()
}

#[track_caller]
fn assert_says<T: std::fmt::Debug>(result: Result<T, actix_tensor_store::Error>, words: &str) {
    let text = result.unwrap_err().to_string();
    assert!(text.contains(words), "{text}");
}

const DTYPES: [Dtype; 22] = {
    use Dtype::*;
    [
        BOOL,
        F4,
        F6_E2M3,
        F6_E3M2,
        U8,
        I8,
        F8_E5M2,
        F8_E4M3,
        F8_E8M0,
        F8_E4M3FNUZ,
        F8_E5M2FNUZ,
        I16,
        U16,
        F16,
        BF16,
        I32,
        U32,
        F32,
        C64,
        F64,
        I64,
        U64,
    ]
};
