//! What a plugin needs beyond the ordinary API.
//!
//! | To | Use |
//! |---|---|
//! | start on every proc, before peers arrive | [`Plugin`] |
//! | read settings as the mesh does | [`setting`], [`parse_size`], [`parse_duration`], [`parse_switch`], [`parse_address`] |
//! | know which job a launcher has started the process in | [`JobRank`] |
//! | keep state on the proc | [`ProcExt::insert_extension`], [`ProcExt::extension`], [`ProcExt::downgrade`] |
//! | run tasks and small actors | [`ProcExt::shared_thread`] |
//! | move bytes apart from messages | [`ProcExt::serve_streams`], [`ProcExt::open_stream`], [`Connection`] |
//!
//! The manual's page "Writing a plugin" (`docs/plugins.md`) has a complete example.

use std::sync::Arc;

pub use actix_mesh_runtime::{CloseOnFork, Forked, SharedThread};
/// The version of `socket2` that [`Socket`] and [`Tls`] use.
pub use socket2;

use crate::{
    BoxError, Error, Proc, ProcId, SettingError,
    connect::Dial,
    limits::MAX_NAME,
    net::{Purpose, local_address},
};
pub use crate::{
    launch::JobRank,
    net::{Connection, Socket, Stream, Tls, parse_address},
    settings::{parse_duration, parse_size, parse_switch, setting},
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
    /// Sets the plugin up, before any peer can reach the proc. An error fails the proc's start.
    ///
    /// It runs on the I/O thread, so it must not block for long. `proc` doesn't keep the proc
    /// running, so the plugin's state may hold on to it.
    fn start(&self, proc: Proc) -> impl Future<Output = Result<(), BoxError>> + Send;
}

/// How a stream reaches its peer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reach {
    /// By TCP to its announced address. That is under TLS whenever messages would be: by default,
    /// if it leaves the host.
    Network,
    /// By its abstract Unix socket, which exists only on its host, in its network namespace. Such a
    /// connection is never encrypted, and can carry descriptors.
    SameHost,
}

/// The methods of [`Proc`] that are meant for plugins.
pub trait ProcExt: sealed::Sealed {
    /// Keeps one value of each type until the proc stops. If there is one already, it stays, and is
    /// returned. A proc that has stopped keeps nothing.
    fn insert_extension<T: Send + Sync + 'static>(&self, value: Arc<T>) -> Arc<T>;

    /// The value of this type, if one was inserted and the proc has not stopped.
    fn extension<T: Send + Sync + 'static>(&self) -> Option<Arc<T>>;

    /// Hands `accept` each stream that a peer [opens](Self::open_stream) for `service`, with that
    /// peer's id, until the proc stops. It replaces an earlier service of that name.
    ///
    /// Peers have proved the mesh's secret by then. `accept` runs on the I/O thread, so it must not
    /// block: it should hand the connection to a task, as on the
    /// [shared thread](Self::shared_thread).
    ///
    /// Put your protocol's version in the name, as in `"cache-1"`, so that procs which would not
    /// understand each other get a clear error.
    fn serve_streams(
        &self,
        service: &str,
        accept: impl Fn(ProcId, Connection) + Send + Sync + 'static,
    );

    /// Opens a stream to what `peer` [serves](Self::serve_streams) as `service`. Any executor can
    /// await this.
    ///
    /// A stream is a connection of its own, apart from the link that carries messages. It has no
    /// order with those, is not redialled if it breaks, and stays open if either proc stops. To
    /// learn that the peer is gone or has fallen silent, use [`Proc::ended`].
    ///
    /// # Errors
    ///
    /// - [`Error::Rejected`] if the peer lacks the service, holds another secret, or disagrees on
    ///   TLS.
    /// - [`Error::Io`] if the one try at connecting fails, or takes over 30 s. With
    ///   [`Reach::SameHost`], a peer that is elsewhere gives `ConnectionRefused`.
    /// - [`Error::Setting`] if the service's name is longer than 1,024 bytes.
    /// - [`Error::NotRunning`] in a forked child.
    fn open_stream(
        &self,
        peer: ProcId,
        service: &str,
        reach: Reach,
    ) -> impl Future<Output = Result<Connection, Error>> + Send;

