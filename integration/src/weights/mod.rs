//! Trainers, generators and store clients in other processes, for the store's tests and benchmark
//! cases.

pub mod member;
pub mod shaped;

use actix_mesh::{Proc, ProcBuilder, RemoteAddr};
use actix_rdma::{Rdma, RdmaClient};
use actix_tensor_store::{Dtype, StateDict, Tensor, Volume};
use serde::{Deserialize, Serialize};

use self::member::Member;
use crate::{
    data::{Kind, checksum, fill},
    rig,
};

/// BF16 vectors of these sizes in bytes.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Model {
    pub sizes: Vec<usize>,
    pub kind: Kind,
}

impl Model {
    pub fn new(sizes: impl Into<Vec<usize>>) -> Self {
        Self {
            sizes: sizes.into(),
            kind: Kind::Foreign,
        }
    }

    pub fn bytes(&self) -> usize {
        self.sizes.iter().sum()
    }

    /// Its tensors as they are at `step`.
    pub fn at(&self, rdma: &RdmaClient, step: u64) -> StateDict {
        let tensor = |(index, len): (usize, &usize)| {
            let memory = self.kind.make(rdma, *len, seed(step, index));
            let tensor = Tensor::new(memory, Dtype::BF16, &[len / 2]);
            (format!("{index:05}"), tensor.expect("the memory fits"))
        };

        self.sizes.iter().enumerate().map(tensor).collect()
    }
}

/// The seed of one tensor's bytes at one step.
fn seed(step: u64, index: usize) -> u64 {
    step << 32 | index as u64
}

/// Gives the tensors of a [`Model`] their contents at `step`.
pub fn set_step(tensors: &StateDict, step: u64) {
    for (index, tensor) in tensors.values().enumerate() {
        fill(tensor.region(), seed(step, index));
    }
}

/// Changes each element with a chance of `percent` in 100.
pub fn perturb(tensors: &StateDict, percent: u32, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);

    for tensor in tensors.values() {
        let width = tensor.dtype().bitsize().div_ceil(8);
        let change = |bytes: &mut [u8]| {
            for element in bytes.chunks_mut(width) {
                if random.u32(..100) < percent {
                    element[random.usize(..width)] ^= random.u8(1..);
                }
            }
        };
        tensor.modify(change).expect("it is writable");
    }
}

pub fn checksums(tensors: &StateDict) -> Vec<u32> {
    tensors
        .values()
        .map(|tensor| checksum(tensor.region()))
        .collect()
}

/// A proc that can host members and volumes, as well as owners.
pub fn builder(rdma: Rdma) -> ProcBuilder {
    // A process that a test has suspended must not count as dead meanwhile.
    rig::builder(rdma)
        .liveness(10 * crate::process::PATIENCE)
        .actor::<Member>()
        .actor::<Volume>()
}

/// Starts a member in a new process, with its tensors at `step`. An empty `transports` allows all.
pub async fn spawn_member(
    proc: &Proc,
    model: &Model,
    step: u64,
    transports: &str,
) -> RemoteAddr<Member> {
    let procs = rig::spawn_proc(proc, &[("ACTIX_RDMA_TRANSPORTS", transports)]).await;
    procs
        .spawn("member", &(model.clone(), step))
        .at_rank(0)
        .await
        .expect("the member starts")
}
