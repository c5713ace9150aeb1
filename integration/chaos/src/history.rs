//! What workers saw, and the checker that holds it against the promises.

use std::collections::{BTreeMap, HashMap, HashSet};

use actix_mesh::ProcId;
use actix_mesh_integration::data::random;
use actix_rdma::{Error, ErrorKind, Transport};
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// A one-way message or a call was handled. Each sender numbers its own to each receiver.
    Handled {
        from: ProcId,
        number: u64,
    },
    /// A read succeeded. Version `v` of that memory holds `random(len, seed + v)`.
    Read {
        seed: u64,
        version: u64,
        len: usize,
        checksum: u32,
        transport: Transport,
    },
    /// A pull of weights succeeded. They are filled likewise.
    Pulled {
        seed: u64,
        version: u64,
        len: usize,
        checksum: u32,
    },
    /// After a write succeeded, and perhaps long after, its owner was asked what it holds.
    Wrote {
        sent: u32,
        found: u32,
    },
    /// Memory, once its revocation had returned and again later.
    Revoked {
        then: u32,
        later: u32,
    },
    /// A failed read's destination, when it failed and again later.
    Abandoned {
        then: u32,
        later: u32,
    },
    Failed(Error),
    /// A message failed because this proc was taken for gone.
    Gone(ProcId),
}

#[derive(Default)]
pub struct Checker {
    /// Procs that were killed or told to stop.
    pub ended: HashSet<ProcId>,
    /// Broken connections may use up an op's retries.
    pub connections_break: bool,
    pub next_number: HashMap<(ProcId, ProcId), u64>,
    pub counts: BTreeMap<String, u64>,
    pub violations: Vec<String>,
}

impl Checker {
    pub fn check(&mut self, witness: ProcId, event: Event) {
        let holds =
            |seed: &u64, version, len, checksum: &u32| crc32fast::hash(&random(len, seed + version)) == *checksum;
        let (kind, promise, is_kept) = match &event {
            Event::Handled { from, number } => {
                let expected = self.next_number.insert((*from, witness), number + 1).unwrap_or(0);
                ("messages".into(), "M1", *number == expected)
            }
            Event::Read { seed, version, len, checksum, transport } => {
                (format!("reads by {transport}"), "R6", holds(seed, version, *len, checksum))
            }
            Event::Pulled { seed, version, len, checksum } => {
                ("pulls".into(), "R6", holds(seed, version, *len, checksum))
            }
            Event::Wrote { sent, found } => ("writes checked".into(), "R1 or R5", sent == found),
            Event::Revoked { then, later } => ("revocations".into(), "R4", then == later),
            Event::Abandoned { then, later } => ("failed reads watched".into(), "R5", then == later),
            Event::Gone(proc) => ("verdicts".into(), "M5", self.ended.contains(proc)),
            Event::Failed(error) => {
                let is_expected = match error.kind() {
                    ErrorKind::Revoked | ErrorKind::Stale | ErrorKind::Timeout(_) => true,
                    ErrorKind::OwnerGone(_) => error.peer().is_some_and(|peer| self.ended.contains(&peer)),
                    ErrorKind::NoTransport(_) => self.connections_break,
                    _ => false,
                };
                ("failed ops".into(), "R7", is_expected && error.peer().is_some())
            }
        };
        *self.counts.entry(kind).or_default() += 1;
        if !is_kept {
            self.violations.push(format!("{promise} is broken: {witness} saw {event:?}"));
        }
    }
}