    /// Has the next verdict on a peer cover this id of it too. Addresses and [`Proc::ended`] see to
    /// that, so it is needed only where one id is served by the state of an earlier one.
    fn note_incarnation(&self, peer: ProcId);

    /// How many times this proc has declared a peer dead. It takes no lock, so a hot path can ask
    /// [`Proc::cause_of_death`] only when this has changed.
    fn verdict_count(&self) -> u64;

    /// The procs that this one has a link with now, or has spawned. It sends nothing.
    fn neighbours(&self) -> Vec<ProcId>;

    /// This proc's place under its launcher, or in the mesh that it was spawned in.
    fn coordinates(&self) -> crate::status::Coordinates;

    /// The network's own round trip to a peer, without any time in queues. It sends nothing, and is
    /// `None` unless messages have a connection to that peer now.
    fn round_trip(&self, peer: ProcId) -> Option<std::time::Duration>;

    /// The id of the job's own process that this proc and its siblings on the host all descend
    /// from.
    ///
    /// That is the launcher, if it is one that the mesh knows or that
    /// [`ProcBuilder::launcher_pid`](crate::ProcBuilder::launcher_pid) names, and else the process
    /// of the first proc. A plugin can name it to `PR_SET_PTRACER`, to let those siblings, and
    /// nobody else, copy from this process.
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
        self.node.plugins.insert_extension(value)
    }

    fn extension<T: Send + Sync + 'static>(&self) -> Option<Arc<T>> {
        self.node.plugins.extension()
    }

    fn serve_streams(
        &self,
        service: &str,
        accept: impl Fn(ProcId, Connection) + Send + Sync + 'static,
    ) {
        // No peer can reach a fork, or a proc that has stopped.
        if self.node.check_not_forked().is_err() || self.node.stopped.is_cancelled() {
            return;
        }

        self.node.plugins.insert_service(service, Arc::new(accept));
        self.node.listen_on_unix_socket();
    }

    async fn open_stream(
        &self,
        peer: ProcId,
        service: &str,
        reach: Reach,
    ) -> Result<Connection, Error> {
        if service.len() > MAX_NAME {
            let expected = format!("at most {MAX_NAME} bytes long");
            return Err(SettingError::new("the service's name", service, expected).into());
        }

        let (address, shown_as) = match reach {
            Reach::Network => (peer.address().into(), peer.address().to_string()),
            Reach::SameHost => {
                let address = local_address(peer).map_err(Error::io("name a Unix socket"))?;
                (address, "its Unix socket".to_owned())
            }
        };
        let dial = Dial {
            address,
            shown_as,
            to: Some(peer),
            purpose: Purpose::Service(service.to_owned()),
        };

        self.dial(dial, |peer| Connection::from_stream(peer.stream))
            .await
    }

    fn note_incarnation(&self, peer: ProcId) {
        self.node.note_incarnation(peer);
    }

    #[inline]
    fn verdict_count(&self) -> u64 {
        self.node.verdict_count()
    }

    fn coordinates(&self) -> crate::status::Coordinates {
        if self.node.check_not_forked().is_err() {
            return Default::default();
        }

        let (_rank, coordinates) = self.node.place();
        coordinates
    }

    fn neighbours(&self) -> Vec<ProcId> {
        if self.node.check_not_forked().is_err() {
            return Vec::new();
        }

        let mut procs = Vec::from_iter(self.node.links().iter().map(|link| link.peer));
        procs.extend(self.node.children.iter().map(|child| *child.key()));

        // Of one proc's ids, the latest is kept.
        procs.sort_unstable_by(|one, other| other.cmp(one));
        procs.dedup_by_key(|proc| proc.first());
        procs
    }

    fn round_trip(&self, peer: ProcId) -> Option<std::time::Duration> {
        self.node.check_not_forked().ok()?;
        self.node.any_link_with(peer)?.round_trip()
    }

    fn launcher_pid(&self) -> u32 {
        self.node.settings.launcher_pid
    }

    fn shared_thread(&self) -> Result<SharedThread, Error> {
        self.node.plugin_thread()
    }

    fn downgrade(&self) -> Proc {
        self.borrowed()
    }
}
