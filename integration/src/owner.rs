//! An actor that exposes, changes, checks and revokes memory as it is told, and can use others'
//! handles too.

use std::{collections::HashMap, rc::Rc, time::Duration};

use actix::prelude::*;
use actix_mesh::{BoxError, Place, Spawnable, remote};
use actix_rdma::{Error, Exposure, Handle, Path, Rdma, RdmaClient, Region, Stats, Transport};
use serde::{Deserialize, Serialize};

use crate::{
    data::{Kind, checksum, fill},
    process::Process,
};

pub struct Owner {
    rdma: RdmaClient,
    exposures: HashMap<Handle, Rc<Exposure<Region>>>,
    /// Kept after revocation, to show that nothing lands.
    memory: HashMap<Handle, Region>,
    /// How many [`Note`]s have come since the last [`TakeNotes`].
    notes: u64,
}

impl Actor for Owner {
    type Context = Context<Self>;
}

impl Spawnable for Owner {
    type Args = ();

    async fn build((): (), place: Place) -> Result<Self, BoxError> {
        Ok(Self {
            rdma: Rdma::of(place.proc())?,
            exposures: HashMap::new(),
            memory: HashMap::new(),
            notes: 0,
        })
    }
}

crate::messages::messages! { Owner:
    /// The one of `sizes[i]` bytes holds `random(sizes[i], seed + i)`.
    Expose { kind: Kind, sizes: Vec<usize>, seed: u64, writable: bool } -> Vec<Handle> = |this| {
        let regions: Vec<_> = (seed..)
            .zip(sizes)
            .map(|(seed, len)| kind.make(&this.rdma, len, seed))
            .collect();

        let handles = regions.into_iter().map(|region| this.expose(region, writable));
        Response::reply(handles.collect())
    };

    Checksums { handles: Vec<Handle> } -> Vec<u32> = |this| {
        Response::reply(handles.iter().map(|handle| checksum(&this.memory[handle])).collect())
    };

    /// Fills the memory from `seed` in an update, which it commits or abandons.
    Refill { handle: Handle, seed: u64, commit: bool } -> Option<u64> = |this| {
        let exposure = this.exposures[&handle].clone();

        Response::fut(async move {
            exposure.begin_update().await;
            fill(exposure.region(), seed);

            if !commit {
                exposure.abandon_update();
                return None;
            }
            Some(exposure.commit_update().expect("it is read-only"))
        })
    };

    Revoke { handle: Handle, limit: Duration } -> Result<(), Error> = |this| {
        let exposure = this.exposures.remove(&handle).and_then(Rc::into_inner);
        let exposure = exposure.expect("it is exposed and idle");

        Response::fut(async move { exposure.revoke_within(limit).await.map(drop) })
    };

    /// Drops all exposures and their memory.
    Clear {} -> () = |this| {
        this.exposures = HashMap::new();
        this.memory = HashMap::new();
        Response::reply(())
    };

    /// Keeps the actor's thread until the first byte of the memory changes to `value`.
    BlockUntil { handle: Handle, value: u8 } -> () = |this| {
        let first_byte = || this.memory[&handle].slice(..1)?.to_vec();

        while first_byte() != Ok(vec![value]) {
            std::thread::sleep(Duration::from_millis(1));
        }
        Response::reply(())
    };

    /// Reads any handle, and gives the checksum.
    Fetch { handle: Handle, kind: Kind } -> Result<(u32, Transport), Error> = |this| {
        let reading = this.rdma.read(&handle, kind.make(&this.rdma, handle.len(), 0)).start();

        Response::fut(async {
            let (local, done) = reading.await?;
            Ok((checksum(&local), done.transport()))
        })
    };

    /// As [`Fetch`], but tells how device memory was reached.
    FetchByPath { handle: Handle, kind: Kind } -> Result<(u32, Path), Error> = |this| {
        let reading = this.rdma.read(&handle, kind.make(&this.rdma, handle.len(), 0)).start();

        Response::fut(async {
            let (local, done) = reading.await?;
            Ok((checksum(&local), done.path()))
        })
    };

    /// Reads any handle into memory that it keeps for it, and gives the checksum if asked.
    Pull { handle: Handle, kind: Kind, check: bool } -> Option<u32> = |this| {
        let make = || kind.make(&this.rdma, handle.len(), 0);
        let local = this.memory.entry(handle.clone()).or_insert_with(make);
        let reading = this.rdma.read(&handle, local.clone()).start();

        Response::fut(async move {
            let (local, _) = reading.await.expect("the owner lives");
            check.then(|| checksum(&local))
        })
    };

    /// Writes to any handle again and again, until that fails.
    Hammer { handle: Handle, kind: Kind } -> Error = |this| {
        let rdma = this.rdma.clone();
        let sources = [1, 2].map(|seed| kind.make(&rdma, handle.len(), seed));

        Response::fut(async move {
            loop {
                for source in &sources {
                    if let Err(failed) = rdma.write(&handle, source.clone()).await {
                        return failed.error;
                    }
                }
            }
        })
    };

    /// Adds one to any word, `times` times.
    Increment { word: Handle, times: u64 } -> Result<(), Error> = |this| {
        let rdma = this.rdma.clone();

        Response::fut(async move {
            for _ in 0..times {
                rdma.fetch_add(&word, 1).await?;
            }
            Ok(())
        })
    };

    Inspect {} -> (Process, Stats) = |this| {
        Response::reply((Process::current(), this.rdma.stats()))
    };

    /// Counts itself.
    Note { payload: u64 } -> () = |this| {
        this.notes += u64::from(payload != 0);
        Response::reply(())
    };

    /// Gives the count of notes, and starts it again.
    TakeNotes {} -> u64 = |this| Response::reply(std::mem::take(&mut this.notes));

    Echo { payload: u64 } -> u64 = |_| Response::reply(payload);
}

impl Owner {
    fn expose(&mut self, region: Region, writable: bool) -> Handle {
        let exposing = async {
            if writable {
                self.rdma.expose_writable(&region).await
            } else {
                self.rdma.expose(region.clone()).await
            }
        };
        let exposure = futures_util::FutureExt::now_or_never(exposing)
            .expect("exposing never waits")
            .expect("there is room");

        let handle = exposure.handle();
        self.exposures.insert(handle.clone(), Rc::new(exposure));
        self.memory.insert(handle.clone(), region);
        handle
    }
}
