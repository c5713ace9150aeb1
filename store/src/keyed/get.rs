//! Reads the values that the controller has found.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use actix_mesh::Fault;
use actix_rdma::Handle;
use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio_util::sync::CancellationToken;

use super::{
    Get, Value, Volume,
    protocol::{Found, Scope},
    volume::Limit,
};
use crate::{
    Error, StateDict, Tensor,
    error::Result,
    geometry::Layout,
    tensor::Distinct,
    transfer::{Move, Reader, share_out},
    worker::{Deadline, Worker},
};

pub(super) fn not_a_tensor(key: &str) -> Error {
    Error::mismatch(key, "it is not a tensor; get it whole")
}

#[derive(Default)]
struct Plan {
    moves: Vec<Move>,
    sources: Vec<Handle>,
    dests: Vec<Tensor>,
    /// By the blobs read and the memory filled, if the caller gave any. Tied tensors meet here, and move once.
    planned: HashMap<(Vec<u64>, Layout, Option<usize>), usize>,
    /// The key that fills each piece of the caller's memory.
    claimed: HashMap<(usize, Layout), String>,
}

impl Plan {
    /// Gives the tensor that will hold the value.
    fn add(&mut self, worker: &Worker, key: &str, found: &Found, get: Get) -> Result<Tensor> {
        let stored = &found.shards[0].layout;
        let whole = Layout::whole(stored.dtype, &stored.global)
            .map_err(|reason| Error::mismatch(key, reason))?;
        let whole = Layout {
            tag: stored.tag,
            ..whole
        };
        let (layout, given) = match get {
            Get::Whole => (whole, None),
            _ if found.opaque => return Err(not_a_tensor(key)),
            Get::Slice(ranges) => (
                whole
                    .slice(&ranges)
                    .map_err(|reason| Error::mismatch(key, reason))?,
                None,
            ),
            Get::Into(tensor) => (
                tensor.layout.clone(),
                Some(tensor.check_destination(key).map(|()| tensor)?),
            ),
        };
        let blobs = found.shards.iter().map(|shard| shard.blob).collect();
        let identity = (
            blobs,
            layout.clone(),
            given.as_ref().map(|tensor| tensor.region().as_ptr().addr()),
        );
        if let Some(dest) = self.planned.get(&identity) {
            return Ok(self.dests[*dest].clone());
        }
        if let Some(address) = identity.2.filter(|_| layout.block.len() > 0)
            && let Some(other) = self
                .claimed
                .insert((address, layout.clone()), key.to_owned())
        {
            return Err(Error::tied_only_here(key, &other));
        }
        let offers: Vec<_> = found
            .shards
            .iter()
            .map(|shard| &shard.layout)
            .enumerate()
            .collect();
        for mut share in share_out(key, (self.dests.len(), &layout), &offers, false)? {
            let shard = &found.shards[share.source];
            share.source = self.sources.len();
            share.plan(&shard.layout, &layout, &mut self.moves);
            self.sources.push(shard.handle.clone());
        }
        let tensor = given.map_or_else(|| Tensor::alloc_private(&worker.rdma, layout), Ok)?;
        self.planned.insert(identity, self.dests.len());
        self.dests.push(tensor.clone());
        Ok(tensor)
    }
}

/// What to do with each member that was found: fill the tensor of its name, or else read it whole.
///
/// A tensor with several names needs only one of them, since checkpoints leave out all but one name of tied weights.
pub(super) fn members_into(key: &str, found: &[Found], tensors: &StateDict) -> Result<Vec<Get>> {
    let stored: HashSet<_> = found.iter().map(|found| &found.name).collect();
    for names in Distinct::of(tensors).names {
        if !names.iter().any(|name| stored.contains(name)) {
            return Err(Error::MissingKey(
                Scope::Dict(key.to_owned()).label(&names[0]),
            ));
        }
    }
    let get = |found: &Found| {
        tensors
            .get(&found.name)
            .cloned()
            .map_or(Get::Whole, Get::Into)
    };
    Ok(found.iter().map(get).collect())
}

/// There is a get for each value. Nothing lands unless every one fits.
pub(super) async fn read(
    worker: Arc<Worker>,
    scope: Scope,
    found: Vec<Found>,
    gets: Vec<Get>,
    deadline: Deadline,
    cancel: CancellationToken,
) -> Result<Vec<(String, Value)>> {
    let mut plan = Plan::default();
    let mut tensors = Vec::new();
    for (found, get) in found.iter().zip(gets) {
        tensors.push(plan.add(&worker, &scope.label(&found.name), found, get)?);
    }
    let mut reader = Reader::new(&worker, deadline, cancel.clone());
    if let Err(error) = reader
        .read(&plan.moves, &plan.sources, &plan.dests.into())
        .await
    {
        let lost = cancel
            .run_until_cancelled(lost_volume(&worker, &scope, &found, deadline))
            .await;
        return Err(lost.flatten().unwrap_or(error));
    }
    let value = |(found, tensor): (Found, Tensor)| match found.opaque {
        true => Ok((found.name, Value::Bytes(tensor.to_vec()?))),
        false => Ok((found.name, Value::Tensor(tensor))),
    };
    found.into_iter().zip(tensors).map(value).collect()
}

/// A read can fail for a volume's end before the controller knows of it.
async fn lost_volume(
    worker: &Worker,
    scope: &Scope,
    found: &[Found],
    deadline: Deadline,
) -> Option<Error> {
    let (mut asked, mut answers) = (HashSet::new(), FuturesUnordered::new());
    for found in found {
        for shard in found
            .shards
            .iter()
            .filter(|shard| asked.insert(&shard.volume))
        {
            let answer = worker
                .proc
                .addr::<Volume>(shard.volume.clone())
                .send(Limit)
                .timeout(deadline.left());
            answers.push(async move { (found, answer.await) });
        }
    }
    while let Some((found, answer)) = answers.next().await {
        if let Err(error) = answer
            && let Fault::Ended(cause) = error.fault()
        {
            let (key, volume) = (scope.label(&found.name), error.actor().clone().into());
            return Some(Error::VolumeGone {
                key,
                volume,
                cause: cause.clone(),
            });
        }
    }
    None
}
