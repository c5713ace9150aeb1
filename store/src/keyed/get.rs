//! A client's side of a get: it looks the values up, plans, and reads them from the volumes.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use actix_mesh::Fault;
use actix_mesh_runtime::Deadline;
use actix_rdma::{Handle, RdmaClient};
use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{
    client::{Client, LeaseGuard},
    order::{Access, Permit},
    protocol::{ENCODED, Found, Lookup, Scope, Selection},
    value::{Get, Value},
    volume::{Limit, Volume},
};
use crate::{
    error::{Error, Result},
    geometry::Layout,
    observe::{Observed, Op},
    progress::Tracker,
    tensor::{DistinctTensors, StateDict, Tensor, name_of},
    transfer::{Move, Reader, Traffic, assign_sources},
    worker::Worker,
};

/// Values that are no tensors are copied once more after the read. Up to this many bytes in all,
/// that is quick enough for the shared thread.
const SMALL_COPY: usize = 1 << 20;

/// Gets the values of `selection`, each with its name. Once they are found, `choose` says what to
/// do with each.
pub(super) async fn get(
    client: &Client,
    selection: Selection,
    choose: impl FnOnce(Vec<Found>) -> Result<Vec<(Found, Get)>>,
) -> Result<Vec<(String, Value)>> {
    let observed = Observed::begin(Op::Get, &client.meters.gets).on_key(selection.keys().first());

    let getting = find_and_read(client, &selection, choose);
    let got = getting.instrument(observed.span.clone()).await;
    let took = observed.end(&got, |(got, ..)| &got.traffic);

    // The lease ends before the client's next call on these keys begins.
    let (got, mut lease, _permit) = got?;
    lease.took = took;
    drop(lease);
    Ok(got.values)
}

struct Got {
    values: Vec<(String, Value)>,
    traffic: Traffic,
}

async fn find_and_read<'a>(
    client: &'a Client,
    selection: &Selection,
    choose: impl FnOnce(Vec<Found>) -> Result<Vec<(Found, Get)>>,
) -> Result<(Got, LeaseGuard<'a>, Permit)> {
    let deadline = client.deadline();
    let keys = selection.keys();
    let permit = client.take_turn(keys, Access::Read, deadline).await?;

    let scope = selection.scope();
    let (found, lease) = look_up(client, selection, deadline).await?;
    let (found, gets) = choose(found)?.into_iter().unzip();

    let read = Read {
        worker: client.worker.clone(),
        scope,
        found,
        deadline,
        progress: client.progress.clone(),
    };
    let got = client.worker.write(|cancel| read.run(gets, cancel)).await?;
    Ok((got, lease, permit))
}

/// Finds the values, under a lease that keeps them readable.
async fn look_up<'a>(
    client: &'a Client,
    selection: &Selection,
    deadline: Deadline,
) -> Result<(Vec<Found>, LeaseGuard<'a>)> {
    let keys = selection.keys();
    let mut controller = client.controller(keys, deadline).await?;

    loop {
        let lease = client.new_lease(&controller, deadline);
        let lookup = Lookup {
            lease: lease.lease,
            selection: selection.clone(),
        };

        match controller.send(lookup).timeout(deadline.left()).await {
            Ok(found) => return Ok((found?, lease)),
            Err(error) => controller = client.successor(keys, error, deadline).await?,
        }
    }
}

