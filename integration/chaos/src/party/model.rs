//! The model that a job syncs. Each rank has an equal part of every tensor.
//!
//! In the first tensor each rank writes its step, as a *stamp*. The others hold random bytes that
//! follow from the step, so a generator can tell by itself whether what it has is whole.

use actix_rdma::RdmaClient;
use actix_tensor_store::{Dtype, Error, StateDict, Tensor};

use super::protocol::{Step, TRAINER_RANKS};
use crate::content;

const STAMP: usize = 16;
/// Each tensor's name, and the length of one rank's part.
const TENSORS: [(&str, usize); 4] = [("stamp", STAMP), ("a", 300_001), ("b", 30_000), ("c", 3)];

/// What a whole tensor holds at a step.
fn contents(index: usize, step: Step) -> Vec<u8> {
    if index == 0 {
        let stamp = [step.run, step.version].map(u64::to_le_bytes).concat();
        return stamp.repeat(TRAINER_RANKS);
    }

    // Each tensor changes with every other version, so that a delta is often worth sending.
    let changes = (step.version + index as u64) / 2;
    let seed = step.run * 10_007 + index as u64 * 100_000 + changes;
    content::bytes(seed, TENSORS[index].1 * TRAINER_RANKS).to_vec()
}

/// A generator's tensors.
pub fn whole(rdma: &RdmaClient) -> Result<StateDict, Error> {
    let mut model = StateDict::default();
    for (name, len) in TENSORS {
        let tensor = Tensor::alloc(rdma, Dtype::U8, &[len * TRAINER_RANKS])?;
        model.insert(name.into(), tensor);
    }
    Ok(model)
}

/// A rank's tensors.
pub fn shards(rdma: &RdmaClient, rank: usize) -> Result<StateDict, Error> {
    let mut model = StateDict::default();
    for (name, len) in TENSORS {
        let tensor = Tensor::alloc(rdma, Dtype::U8, &[len])?;
        let shard = tensor.shard_of(&[len * TRAINER_RANKS], &[len * rank])?;
        model.insert(name.into(), shard);
    }
    Ok(model)
}

/// Brings a rank's tensors to a step.
pub fn train(shards: &StateDict, step: Step) -> Result<(), Error> {
    for (index, (name, len)) in TENSORS.into_iter().enumerate() {
        let shard = &shards[name];
        shard.copy_from_slice(&contents(index, step)[shard.offset()[0]..][..len])?;
    }
    Ok(())
}

/// The step that all of a model is at, or else what is wrong with it.
pub fn step_of(bytes_of: impl Fn(&str) -> Result<Vec<u8>, Error>) -> Result<Step, String> {
    let read = |name| bytes_of(name).map_err(|error| error.to_string());

    let stamps = read(TENSORS[0].0)?;
    let Some([run, version]) = stamps.as_chunks().0.first_chunk() else {
        return Err(format!("the stamp is {stamps:?}"));
    };
    let step = Step {
        run: u64::from_le_bytes(*run),
        version: u64::from_le_bytes(*version),
    };

    for (index, (name, _)) in TENSORS.into_iter().enumerate() {
        if read(name)? != contents(index, step) {
            return Err(format!("{name:?} is not that of {step:?}"));
        }
    }
    Ok(step)
}

#[test]
fn a_part_from_another_step_is_noticed() {
    let step = Step { run: 2, version: 7 };

    // The second rank's part of the tensor `odd_one` is from the step `other`.
    let judge = |odd_one: &str, other: Step| {
        step_of(|name| {
            let index = TENSORS.iter().position(|tensor| tensor.0 == name).unwrap();
            let len = TENSORS[index].1;

            let mut bytes = contents(index, step);
            if name == odd_one {
                bytes[len..].copy_from_slice(&contents(index, other)[len..]);
            }
            Ok(bytes)
        })
    };

    assert_eq!(judge("a", step), Ok(step));
    assert!(judge("stamp", step.next()).is_err());
    assert!(judge("b", step.next()).is_err());
    assert!(judge("a", Step { run: 1, ..step }).is_err());
}
