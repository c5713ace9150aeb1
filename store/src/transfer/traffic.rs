//! The account of what a reader has read.

use actix_mesh::ProcId;
use actix_rdma::{Path, Transport};
use serde::{Deserialize, Serialize};

/// How much was read, and by what. Each transport and each path appears once.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Traffic {
    pub bytes: usize,
    pub transports: Vec<Transport>,
    /// With the bytes that took it.
    pub paths: Vec<(Path, usize)>,
    /// The bytes by the proc that they were read from. A proc may appear more than once.
    #[serde(skip)]
    pub owners: Vec<(ProcId, usize)>,
}

impl Traffic {
    pub fn add(&mut self, bytes: usize, transport: Transport, path: Path) {
        self.add_transport(transport);
        self.add_bytes(path, bytes);
    }

    /// Notes whose the bytes are that are added beside this.
    pub fn credit(&mut self, owner: ProcId, bytes: usize) {
        match self.owners.last_mut() {
            Some((last, total)) if *last == owner => *total += bytes,
            _ => self.owners.push((owner, bytes)),
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.owners.extend(other.owners);
        for transport in other.transports {
            self.add_transport(transport);
        }
        for (path, bytes) in other.paths {
            self.add_bytes(path, bytes);
        }
    }

    fn add_transport(&mut self, transport: Transport) {
        if !self.transports.contains(&transport) {
            self.transports.push(transport);
        }
    }

    fn add_bytes(&mut self, path: Path, bytes: usize) {
        self.bytes += bytes;

        match self.paths.iter_mut().find(|(known, _)| *known == path) {
            Some((_, total)) => *total += bytes,
            None if bytes > 0 => self.paths.push((path, bytes)),
            None => {}
        }
    }
}
