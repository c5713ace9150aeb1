//! A proc, and an [`Owner`] that it reaches by one forced transport.

use actix_mesh::{Proc, ProcBuilder, ProcMesh, RemoteAddr, Shape, ValueMesh};
use actix_rdma::{Handle, Rdma, RdmaClient, Region, Stats, Transport};

use crate::{
    data::Kind,
    owner::{Checksums, Expose, Inspect, Owner},
    process::Process,
};

/// Names the verbs devices of spawned owners, where they should differ from the test's own.
pub const OWNER_DEVICES: &str = "ACTIX_TEST_OWNER_DEVICES";

/// The transport between the two ends, and the kind of memory at each.
#[derive(Debug, Clone, Copy)]
pub struct Setup {
    pub transport: Transport,
    /// The owner's memory.
    pub remote: Kind,
    pub local: Kind,
}

impl Setup {
    pub const fn new(transport: Transport, kind: Kind) -> Self {
        Self {
            transport,
            remote: kind,
            local: kind,
        }
    }
}

/// A proc that can be a rig, or spawn one's owner.
pub fn builder(rdma: Rdma) -> ProcBuilder {
    Proc::builder().plugin(rdma).actor::<Owner>()
}

/// Starts an owner in a new process.
pub async fn spawn_owner(proc: &Proc, environment: &[(&str, &str)]) -> RemoteAddr<Owner> {
    spawn_proc(proc, environment)
        .await
        .spawn("owner", &())
        .at_rank(0)
        .await
        .expect("the owner starts")
}

/// Starts one proc in a new process, with these variables added to its environment.
pub async fn spawn_proc(proc: &Proc, environment: &[(&str, &str)]) -> ProcMesh {
    let mut spawning = proc.spawn([("procs", 1)]);

    if let Ok(devices) = std::env::var(OWNER_DEVICES) {
        spawning = spawning.env("ACTIX_RDMA_DEVICES", devices.as_str());
    }
    for &(name, value) in environment {
        spawning = spawning.env(name, value);
    }

    spawning.await.expect("the proc starts")
}

/// Starts an owner in `proc` itself.
pub async fn local_owner(proc: &Proc, name: &str) -> RemoteAddr<Owner> {
    let only = Shape::new([("procs", 1)])
        .and_then(|shape| ValueMesh::new(shape, vec![proc.id()]))
        .expect("it has one rank");

    ProcMesh::new(proc, only)
        .spawn(name, &())
        .at_rank(0)
        .await
        .expect("the owner starts")
}

pub struct Rig {
    pub setup: Setup,
    pub proc: Proc,
    pub rdma: RdmaClient,
    /// In the same proc for `loopback`, and else in another process.
    pub owner: RemoteAddr<Owner>,
}

impl Rig {
    /// In a spawned child, this serves and never returns.
    pub async fn start(setup: Setup) -> Self {
        let rdma = Rdma::default().transports([setup.transport]);
        Self::start_with(setup, builder(rdma)).await
    }

    pub async fn start_with(setup: Setup, builder: ProcBuilder) -> Self {
        let proc = builder.start().await.expect("the proc starts");
        let rdma = Rdma::of(&proc).expect("the transport is present");

        let owner = match setup.transport {
            Transport::Loopback => local_owner(&proc, "owner").await,
            _ => spawn_owner(&proc, &[]).await,
        };
        Self {
            setup,
            proc,
            rdma,
            owner,
        }
    }

    /// The owner's memory, of which the `i`th holds `random(sizes[i], seed + i)`.
    pub async fn expose_all(&self, sizes: &[usize], seed: u64, writable: bool) -> Vec<Handle> {
        let expose = Expose {
            kind: self.setup.remote,
            sizes: sizes.to_vec(),
            seed,
            writable,
        };
        self.owner.send(expose).await.expect("the owner answers")
    }

    /// The owner's memory, holding `random(len, seed)`.
    pub async fn expose(&self, len: usize, seed: u64, writable: bool) -> Handle {
        self.expose_all(&[len], seed, writable).await.remove(0)
    }

    /// Local memory, holding `random(len, seed)`.
    pub fn local(&self, len: usize, seed: u64) -> Region {
        self.setup.local.make(&self.rdma, len, seed)
    }

    /// The checksum of a whole exposure's memory, as its owner sees it.
    pub async fn remote_checksum(&self, handle: &Handle) -> u32 {
        let handles = vec![handle.clone()];
        let checksums = self.owner.send(Checksums { handles }).await;
        checksums.expect("the owner answers")[0]
    }

    pub async fn inspect(&self) -> (Process, Stats) {
        self.owner
            .send(Inspect {})
            .await
            .expect("the owner answers")
    }

    /// `bytes`, or less on the slow emulated devices that verbs tests run on.
    pub fn scaled(&self, bytes: usize) -> usize {
        if self.setup.transport == Transport::Verbs {
            bytes / 8
        } else {
            bytes
        }
    }
}
