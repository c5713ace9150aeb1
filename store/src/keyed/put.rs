//! A client's side of a put.
//!
//! A put by one of several ranks must be counted at the controller however it ends, or that rank's
//! next put would be taken for this one. So the controller gets exactly one message for it, in the
//! order of the client's calls: `Put`, or else `Skip`.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use actix_mesh_dtype::Dtype;
use actix_mesh_runtime::Deadline;
use actix_rdma::{Exposure, RdmaClient, Region};

use super::{
    client::Client,
    order::{Access, Permit},
    protocol::{Participant, Put, PutSignature, Scope, Skip, Upload},
    value::Value,
};
use crate::{
    deadline::DeadlineExt,
    error::{Error, Result},
    tensor::{DistinctTensors, StateDict, Tensor, expose_all},
};

/// The controller ends a put at its deadline and says why. This is how long its answer may take.
const GRACE: Duration = Duration::from_secs(1);

/// Stores `values`, whose names mean what `scope` says.
pub(super) async fn put(
    client: &Client,
    scope: Scope,
    values: BTreeMap<String, Value>,
) -> Result<()> {
    let pending = PendingPut::new(client, scope.clone(), values.keys().cloned());
    let deadline = client.deadline();

    let exposed = Exposed::of(&client.worker.rdma, values).await?;
    let Queued {
        signature,
        permit: _permit,
    } = pending.wait(deadline).await?;

    // Nothing is awaited from here until the request is under way, so the put is sure to count.
    let lease = client.new_lease(deadline);
    let request = client.controller.send(Put {
        lease: lease.lease,
        participant: participant(client, signature),
        uploads: exposed.uploads,
    });

    // A request that is dropped may be withdrawn. So it is left to run, and a caller who goes
    // ends the put by ending its lease.
    let answer = client.worker.detach(request)?;
    let patience = Deadline::after(deadline.left() + GRACE);
    let Some(Ok(answer)) = client.worker.within(patience, answer).await? else {
        let controller = client.controller.id();
        return Err(deadline.missed(format!("the store's controller, {controller}")));
    };

    match answer? {
        // The controller knows only how much time was left, so give the caller's own limit.
        Err(Error::Timeout { waiting_for, .. }) if deadline.has_passed() => {
            Err(deadline.missed(waiting_for))
        }
        // A volume's read fails if the tensor was written to, and only this side can tell that.
        Err(Error::PutFailed { .. }) if let Some(name) = exposed.sources.first_changed() => {
            Err(Error::changed_meanwhile(&scope.label(name), "put"))
        }
        outcome => outcome,
    }
}

/// Counts as a put of `names`, which are sorted, and makes the other ranks' parts of that put fail.
pub(super) fn skip(client: &Client, scope: Scope, names: impl Iterator<Item = String>) {
    drop(PendingPut::new(client, scope, names));
}

/// A put that has its place among the client's calls.
struct Queued {
    signature: PutSignature,
    permit: Permit,
}

/// A put that the controller has not heard of. If it is dropped, a `Skip` goes in its place.
struct PendingPut<'a> {
    client: &'a Client,
    /// `None` once it is no longer pending.
    queued: Option<Queued>,
}

impl<'a> PendingPut<'a> {
    /// `names` are sorted.
    fn new(client: &'a Client, scope: Scope, names: impl Iterator<Item = String>) -> Self {
        let keys = match scope {
            Scope::Keys => names.collect(),
            Scope::Dict(_) => Vec::new(),
        };
        let signature = PutSignature {
            scope,
            keys,
            ranks: client.rank.count,
            group: client.group,
            step: client.step,
        };

        let access = if client.rank.has_peers() {
            Access::WriteShard {
                rank: client.rank.index,
            }
        } else {
            Access::Write
        };
        let permit = client.order.enqueue(signature.keys().to_vec(), access);

        Self {
            client,
            queued: Some(Queued { signature, permit }),
        }
    }

    /// Waits for the client's earlier calls. After that, it is for the caller to send the put.
    async fn wait(mut self, deadline: Deadline) -> Result<Queued> {
        if let Some(queued) = &self.queued {
            self.client.wait_for(&queued.permit, deadline).await?;
        }
        Ok(self.queued.take().expect("only this and the drop take it"))
    }
}

impl Drop for PendingPut<'_> {
    fn drop(&mut self) {
        let Some(Queued { signature, permit }) = self.queued.take() else {
            return;
        };
        if !self.client.rank.has_peers() {
            return;
        }

        let client = self.client.clone();
        let _ = self.client.worker.detach(async move {
            permit.granted().await;
            let skip = Skip(participant(&client, signature));
            let _ = client.controller.send(skip).await;
        });
    }
}

fn participant(client: &Client, signature: PutSignature) -> Participant {
    let proc = &client.worker.proc;
    Participant {
        signature,
        rank: client.rank.index,
        proc: proc.id(),
        uptime: proc.uptime(),
    }
}

/// A put's values, where volumes can read them.
struct Exposed {
    uploads: Vec<Upload>,
    sources: Sources,
}

/// The memory behind a put's uploads. It can be read for as long as this lives.
struct Sources {
    /// For each upload, its first name.
    names: Vec<String>,
    exposures: Vec<Exposure<Region>>,
}

impl Sources {
    /// The name of a tensor that has been written to since it was exposed.
    fn first_changed(&self) -> Option<&str> {
        let mut exposures = self.exposures.iter();
        let changed = exposures.position(|exposure| !exposure.is_at(0))?;
        Some(&self.names[changed])
    }
}

impl Exposed {
    async fn of(rdma: &RdmaClient, values: BTreeMap<String, Value>) -> Result<Self> {
        let mut tensors = StateDict::new();
        let mut digests = HashMap::new();
        for (name, value) in values {
            let (tensor, digest) = as_tensor(value)?;
            if let Some(digest) = digest {
                digests.insert(name.clone(), digest);
            }
            tensors.insert(name, tensor);
        }

        let DistinctTensors { names, tensors } = DistinctTensors::of(&tensors);
        let sources = Sources {
            exposures: expose_all(rdma, &tensors).await?,
            names: names.iter().map(|names| names[0].clone()).collect(),
        };

        let mut uploads = Vec::new();
        for (index, names) in names.into_iter().enumerate() {
            uploads.push(Upload {
                digest: digests.get(&names[0]).copied(),
                names,
                layout: tensors[index].layout.clone(),
                handle: sources.exposures[index].handle(),
            });
        }
        Ok(Self { uploads, sources })
    }
}

/// A value that is no tensor is stored as a tensor of bytes, and has a digest that marks it so.
fn as_tensor(value: Value) -> Result<(Tensor, Option<u64>)> {
    let (bytes, digest) = match value {
        Value::Tensor(tensor) => return Ok((tensor, None)),
        Value::Encoded { bytes, digest } => (bytes, digest),
        Value::Bytes(bytes) => {
            let digest = (bytes.len() as u64) << 32 | u64::from(crc32fast::hash(&bytes));
            (bytes, digest)
        }
    };

    let shape = [bytes.len()];
    Ok((Tensor::new(bytes, Dtype::U8, &shape)?, Some(digest)))
}