/// What to do with each member that was found: fill the tensors of its name, or else read it whole.
pub(super) fn members_into(
    key: &str,
    found: Vec<Found>,
    tensors: &StateDict,
) -> Result<Vec<(Found, Get)>> {
    // A tensor with several names needs only one of them, since checkpoints leave out all but one
    // name of tied weights.
    let stored: HashSet<_> = found.iter().map(|found| &*found.name).collect();
    for keys in DistinctTensors::of(tensors).names {
        if !keys.iter().any(|key| stored.contains(name_of(key))) {
            let label = Scope::Dict(key.to_owned()).label(name_of(&keys[0]));
            return Err(Error::MissingKey(label.as_str().into()));
        }
    }

    let mut shards: HashMap<_, Vec<_>> = HashMap::new();
    for (key, tensor) in tensors {
        shards
            .entry(name_of(key))
            .or_default()
            .push(Get::Into(tensor.clone()));
    }

    let mut gets = Vec::new();
    for found in found {
        match shards.remove(&*found.name) {
            Some(shards) => gets.extend(shards.into_iter().map(|get| (found.clone(), get))),
            None => gets.push((found, Get::Whole)),
        }
    }
    Ok(gets)
}

pub(super) fn not_a_tensor(key: &str) -> Error {
    Error::mismatch(key, "it is not a tensor; get it whole")
}

/// The part of a get that writes, and so runs away from its caller.
struct Read {
    worker: Arc<Worker>,
    scope: Scope,
    found: Vec<Found>,
    deadline: Deadline,
    progress: Tracker,
}

impl Read {
    /// There is a get for each value that was found. Nothing lands unless every one fits.
    async fn run(self, gets: Vec<Get>, cancel: CancellationToken) -> Result<Got> {
        let mut plan = Plan::default();
        let mut tensors = Vec::new();
        for (found, get) in self.found.iter().zip(gets) {
            // A state dict may have a great many members, and the thread is shared.
            tokio::task::coop::consume_budget().await;

            let key = self.scope.label(&found.name);
            tensors.push(plan.add(&self.worker.rdma, &key, found, get)?);
        }

        let dests = plan.dests.into();
        let mut reader = Reader::new(&self.worker, self.deadline, cancel.clone());
        reader.progress = self.progress.clone();
        reader
            .progress
            .begin(|| plan.moves.iter().map(Move::byte_len).sum());

        if let Err(error) = reader.read(&plan.moves, &plan.sources, &dests).await {
            let lost = cancel.run_until_cancelled(self.find_lost_volume()).await;
            return Err(lost.flatten().unwrap_or(error));
        }
        drop(dests);

        let values: Vec<_> = self.found.into_iter().zip(tensors).collect();
        let opaque = values.iter().filter(|(found, _)| found.is_opaque());
        let bytes_to_copy: usize = opaque.map(|(_, tensor)| tensor.byte_len()).sum();
        let values = if bytes_to_copy <= SMALL_COPY {
            into_values(values)?
        } else {
            self.worker.compute(move || into_values(values)).await?
        };

        self.progress.finish();
        let traffic = reader.traffic;
        Ok(Got { values, traffic })
    }

    /// Looks for a volume that has ended. A read can fail for that before the controller knows.
    async fn find_lost_volume(&self) -> Option<Error> {
        let mut asked = HashSet::new();
        let mut answers = FuturesUnordered::new();
        for found in &self.found {
            for shard in &found.shards {
                if !asked.insert(&shard.volume) {
                    continue;
                }

                // Any question will do.
                let volume = self.worker.proc.addr::<Volume>(shard.volume.clone());
                let answer = volume.send(Limit).timeout(self.deadline.left());
                answers.push(async move { (found, answer.await) });
            }
        }

        while let Some((found, answer)) = answers.next().await {
            if let Err(error) = answer
                && let Fault::Ended(cause) = error.fault()
            {
                return Some(Error::VolumeGone {
                    key: self.scope.label(&found.name),
                    volume: error.actor().clone().into(),
                    cause: cause.clone(),
                });
            }
        }
        None
    }
}

/// Turns the tensors that were read back into the kinds of value that were put.
fn into_values(read: Vec<(Found, Tensor)>) -> Result<Vec<(String, Value)>> {
    let mut values = Vec::with_capacity(read.len());
    for (found, tensor) in read {
        let value = match found.opaque_digest {
            None => Value::Tensor(tensor),
            Some(digest) if tensor.tag() == ENCODED => Value::Encoded {
                bytes: tensor.to_vec()?,
                digest,
            },
            Some(_) => Value::Bytes(tensor.to_vec()?),
        };
        values.push((found.name, value));
    }
    Ok(values)
}

