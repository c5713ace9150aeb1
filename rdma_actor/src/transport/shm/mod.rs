//! Shared memory, and cross-process copies, between procs of one user on one host.
//!
//! A peer connects to the owner's Unix socket and is given the control file and a page for its write leases. It asks
//! for each heap arena once. From then on it needs nothing from the owner; the open socket only shows that it lives.

mod ipc;
mod peer;
mod socket;

use std::{
    io,
    os::fd::AsFd,
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use actix_mesh::{
    ProcId,
    plugin::{ProcExt, Socket},
};
use futures_util::future::BoxFuture;
use parking_lot::RwLock;
use rustix::process::{PTracer, Pid, set_ptracer};

use self::socket::FileSocket;
use super::{Backend, Capabilities, Channel, Context, Fences, Started, TransportError};
use crate::{
    memory::{Mapping, sealed_file},
    table::{Entry, Lease, Table},
};

const SERVICE: &str = "rdma-shm-1";
/// Threads of one peer that can write at once.
const LEASES: usize = 64;

struct Shm {
    context: Context,
    /// One page for each live peer.
    leases: Arc<RwLock<Vec<Arc<Mapping>>>>,
}

pub(super) async fn start(context: &Context) -> Started {
    // Under Yama, this lets the launcher's other descendants copy from here. With no Yama it fails, and isn't needed.
    if let Some(launcher) =
        Pid::from_raw(context.proc.launcher_pid() as i32).filter(|pid| !pid.is_init())
    {
        let _ = set_ptracer(PTracer::ProcessID(launcher));
    }
    let shm = Arc::new(Shm {
        context: context.clone(),
        leases: Arc::default(),
    });
    let (table, leases, runtime) = (
        context.table.clone(),
        shm.leases.clone(),
        context.runtime.clone(),
    );
    context.proc.serve_streams(SERVICE, move |peer, stream| {
        let (table, leases) = (table.clone(), leases.clone());
        runtime.spawn(async move {
            if let Err(error) = serve(stream.socket, &table, &leases).await {
                tracing::debug!(%peer, %error, "can't share memory with a peer");
            }
        });
    });
    ipc::serve(context);
    Ok(shm)
}

async fn serve(
    socket: Socket,
    table: &Table,
    leases: &RwLock<Vec<Arc<Mapping>>>,
) -> io::Result<()> {
    let socket = FileSocket::new(socket)?;
    socket.peer_of_same_user()?;
    let file = sealed_file("actix-rdma-leases", LEASES * size_of::<AtomicU64>())?;
    let page = Arc::new(Mapping::of(&file)?);
    leases.write().push(page.clone());
    let _ = async {
        socket.send(0, Some(table.control_file())).await?;
        socket.send(0, Some(file.as_fd())).await?;
        drop(file);
        loop {
            let (arena, _) = socket.receive().await?;
            if socket
                .send(arena, table.heap.file(arena.into()))
                .await
                .is_err()
            {
                // Too many descriptors may be in flight just now. The peer will ask again.
                socket.send(arena, None).await?;
            }
        }
        #[expect(unreachable_code, reason = "it gives the block its type")]
        io::Result::Ok(())
    }
    .await;
    // Only the peer's own close proves that none of its threads is writing.
    socket.closed().await;
    leases.write().retain(|other| !Arc::ptr_eq(other, &page));
    Ok(())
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
        _: Arc<Fences>,
    ) -> BoxFuture<'_, Result<Arc<dyn Channel>, TransportError>> {
        Box::pin(async move { Ok(Arc::new(peer::Peer::connect(&self.context, owner).await?) as _) })
    }

    fn holds(&self, entry: &Entry) -> bool {
        entry.writable
            && self
                .leases
                .read()
                .iter()
                .any(|page| Lease::is_held(page.words(), entry.index))
    }

    fn release<'a>(&'a self, entry: &'a Entry) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            // A lease lasts one chunk, unless its holder is suspended; then the pauses grow.
            let mut pause = Duration::from_millis(1);
            while self.holds(entry) {
                tokio::time::sleep(pause).await;
                pause = (pause * 2).min(Duration::from_millis(250));
            }
        })
    }
}
