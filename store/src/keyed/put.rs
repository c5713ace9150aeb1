//! A client's side of a put. One of several ranks must be counted at the controller however it ends, or that rank's next
//! put would be taken for this one.

use std::collections::{BTreeMap, HashMap};

use actix_rdma::{Exposure, Region};

use super::{
    Store, Value,
    order::{Call, Place},
    protocol::{Part, Put, Scope, Skip, Topic, Upload},
};
use crate::{Dtype, Error, StateDict, Tensor, error::Result, tensor::Distinct, worker::Deadline};

/// The controller ends a put at its deadline and says why. This is how long its answer may take.
const GRACE: std::time::Duration = std::time::Duration::from_secs(1);

/// A put that the controller has not heard of. If it is dropped, the other ranks' parts fail in its turn.
pub(super) struct Unsent<'a> {
    store: &'a Store,
    turn: Option<(Topic, Place)>,
}

impl<'a> Unsent<'a> {
    /// `names` are sorted.
    pub fn new(store: &'a Store, scope: Scope, names: impl Iterator<Item = String>) -> Self {
        let topic = Topic {
            keys: if scope == Scope::Keys {
                names.collect()
            } else {
                Vec::new()
            },
            scope,
            ranks: store.seat.ranks,
            group: store.group,
            step: store.step,
        };
        let call = match store.seat.ranks {
            1 => Call::Write,
            _ => Call::Shard {
                rank: store.seat.rank,
            },
        };
        let place = store.order.enter(topic.keys().to_vec(), call);
        Self {
            store,
            turn: Some((topic, place)),
        }
    }

    pub async fn send(mut self, values: BTreeMap<String, Value>) -> Result<()> {
        let store = self.store;
        let deadline = Deadline::after(store.timeout);
        let (uploads, exposures) = expose(store, values).await?;
        let names: Vec<_> = uploads
            .iter()
            .map(|upload| upload.names[0].clone())
            .collect();
        if let Some((_, place)) = &self.turn {
            store.wait_for_turn(place, deadline).await?;
        }

        let (topic, _place) = self.turn.take().expect("it is sent once");
        let scope = topic.scope.clone();
        let ticket = store.ticket(deadline);
        let request = store.controller.send(Put {
            ticket: ticket.ticket,
            part: part(store, topic),
            uploads,
        });
        // A request that is dropped may be withdrawn, so it is left to run, and the ticket is what ends the put.
        let answer = store.worker.detach(request)?;
        let patience = Deadline::after(deadline.left() + GRACE);
        let answer = store.worker.within(patience, answer).await?;
        let Some(Ok(answer)) = answer else {
            return Err(
                deadline.missed(format!("the store's controller, {}", store.controller.id()))
            );
        };

        let changed = || exposures.iter().position(|exposure| !exposure.is_at(0));
        match answer? {
            Err(Error::Timeout { waiting_for, .. }) if deadline.has_passed() => {
                Err(deadline.missed(waiting_for))
            }
            Err(Error::PutFailed { .. }) if let Some(changed) = changed() => Err(
                Error::changed_meanwhile(&scope.label(&names[changed]), "put"),
            ),
            outcome => outcome,
        }
    }
}

impl Drop for Unsent<'_> {
    fn drop(&mut self) {
        let Some((topic, place)) = self.turn.take().filter(|_| self.store.seat.ranks > 1) else {
            return;
        };
        let store = self.store.clone();
        let _ = self.store.worker.detach(async move {
            place.turn().await;
            let _ = store.controller.send(Skip(part(&store, topic))).await;
        });
    }
}

fn part(store: &Store, topic: Topic) -> Part {
    Part {
        topic,
        rank: store.seat.rank,
        proc: store.worker.proc.id(),
        uptime: store.worker.proc.uptime(),
    }
}

async fn expose(
    store: &Store,
    values: BTreeMap<String, Value>,
) -> Result<(Vec<Upload>, Vec<Exposure<Region>>)> {
    let mut tensors = StateDict::new();
    let mut digests = HashMap::new();
    for (name, value) in values {
        let (bytes, digest) = match value {
            Value::Tensor(tensor) => {
                tensors.insert(name, tensor);
                continue;
            }
            Value::Bytes(bytes) => {
                let digest = (bytes.len() as u64) << 32 | u64::from(crc32fast::hash(&bytes));
                (bytes, digest)
            }
            Value::Encoded { bytes, digest } => (bytes, digest),
        };
        digests.insert(name.clone(), digest);
        let shape = [bytes.len()];
        tensors.insert(name, Tensor::new(bytes, Dtype::U8, &shape)?);
    }

    let Distinct { names, tensors } = Distinct::of(&tensors);
    let exposures = store.worker.expose(&tensors).await?;
    let mut uploads = Vec::new();
    for ((names, tensor), exposure) in names.into_iter().zip(&*tensors).zip(&exposures) {
        uploads.push(Upload {
            digest: digests.get(&names[0]).copied(),
            names,
            layout: tensor.layout.clone(),
            handle: exposure.handle(),
        });
    }
    Ok((uploads, exposures))
}
