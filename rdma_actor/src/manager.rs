//! The manager actor, and the plugin that starts it.

use std::{sync::Arc, time::Duration};

use actix::{
    Actor, Addr, AsyncContext, Context, Handler, Message, ResponseFuture,
    dev::{MessageResponse, OneshotSender},
};
use actix_mesh::{BoxError, Plugin, Proc, plugin::ProcExt};

use crate::{
    Completion, Error, ErrorKind, Exposure, Failed, Handle, InFlight, Memory, Rdma, RdmaClient,
    Region,
    engine::{Engine, SERVICE},
    table::Access,
};

/// The actor on each proc that owns its transfer engine, and through it all exposures, devices and connections.
///
/// It takes [`Expose`], [`Read`], [`Write`] and [`Release`] from actors of its own proc. [`RdmaClient`] does the same
/// without the trip through its mailbox.
///
/// ```
/// # use actix_rdma::*;
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// # let proc = actix_mesh::Proc::builder().plugin(Rdma::default()).start().await?;
/// # let rdma = Rdma::of(&proc)?;
/// let manager = RdmaManagerActor::of(&proc)?;
/// let handle = manager.send(Expose::read_only(b"mesh".to_vec())).await??;
/// let (local, _) = manager.send(Read::new(handle.clone(), rdma.alloc(4)?)).await??;
/// assert_eq!(&local[..], b"mesh");
/// manager.send(Release::new(handle)).await??;
/// # Ok(()) }
/// ```
pub struct RdmaManagerActor {
    client: RdmaClient,
    started: Option<OneshotSender<Addr<Self>>>,
}

/// What the plugin leaves on its proc.
struct Attachment(Result<(RdmaClient, Addr<RdmaManagerActor>), Error>);

impl Plugin for Rdma {
    async fn start(&self, proc: Proc) -> Result<(), BoxError> {
        if proc.extension::<Attachment>().is_some() {
            return Err("the Rdma plugin was added twice".into());
        }
        let engine = Engine::start(proc.clone(), self.settle()?).await?;
        if engine.transports().is_empty() {
            let error = Error::none_present(engine.absences());
            tracing::warn!(%error, "no RdmaManagerActor is attached");
            proc.insert_extension(Arc::new(Attachment(Err(error))));
            return Ok(());
        }
        let (client, (started, manager)) =
            (RdmaClient(engine.clone()), tokio::sync::oneshot::channel());
        let actor = RdmaManagerActor {
            client: client.clone(),
            started: Some(started),
        };
        // On separate threads, so that peers are answered while the manager waits for a device.
        proc.start_actor("$rdma-manager", || async { Ok(actor) })
            .await?;
        let service = engine.service();
        proc.start_actor(SERVICE, || async { Ok(service) }).await?;
        proc.insert_extension(Arc::new(Attachment(Ok((client, manager.await?)))));
        Ok(())
    }
}

fn attachment(proc: &Proc) -> Result<(RdmaClient, Addr<RdmaManagerActor>), Error> {
    let missing = "add .plugin(Rdma::default()) to its ProcBuilder, and keep it running";
    let attachment = proc
        .extension::<Attachment>()
        .ok_or_else(|| ErrorKind::NotAttached(missing.into()))?;
    attachment.0.clone()
}

impl Rdma {
    /// The client of a proc's manager.
    pub fn of(proc: &Proc) -> Result<RdmaClient, Error> {
        attachment(proc).map(|(client, _)| client)
    }
}

impl RdmaManagerActor {
    /// The address of a proc's manager.
    pub fn of(proc: &Proc) -> Result<Addr<Self>, Error> {
        attachment(proc).map(|(_, manager)| manager)
    }
}

impl Actor for RdmaManagerActor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.started
            .take()
            .map(|started| started.send(ctx.address()));
    }
}

// Its messages hold local memory, so none can come from another proc. Being exported ties its life to its proc's.
actix_mesh::remote!(RdmaManagerActor:);