/// All the reads of one get.
#[derive(Default)]
struct Plan {
    moves: Vec<Move>,
    sources: Vec<Handle>,
    dests: Vec<Tensor>,
    /// The index in `dests` of each read that is planned. Tied tensors meet here, and move once.
    planned: HashMap<ReadId, usize>,
    /// By its address and layout, the key that fills each of the caller's tensors.
    claimed: HashMap<(usize, Layout), String>,
}

/// Two values with the same id take the same bytes to the same place.
#[derive(PartialEq, Eq, Hash)]
struct ReadId {
    blobs: Vec<u64>,
    layout: Layout,
    /// Of the caller's memory, if that is the destination.
    address: Option<usize>,
}

impl Plan {
    /// Adds the reads for one value, and gives the tensor that will hold it.
    fn add(&mut self, rdma: &RdmaClient, key: &str, found: &Found, get: Get) -> Result<Tensor> {
        let layout = dest_layout(key, found, &get)?;
        let given = match get {
            Get::Into(tensor) => Some(tensor),
            Get::Whole | Get::Slice(_) => None,
        };

        let id = ReadId {
            blobs: found.shards.iter().map(|shard| shard.blob).collect(),
            layout: layout.clone(),
            address: given.as_ref().map(|tensor| tensor.region().as_ptr().addr()),
        };
        if let Some(dest) = self.planned.get(&id) {
            return Ok(self.dests[*dest].clone());
        }
        if let Some(address) = id.address {
            self.claim(key, address, &layout)?;
        }

        let dest = self.dests.len();
        self.add_moves(key, found, dest, &layout)?;

        let tensor = match given {
            Some(tensor) => tensor,
            None => Tensor::alloc_private(rdma, layout)?,
        };
        self.dests.push(tensor.clone());
        self.planned.insert(id, dest);
        Ok(tensor)
    }

    /// Fails if another value is to fill the same memory.
    fn claim(&mut self, key: &str, address: usize, layout: &Layout) -> Result<()> {
        if layout.block.is_empty() {
            return Ok(());
        }

        match self
            .claimed
            .insert((address, layout.clone()), key.to_owned())
        {
            Some(other) => Err(Error::tied_only_here(key, &other)),
            None => Ok(()),
        }
    }

    /// Adds the moves that fill the destination number `dest` from the value's shards.
    fn add_moves(&mut self, key: &str, found: &Found, dest: usize, layout: &Layout) -> Result<()> {
        let layouts = found.shards.iter().map(|shard| &shard.layout);
        let offers: Vec<_> = layouts.enumerate().collect();

        for mut assignment in assign_sources(key, dest, layout, &offers, false)? {
            // Its source was an index among the shards, and becomes one among the plan's.
            let shard = &found.shards[assignment.source];
            assignment.source = self.sources.len();
            self.sources.push(shard.handle.clone());

            assignment.plan(&shard.layout, layout, &mut self.moves);
        }
        Ok(())
    }
}

/// The layout of the tensor that `get` fills, if that is a get which the value allows.
fn dest_layout(key: &str, found: &Found, get: &Get) -> Result<Layout> {
    let mismatch = |reason| Error::mismatch(key, reason);

    let stored = &found.shards[0].layout;
    let mut whole = Layout::whole(stored.dtype, &stored.global).map_err(mismatch)?;
    whole.tag = stored.tag;

    match get {
        Get::Whole => Ok(whole),
        _ if found.is_opaque() => Err(not_a_tensor(key)),
        Get::Slice(ranges) => whole.slice(ranges).map_err(mismatch),
        Get::Into(tensor) => {
            tensor.check_destination(key)?;
            Ok(tensor.layout.clone())
        }
    }
}
