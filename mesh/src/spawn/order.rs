//! What an owner decides about a child. All else comes from the child's parent.

use std::{ffi::OsString, net::SocketAddr};

use serde::{Deserialize, Serialize};

use crate::{Point, ProcId, boot::Config};

pub(super) type Variables = Vec<(OsString, OsString)>;

#[derive(Serialize, Deserialize)]
pub(super) struct Order {
    /// The child's place in the new mesh.
    pub point: Point,
    /// Its `gpus` coordinate among its host's procs.
    pub gpu: Option<u32>,
    /// The address that the owner is a client of.
    pub server: Option<String>,
    /// Changes to the parent's environment.
    pub environment: Variables,
    /// Its parent stands for a host, and so keeps a launcher's variables to itself.
    pub is_on_host: bool,
}

impl Order {
    /// A child has its parent's settings, with a port and perhaps a GPU of its own.
    pub fn config(&self, parents: &Config, remote_owner: Option<ProcId>) -> Config {
        Config {
            bind: SocketAddr::new(parents.bind.ip(), 0),
            announce: SocketAddr::new(parents.announce.ip(), 0),
            server: self.server.clone().or_else(|| parents.server.clone()),
            device: self.gpu.or(parents.device),
            remote_owner,
            spawned_at: Some(self.point.coordinates().collect()),
            ..parents.clone()
        }
    }
}
