//! The manager actor, and the plugin that starts it.
//!
//! The plugin starts an engine and two actors: the manager, which takes messages from actors of its
//! own proc, and the engine's service, which answers other procs. It leaves the client and the
//! manager's address on the proc, where [`Rdma::of`] and [`RdmaManagerActor::of`] find them.

use std::{sync::Arc, time::Duration};

use actix::{
    Actor, Addr, AsyncContext, Context, Handler, Message, ResponseFuture,
    dev::{MessageResponse, OneshotSender},
};
use actix_mesh::{BoxError, Plugin, Proc, plugin::ProcExt};
use tokio::sync::oneshot;

use crate::{
    Completion, Error, ErrorKind, Exposure, Failed, Handle, InFlight, Memory, Rdma, RdmaClient,
    Region, Transfer,
    engine::{Engine, SERVICE},
    settings::Settings,
    table::Access,
};

/// The actor on each proc that owns its transfer engine, and through it all exposures, devices and
/// connections.
///
/// It takes [`Expose`], [`Read`], [`Write`] and [`Release`] from actors of its own proc.
/// [`RdmaClient`] does the same without the trip through its mailbox.
///
/// ```
/// # use actix_rdma::*;
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// # let proc = actix_mesh::Proc::builder().plugin(Rdma::default()).start().await?;
/// # let rdma = Rdma::of(&proc)?;
/// let manager = RdmaManagerActor::of(&proc)?;
/// let handle = manager.send(Expose::read_only(b"mesh".to_vec())).await??;
///
/// let (local, _) = manager.send(Read::new(handle.clone(), rdma.alloc(4)?)).await??;
/// assert_eq!(&local[..], b"mesh");
///
/// manager.send(Release::new(handle)).await??;
/// # Ok(()) }
/// ```
pub struct RdmaManagerActor {
    client: RdmaClient,
    /// Where it sends its address once it has started.
    address_to: Option<oneshot::Sender<Addr<Self>>>,
}

impl RdmaManagerActor {
    /// The address of a proc's manager.
    pub fn of(proc: &Proc) -> Result<Addr<Self>, Error> {
        Ok(Attached::of(proc)?.manager)
    }
}

impl Actor for RdmaManagerActor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        if let Some(sender) = self.address_to.take() {
            let _ = sender.send(ctx.address());
        }
    }
}

// Its messages hold local memory, so none can come from another proc, and the list is empty. It is
// exported all the same, since that ties its life to its proc's.
actix_mesh::remote!(RdmaManagerActor:);

/// What the plugin leaves on its proc. It is an error if the machine has no allowed transport.
struct Attachment(Result<Attached, Error>);

#[derive(Clone)]
struct Attached {
    client: RdmaClient,
    manager: Addr<RdmaManagerActor>,
}

impl Attached {
    /// Starts the two actors. They have separate threads, so that peers are answered while the
    /// manager waits for a device.
    async fn start(proc: &Proc, engine: Arc<Engine>) -> Result<Self, BoxError> {
        let client = RdmaClient { engine };

        let (address_to, address) = oneshot::channel();
        let manager = RdmaManagerActor {
            client: client.clone(),
            address_to: Some(address_to),
        };
        proc.start_actor("$rdma-manager", || async { Ok(manager) })
            .await?;

        let service = client.engine.service();
        proc.start_actor(SERVICE, || async { Ok(service) }).await?;

        Ok(Self {
            client,
            manager: address.await?,
        })
    }

    fn of(proc: &Proc) -> Result<Self, Error> {
        let Some(attachment) = proc.extension::<Attachment>() else {
            let cure = "add .plugin(Rdma::default()) to its ProcBuilder, and keep it running";
            return Err(ErrorKind::NotAttached(cure.into()).into());
        };
        attachment.0.clone()
    }
}

impl Plugin for Rdma {
    async fn start(&self, proc: Proc) -> Result<(), BoxError> {
        if proc.extension::<Attachment>().is_some() {
            return Err("the Rdma plugin was added twice".into());
        }

        let engine = Engine::start(proc.clone(), Settings::resolve(self)?).await?;

        // A proc with no transport still starts. Whoever asks for its client is told why not.
        let attached = if engine.transports().is_empty() {
            let error = Error::none_present(engine.absences());
            tracing::warn!(%error, "no RdmaManagerActor is attached");
            Err(error)
        } else {
            Ok(Attached::start(&proc, engine).await?)
        };

        proc.insert_extension(Arc::new(Attachment(attached)));
        Ok(())
    }
}

impl Rdma {
    /// The client of a proc's manager.
    pub fn of(proc: &Proc) -> Result<RdmaClient, Error> {
        Ok(Attached::of(proc)?.client)
    }
}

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
        let exposure = Exposure::new(&self.client.engine, region, access)?;
        Ok(exposure.leave_to_engine())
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
        let Self(transfer) = self;

        actix::spawn(async move {
            // After `do_send` nobody waits, and the transfer runs to its end.
            let Some(mut reply) = reply else {
                let _ = transfer.await;
                return;
            };

            tokio::select! {
                result = transfer => {
                    let _ = reply.send(result);
                }
                // Dropping the transfer cancels it.
                () = reply.closed() => {}
            }
        });
    }
}

/// Starts a transfer with the options of its message.
fn start_transfer<M: Memory>(
    mut transfer: Transfer<'_, M>,
    limit: Option<Duration>,
    demand: Option<u64>,
) -> Started<M> {
    if let Some(limit) = limit {
        transfer = transfer.timeout(limit);
    }
    if let Some(version) = demand {
        transfer = transfer.version(version);
    }
    Started(transfer.start())
}

/// Defines the message that stands for one of the client's methods, `read` or `write`.
macro_rules! transfer_message {
    ($(#[$doc:meta])* $message:ident, $method:ident) => {
        $(#[$doc])*
        ///
        /// Dropping the request cancels it a moment later. To know when it has ended, give it a
        /// timeout and await it.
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

            fn handle(&mut self, message: $message<M>, _: &mut Context<Self>) -> Started<M> {
                let transfer = self.client.$method(&message.remote, message.local);
                start_transfer(transfer, message.limit, message.demand)
            }
        }
    };
}

transfer_message! {
    /// Reads the handle's bytes into the memory, as [`RdmaClient::read`] does.
    Read, read
}

transfer_message! {
    /// Writes the memory's bytes to the handle, as [`RdmaClient::write`] does.
    Write, write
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
