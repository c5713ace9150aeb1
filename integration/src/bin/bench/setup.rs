//! The procs, memory and rows that several cases have in common.

use actix_mesh::{BoxError, ProcBuilder};
use actix_mesh_integration::{
    data::{Kind, checksum},
    owner::{Checksums, Clear},
    rig::{Rig, Setup},
};
use actix_rdma::{Batch, Handle, Rdma, Region, Transport};

use crate::{
    limits::Bare,
    report::{Row, Samples},
};

/// The ways between two processes of one host.
pub const PATHS: [Setup; 3] = [
    Setup::new(Transport::Shm, Kind::Allocated),
    Setup::new(Transport::Shm, Kind::Foreign),
    Setup::new(Transport::Tcp, Kind::Foreign),
];

/// The sizes of Qwen3-0.6B's 310 tensors in bf16.
pub fn qwen() -> Vec<usize> {
    const HIDDEN: usize = 1024;
    const VOCABULARY: usize = 151_936;
    const LAYERS: usize = 28;

    let matrices = [2048, 1024, 1024, 2048, 3072, 3072, 3072].map(|rows| rows * HIDDEN);
    let norms = [HIDDEN, HIDDEN, 128, 128];

    let mut elements = vec![VOCABULARY * HIDDEN];
    for _ in 0..LAYERS {
        elements.extend(matrices);
        elements.extend(norms);
    }
    elements.push(HIDDEN);

    elements.into_iter().map(|count| 2 * count).collect()
}

/// What every proc of the benchmark can do.
pub fn program(rdma: Rdma) -> ProcBuilder {
    actix_mesh_integration::weights::builder(rdma).actor::<Bare>()
}

/// The same, with only one transport.
pub fn program_on(transport: Transport) -> ProcBuilder {
    program(Rdma::default().transports([transport]))
}

pub async fn rig(setup: Setup) -> Rig {
    Rig::start_with(setup, program_on(setup.transport)).await
}

/// The row of a case that moved `bytes` on this rig.
pub fn row(case: &str, rig: &Rig, bytes: usize, samples: &Samples) -> Row {
    Row::new(case, rig.setup.transport, bytes)
        .with("memory", rig.setup.remote)
        .timed(samples)
}

/// Asserts that both ends hold the same bytes, and has the owner drop all its memory.
pub async fn check(rig: &Rig, remotes: &[Handle], locals: &[Region]) -> Result<(), BoxError> {
    let handles = remotes.to_vec();
    let theirs = rig.owner.send(Checksums { handles }).await?;
    let ours: Vec<_> = locals.iter().map(checksum).collect();
    assert_eq!(theirs, ours);

    Ok(rig.owner.send(Clear {}).await?)
}

/// Tensors at both ends, and a batch that moves them all.
pub struct Tensors {
    pub remotes: Vec<Handle>,
    pub locals: Vec<Region>,
    pub batch: Batch,
}

impl Tensors {
    /// Exposes tensors of these sizes, and plans `op` on each, which is "read" or "write".
    pub async fn plan(
        rig: &Rig,
        sizes: &[usize],
        op: &str,
        writable: bool,
    ) -> Result<Self, BoxError> {
        let remotes = rig.expose_all(sizes, 1, writable).await;
        let locals: Vec<_> = sizes.iter().map(|len| rig.local(*len, 0)).collect();

        let mut batch = Batch::new();
        for (remote, local) in remotes.iter().zip(&locals) {
            match op {
                "write" => batch.write(remote, local)?,
                _ => batch.read(remote, local)?,
            };
        }

        Ok(Self {
            remotes,
            locals,
            batch,
        })
    }

    /// Runs the batch once.
    pub async fn transfer(&self, rig: &Rig) {
        rig.rdma.run(&self.batch).await.expect("the owner lives");
    }

    pub async fn check(&self, rig: &Rig) -> Result<(), BoxError> {
        check(rig, &self.remotes, &self.locals).await
    }
}