/// Exposes memory until it is sent [`Release`], or the proc stops.
#[derive(Debug, Message)]
#[rtype(result = "Result<Handle, Error>")]
pub struct Expose {
    region: Region,
    access: Access,
}

impl Expose {
    /// Peers may read.
    pub fn read_only(memory: impl Into<Region>) -> Self {
        Self {
            region: memory.into(),
            access: Access::Versions,
        }
    }

    /// Peers may read and write.
    pub fn writable(memory: impl Into<Region>) -> Self {
        Self {
            region: memory.into(),
            access: Access::ReadWrite,
        }
    }
}

impl Handler<Expose> for RdmaManagerActor {
    type Result = Result<Handle, Error>;

    fn handle(&mut self, Expose { region, access }: Expose, _: &mut Context<Self>) -> Self::Result {
        Ok(Exposure::new(&self.client.0, region, access)?.leave_to_engine())
    }
}

/// Revokes one of this proc's exposures, as [`RdmaClient::release`] does.
#[derive(Debug, Message)]
#[rtype(result = "Result<(), Error>")]
pub struct Release(Handle);

impl Release {
    /// With the default deadline.
    pub fn new(handle: Handle) -> Self {
        Self(handle)
    }
}

impl Handler<Release> for RdmaManagerActor {
    type Result = ResponseFuture<Result<(), Error>>;

    fn handle(&mut self, Release(handle): Release, _: &mut Context<Self>) -> Self::Result {
        let client = self.client.clone();
        Box::pin(async move { client.release(&handle).await })
    }
}

/// A transfer that is cancelled if the sender of its message stops waiting.
pub struct Started<M>(InFlight<M>);

impl<M: Memory, T> MessageResponse<RdmaManagerActor, T> for Started<M>
where
    T: Message<Result = Result<(M, Completion), Failed<M>>>,
{
    fn handle(self, _: &mut Context<RdmaManagerActor>, reply: Option<OneshotSender<T::Result>>) {
        actix::spawn(async move {
            let Some(mut reply) = reply else {
                return drop(self.0.await);
            };
            tokio::select! {
                result = self.0 => drop(reply.send(result)),
                () = reply.closed() => {}
            }
        });
    }
}

macro_rules! transfer_message {
    ($(#[$doc:meta])* $message:ident, $method:ident) => {
        $(#[$doc])*
        ///
        /// Dropping the request cancels it a moment later. To know when it has ended, give it a timeout and await it.
        #[derive(Debug)]
        pub struct $message<M> {
            remote: Handle,
            local: M,
            limit: Option<Duration>,
            demand: Option<u64>,
        }

        impl<M> $message<M> {
            /// With the default deadline.
            pub fn new(remote: Handle, local: M) -> Self {
                Self { remote, local, limit: None, demand: None }
            }

            /// Sets the deadline, counted from when the manager takes the message.
            pub fn timeout(self, limit: Duration) -> Self {
                Self { limit: Some(limit), ..self }
            }
        }

        impl<M: Memory> Message for $message<M> {
            type Result = Result<(M, Completion), Failed<M>>;
        }

        impl<M: Memory> Handler<$message<M>> for RdmaManagerActor {
            type Result = Started<M>;

            fn handle(&mut self, $message { remote, local, limit, demand }: $message<M>, _: &mut Context<Self>) -> Started<M> {
                Started(crate::Transfer { limit, demand, ..self.client.$method(&remote, local) }.start())
            }
        }
    };
}

impl<M> Read<M> {
    /// Fails as [`Stale`](ErrorKind::Stale) unless the memory is at this version.
    pub fn version(self, version: u64) -> Self {
        Self {
            demand: Some(version),
            ..self
        }
    }
}

transfer_message! {
    /// Reads the handle's bytes into the memory, as [`RdmaClient::read`] does.
    Read, read
}

transfer_message! {
    /// Writes the memory's bytes to the handle, as [`RdmaClient::write`] does.
    Write, write
}
