//! The memory that a worker exposes, and how it is described to visitors.

use std::{cell::RefCell, collections::HashMap};

use actix_mesh::{BoxError, Proc, ProcId};
use actix_rdma::{Exposure, Handle, RdmaClient, Region};
use actix_tensor_store::Feed;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::content::{LARGEST, fill};

/// The length of the memory that only one visitor writes.
pub const PRIVATE_AREA: usize = 300_001;
/// The length of the memory that is revoked while visitors write it.
pub const INBOX: usize = 512 << 10;
/// The bytes on each side of a private area, which no write may reach.
pub const MARGIN: usize = 5000;

/// Read-only memory. At version `v` it holds the bytes of `seed + v`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Versioned {
    pub handle: Handle,
    pub seed: u64,
    /// This one, at least, is committed.
    pub version: u64,
}

/// What lasts as long as its worker.
#[derive(Clone, Serialize, Deserialize)]
pub struct Fixtures {
    pub steady: Versioned,
    /// Anyone may write anything here.
    pub scratch: Handle,
    pub feed: Feed,
    pub seed: u64,
}

/// What is replaced as the worker goes.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Current {
    pub changing: [Option<Versioned>; 2],
    /// Writable, and soon revoked.
    pub inbox: Option<Handle>,
    /// The inbox before it.
    pub revoked: Option<Handle>,
}

/// Memory that one visitor writes. Only its middle is exposed.
pub struct PrivateArea {
    pub whole: Region,
    pub seed: u64,
    pub exposure: Exposure<Region>,
}

/// All the memory that a worker exposes.
pub struct Owned {
    pub fixtures: Fixtures,
    pub current: watch::Sender<Current>,
    pub areas: RefCell<HashMap<ProcId, PrivateArea>>,
    /// Those of the fixtures.
    exposures: RefCell<Vec<Exposure<Region>>>,
}

impl Owned {
    pub async fn new(proc: &Proc, rdma: &RdmaClient, seed: u64) -> Result<Self, BoxError> {
        let steady = Region::from(rdma.alloc(LARGEST)?);
        let scratch = Region::from(rdma.alloc(PRIVATE_AREA)?);
        fill(&steady, seed);
        fill(&scratch, seed);

        let steady = rdma.expose(steady).await?;
        let scratch = rdma.expose_writable(scratch).await?;

        let fixtures = Fixtures {
            steady: Versioned {
                handle: steady.handle(),
                seed,
                version: 0,
            },
            scratch: scratch.handle(),
            feed: Feed::start(proc, "weights").await?,
            seed,
        };

        let exposures = vec![steady, scratch].into();
        Ok(Self {
            fixtures,
            current: Default::default(),
            areas: RefCell::default(),
            exposures,
        })
    }

    pub fn drop_all(&self) {
        self.areas.take();
        self.exposures.take();
    }

    /// Drops the areas of the visitors that have ended.
    pub fn keep_areas(&self, is_alive: impl Fn(&ProcId) -> bool) {
        self.areas
            .borrow_mut()
            .retain(|visitor, _| is_alive(visitor));
    }
}
