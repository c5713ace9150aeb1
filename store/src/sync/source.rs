//! Where one attempt at a pull takes its version from.

use std::sync::Arc;

use actix_mesh::ProcId;

use super::{
    manifest::Manifest,
    pins::Pinned,
    protocol::{Epoch, RelayedPull},
    relay::Description,
};
use crate::error::Result;

pub(super) enum Source {
    Trainer(Pinned),
    /// The trainer is away.
    Holders(Holders),
}

/// Subscribers that hold one whole version. Nothing keeps it there.
pub(super) struct Holders {
    pub epoch: Epoch,
    pub layout: u64,
    /// Best first.
    pub pulls: Vec<RelayedPull>,
    pub description: Description,
    /// What the hub and other subscribers know this attempt by.
    pub pull_id: u64,
}

impl Source {
    pub fn epoch(&self) -> Epoch {
        match self {
            Self::Trainer(pinned) => pinned.epoch(),
            Self::Holders(holders) => holders.epoch,
        }
    }

    pub fn pull_id(&self) -> u64 {
        match self {
            Self::Trainer(pinned) => pinned.pull_id(),
            Self::Holders(holders) => holders.pull_id,
        }
    }

    pub fn attachments(&self) -> Vec<Vec<u8>> {
        match self {
            Self::Trainer(pinned) => pinned.attachments(),
            Self::Holders(holders) => holders.description.attachments.clone(),
        }
    }

    /// By rank.
    pub fn manifest_ids(&self) -> Vec<u64> {
        match self {
            Self::Trainer(pinned) => pinned
                .versions
                .iter()
                .map(|info| info.manifest_id)
                .collect(),
            Self::Holders(holders) => {
                let manifests = holders.description.manifests.iter();
                manifests.map(|manifest| manifest.id).collect()
            }
        }
    }

    /// By rank. `None` if one of them has lost the version.
    pub async fn manifests(&self) -> Result<Option<Vec<Arc<Manifest>>>> {
        match self {
            Self::Trainer(pinned) => pinned.describe().await,
            Self::Holders(holders) => Ok(Some(holders.description.manifests.clone())),
        }
    }

    /// By rank, whether it is on another host than `home`. A rank that is away counts as such.
    pub fn is_remote(&self, home: ProcId) -> Vec<bool> {
        match self {
            Self::Trainer(pinned) => {
                let hosts = pinned
                    .servers()
                    .iter()
                    .map(|server| server.id().proc().address().ip());
                hosts.map(|host| host != home.address().ip()).collect()
            }
            Self::Holders(holders) => vec![true; holders.description.manifests.len()],
        }
    }
}
