//! What a plugin needs beyond the ordinary API: a start before peers arrive, and shared state on the proc.

use std::{any::TypeId, sync::Arc};

pub use actix_mesh_runtime::SharedThread;

use crate::{
    BoxError, Error, Proc, ProcId,
    net::{Listener, Purpose, local_address},
};
pub use crate::{
    net::{Connection, Socket, Tls},
    settings::{parse_size, setting},
};

/// Something that every proc of a program has, spawned ones too. Add it with
/// [`ProcBuilder::plugin`](crate::ProcBuilder::plugin).
///
/// ```
/// use std::{sync::Arc, time::Instant};
///
/// use actix_mesh::{BoxError, Plugin, Proc, plugin::ProcExt};
///
/// struct Uptime;
/// struct Started(Instant);
///
/// impl Plugin for Uptime {
///     async fn start(&self, proc: Proc) -> Result<(), BoxError> {
///         proc.insert_extension(Arc::new(Started(Instant::now())));
///         Ok(())
///     }
/// }
///
/// # #[actix::main] async fn main() -> Result<(), BoxError> {
/// let proc = Proc::builder().plugin(Uptime).start().await?;
/// assert!(proc.extension::<Started>().is_some_and(|started| started.0 <= Instant::now()));
/// # Ok(()) }
/// ```
pub trait Plugin: Send + Sync + 'static {
    /// Sets the plugin up, before any peer can reach the proc. It runs on the I/O thread, so it must not block for long.
    fn start(&self, proc: Proc) -> impl Future<Output = Result<(), BoxError>> + Send;
}

/// How a stream reaches its peer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
#[doc(hidden)]
pub enum Reach {
    /// TCP to its announced address, under TLS if it leaves the host.
    Network,
    /// Its abstract Unix socket, which exists only on its host, in its network namespace.
    SameHost,
}

/// The methods of [`Proc`] that are meant for plugins.
pub trait ProcExt: sealed::Sealed {
    /// Keeps one value of each type until the proc stops. If there is one already, it stays, and is returned.
    fn insert_extension<T: Send + Sync + 'static>(&self, value: Arc<T>) -> Arc<T>;

    /// The value of this type, if one was inserted.
    fn extension<T: Send + Sync + 'static>(&self) -> Option<Arc<T>>;

    /// Hands each authenticated stream that a peer opens for `service` to `accept`, which must not block.
    #[doc(hidden)]
    fn serve_streams(
        &self,
        service: &str,
        accept: impl Fn(ProcId, Connection) + Send + Sync + 'static,
    );

    /// Opens an authenticated stream, apart from the link that carries messages.
    #[doc(hidden)]
    fn open_stream(
        &self,
        peer: ProcId,
        service: &str,
        reach: Reach,
    ) -> impl Future<Output = Result<Connection, Error>> + Send;

    /// The job's own process that this proc and its siblings on the host all descend from.
    #[doc(hidden)]
    fn launcher_pid(&self) -> u32;

    /// The one thread that all of this proc's plugins share for their own tasks and small actors.
    /// The first call starts it. It runs until the proc has stopped and the last clone is dropped.
    fn shared_thread(&self) -> Result<SharedThread, Error>;

    /// A copy that doesn't keep the proc running, for state that the proc itself holds.
    fn downgrade(&self) -> Proc;
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for crate::Proc {}
}

impl ProcExt for Proc {
    fn insert_extension<T: Send + Sync + 'static>(&self, value: Arc<T>) -> Arc<T> {
        let kept = self
            .node
            .extensions
            .lock()
            .entry(TypeId::of::<T>())
            .or_insert_with(|| value.clone())
            .clone();
        kept.downcast().unwrap_or(value)
    }

    fn extension<T: Send + Sync + 'static>(&self) -> Option<Arc<T>> {
        self.node
            .extensions
            .lock()
            .get(&TypeId::of::<T>())?
            .clone()
            .downcast()
            .ok()
    }

    fn serve_streams(
        &self,
        service: &str,
        accept: impl Fn(ProcId, Connection) + Send + Sync + 'static,
    ) {
        let mut services = self.node.services.lock();
        if services.is_empty() {
            let _io = self.node.io.enter();
            match local_address(self.id()).and_then(|address| Listener::bind(&address)) {
                Ok(listener) => self.node.listen(listener),
                Err(error) => {
                    tracing::warn!(%error, "no Unix socket: procs on this host will count as remote")
                }
            }
        }
        services.insert(service.to_owned(), Arc::new(accept));
    }

    async fn open_stream(
        &self,
        peer: ProcId,
        service: &str,
        reach: Reach,
    ) -> Result<Connection, Error> {
        let (socket, address) = match reach {
            Reach::Network => (peer.address().into(), peer.address().to_string()),
            Reach::SameHost => (
                local_address(peer).map_err(Error::io("name a Unix socket"))?,
                "its Unix socket".to_owned(),
            ),
        };
        let purpose = Purpose::Service(service.to_owned());
        self.dial(
            socket,
            address,
            Some(peer.incarnation()),
            purpose,
            |caller| Connection::from_stream(caller.stream),
        )
        .await
    }

    fn launcher_pid(&self) -> u32 {
        self.node.settings.launcher_pid
    }

    fn shared_thread(&self) -> Result<SharedThread, Error> {
        struct ForPlugins(SharedThread);

        if self.node.fork_guard.is_forked() {
            return Err(Error::NotRunning(crate::Cause::Forked));
        }
        if let Some(started) = self.extension::<ForPlugins>() {
            return Ok(started.0.clone());
        }

        // If two callers race, the loser's thread ends when it is dropped here.
        let thread = SharedThread::start("mesh-plugins").map_err(Error::io("start a thread"))?;
        Ok(self
            .insert_extension(Arc::new(ForPlugins(thread)))
            .0
            .clone())
    }

    fn downgrade(&self) -> Proc {
        self.borrowed()
    }
}
