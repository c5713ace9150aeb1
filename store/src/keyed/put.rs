//! A client's side of a put.
//!
//! A put by one of several ranks must be counted at the controller however it ends, or that rank's
//! next put would be taken for this one. So the controller gets exactly one message for it, in the
//! order of the client's calls: `Put`, or else `Skip`.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use actix_mesh::RemoteAddr;
use actix_mesh_dtype::Dtype;
use actix_mesh_runtime::Deadline;
use actix_rdma::{Exposure, RdmaClient, Region};
use tracing::Instrument;

use super::{
    client::Client,
    controller::Controller,
    numbering::{Counted, Series},
    order::{Access, Permit},
    protocol::{ENCODED, Participant, Put, PutSignature, Scope, Skip, Upload},
    value::Value,
};
use crate::{
    deadline::DeadlineExt,
    error::{Error, Result},
    observe::{Observed, Op},
    tensor::{DistinctTensors, StateDict, Tensor, expose_all, name_of, names_of},
    transfer::Traffic,
};

/// The controller ends a put at its deadline and says why. This is how long its answer may take.
const GRACE: Duration = Duration::from_secs(1);

/// Stores `values`, whose names mean what `scope` says.
pub(super) async fn put(
    client: &Client,
    scope: Scope,
    values: BTreeMap<String, Value>,
) -> Result<()> {
    let key = match &scope {
        Scope::Dict(key) => Some(key),
        Scope::Keys => values.keys().next(),
    };
    let observed = Observed::begin(Op::Put, &client.meters.puts).on_key(key);

    let putting = expose_and_send(client, scope, values);
    let traffic = putting.instrument(observed.span.clone()).await;
    observed.end(&traffic, |traffic| traffic);
    traffic.map(drop)
}

/// Gives the account of the volumes' reads.
async fn expose_and_send(
    client: &Client,
    scope: Scope,
    values: BTreeMap<String, Value>,
) -> Result<Traffic> {
    let names = names_of(values.keys());
    let pending = PendingPut::new(client, scope.clone(), names.into_iter());
    let deadline = client.deadline();

    let mut exposed = Exposed::of(&client.worker.rdma, values).await?;
    let (queued, controller) = pending.wait(deadline).await?;
    let first_key = Vec::from_iter(queued.signature.keys().first().cloned());
    exposed.renew_handles();

    // Nothing is awaited from here until the request is under way, so the put is sure to count.
    let lease = client.new_lease(&controller, deadline);
    let request = controller.send(Put {
        lease: lease.lease,
        participant: queued.participant(client, &controller),
        uploads: exposed.uploads,
    });

    // A request that is dropped may be withdrawn. So it is left to run, and a caller who goes
    // ends the put by ending its lease.
    let answer = client.worker.detach(request)?;
    let patience = Deadline::after(deadline.left() + GRACE);
    let Some(Ok(answer)) = client.worker.within(patience, answer).await? else {
        let controller = controller.id();
        return Err(deadline.missed(format!("the store's controller, {controller}")));
    };

    match answer.map_err(|error| client.unanswered(&first_key, error, deadline))? {
        // The controller knows only how much time was left, so give the caller's own limit.
        Err(Error::Timeout { waiting_for, .. }) if deadline.has_passed() => {
            Err(deadline.missed(waiting_for))
        }
        // A volume's read fails if the tensor was written to, and only this side can tell that.
        Err(Error::PutFailed { .. }) if let Some(name) = exposed.sources.first_changed() => {
            Err(Error::changed_meanwhile(&scope.label(name), "put"))
        }
        Err(error) => Err(error),
        Ok((number, traffic)) => {
            if let Some(counted) = &queued.counted {
                counted.note_landed(number, controller.id().proc());
            }
            Ok(traffic)
        }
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
    /// Set if it is paired with other ranks' puts by count.
    counted: Option<Counted>,
}

impl Queued {
    fn participant(&self, client: &Client, controller: &RemoteAddr<Controller>) -> Participant {
        let proc = &client.worker.proc;
        let counted = self.counted.as_ref();

        Participant {
            signature: self.signature.clone(),
            rank: client.rank.index,
            proc: proc.id(),
            uptime: proc.uptime(),
            number: counted.map(|counted| counted.number(controller.id().proc())),
        }
    }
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

        let is_counted = client.rank.has_peers() && client.step.is_none();
        let counted = is_counted.then(|| {
            let series = Series {
                home: client.connection.locator.home.clone(),
                store: client.connection.name.clone(),
                signature: signature.clone(),
                rank: client.rank.index,
            };
            Counted::next(&client.worker.proc, series)
        });

        Self {
            client,
            queued: Some(Queued {
                signature,
                permit,
                counted,
            }),
        }
    }

    /// Waits for the client's earlier calls, and for the store. After that, it is for the caller to
    /// send the put.
    async fn wait(mut self, deadline: Deadline) -> Result<(Queued, RemoteAddr<Controller>)> {
        let queued = self
            .queued
            .as_ref()
            .expect("only this and the drop take it");
        self.client.wait_for(&queued.permit, deadline).await?;

        let keys = queued.signature.keys();
        let controller = self.client.controller(keys, deadline).await?;
        Ok((self.queued.take().expect("it was there above"), controller))
    }
}

impl Drop for PendingPut<'_> {
    fn drop(&mut self) {
        let Some(queued) = self.queued.take() else {
            return;
        };
        if !self.client.rank.has_peers() {
            return;
        }

        let client = self.client.clone();
        let _ = self.client.worker.detach(async move {
            queued.permit.granted().await;
            if let Ok(controller) = client.controller(&[], client.deadline()).await {
                let _ = controller
                    .send(Skip(queued.participant(&client, &controller)))
                    .await;
            }
        });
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
            names: names
                .iter()
                .map(|keys| name_of(&keys[0]).to_owned())
                .collect(),
        };

        let mut uploads = Vec::new();
        for (index, names) in names.into_iter().enumerate() {
            uploads.push(Upload {
                digest: digests.get(&names[0]).copied(),
                names: names_of(&names),
                layout: tensors[index].layout.clone(),
                handle: sources.exposures[index].handle(),
            });
        }
        Ok(Self { uploads, sources })
    }

    /// This proc may have taken a new id while it waited for the store.
    fn renew_handles(&mut self) {
        for (upload, exposure) in self.uploads.iter_mut().zip(&self.sources.exposures) {
            upload.handle = exposure.handle();
        }
    }
}

/// A value that is no tensor is stored as a tensor of bytes, and has a digest that marks it so.
fn as_tensor(value: Value) -> Result<(Tensor, Option<u64>)> {
    let (bytes, digest, tag) = match value {
        Value::Tensor(tensor) => return Ok((tensor, None)),
        Value::Encoded { bytes, digest } => (bytes, digest, ENCODED),
        Value::Bytes(bytes) => {
            let digest = (bytes.len() as u64) << 32 | u64::from(crc32fast::hash(&bytes));
            (bytes, digest, 0)
        }
    };

    let shape = [bytes.len()];
    let tensor = Tensor::new(bytes, Dtype::U8, &shape)?.with_tag(tag);
    Ok((tensor, Some(digest)))
}
