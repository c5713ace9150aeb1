//! Shared memory, and cross-process copies, between procs of one user on one host.
//!
//! The owner only hands out files. With those mapped, a peer reads and writes by itself, even while
//! the owner is suspended. How it reaches an exposure depends on the memory:
//!
//! | Memory | Reached by | In |
//! |---|---|---|
//! | from `alloc` | mapping the heap's *arena*, the shared file that holds it | [`peer`] |
//! | other host memory | the kernel's cross-process copy | [`process`] |
//! | on a device | mapping it through the device's driver | [`ipc`] |
//!
//! # Slots and leases
//!
//! Each exposure has a *slot* in the owner's control file. The slot has the exposure's key, which
//! is zero once it is revoked, its version, and where its memory is.
//!
//! A reader looks at the slot, copies, and looks again. If the key or the version has changed, the
//! read fails. So a reader holds nothing, and the owner never waits for one.
//!
//! A write can't be taken back like that, so a writer first takes a *lease*: it puts the slot's
//! number into a page that it shares with the owner. Then it looks at the slot, copies, and clears
//! the lease. A revocation does the opposite: it clears the key, and then waits until no lease
//! names the slot. One of the two always sees the other. `table/lease.rs` has the memory orderings.
//!
//! # Messages
//!
//! Each is one byte on a Unix socket, and perhaps a file.
//!
//! ```text
//! peer                                owner
//!   ---------- connects ------------>   checks that the user is the same
//!   <--------- 0, the control file --
//!   <--------- 0, a page for leases -
//!   ---------- an arena's number --->   once for each arena, when an op first needs it
//!   <--------- that number, its file
//! ```
//!
//! # Invariants
//!
//! - A peer keeps its socket open while any of its copies runs. The owner heeds that peer's leases
//!   until the socket closes, and no longer, so a writer that dies blocks no revocation.
//! - A copy is over when its call returns. No write lands late, so this transport leaves no fences.
//! - A revoked exposure's memory is not reused while a lease names its slot.

mod ipc;
mod owner;
mod peer;
mod process;
mod socket;

use std::sync::Arc;

use actix_mesh::{ProcId, plugin::ProcExt};
use futures_util::future::BoxFuture;

use self::{owner::Owner, peer::Peer};
use super::{
    contract::{Backend, Capabilities, Channel, Context, Started, TransportError},
    fences::Fences,
};
use crate::table::Entry;

pub(super) async fn start(context: &Context) -> Started {
    process::allow_copies_within_launch(context.proc.launcher_pid());

    let owner = Owner::serve(context);
    ipc::serve(context);

    Ok(Arc::new(Shm {
        context: context.clone(),
        owner,
    }))
}

struct Shm {
    context: Context,
    owner: Arc<Owner>,
}

impl Backend for Shm {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            maps_memory: true,
            ..Capabilities::default()
        }
    }

    fn connect(
        &self,
        owner: ProcId,
        _fences: Arc<Fences>,
    ) -> BoxFuture<'_, Result<Arc<dyn Channel>, TransportError>> {
        Box::pin(async move {
            let peer = Peer::connect(&self.context, owner).await?;
            Ok(Arc::new(peer) as Arc<dyn Channel>)
        })
    }

    fn holds(&self, entry: &Entry) -> bool {
        self.owner.is_leased(entry)
    }

    fn release<'a>(&'a self, entry: &'a Entry) -> BoxFuture<'a, ()> {
        Box::pin(self.owner.wait_for_leases(entry))
    }
}
