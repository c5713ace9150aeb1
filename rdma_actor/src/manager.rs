//! The manager actor, and the plugin that starts it.

use std::{collections::HashMap, sync::Arc};

use actix::{Actor, Addr, Context, Handler, Message, ResponseFuture};
use actix_mesh::{BoxError, Plugin, Proc, plugin::ProcExt};

use crate::{
    Completion, Error, ErrorKind, Exposure, Failed, Handle, Memory, Rdma, RdmaClient, Region,
    engine::{Engine, SERVICE, Service},
};

/// The actor on each proc that owns its transfer engine, and through it all exposures, devices and connections.
///
/// It takes [`Expose`], [`Read`], [`Write`] and [`Release`] from actors of its own proc. [`RdmaClient`] does the same
/// without the trip through its mailbox.
pub struct RdmaManagerActor {
    client: RdmaClient,
    kept: HashMap<u64, Exposure<Region>>,
}

/// What the plugin leaves on its proc.
struct Attachment(Result<(RdmaClient, Addr<RdmaManagerActor>), String>);

impl Plugin for Rdma {
    async fn start(&self, proc: Proc) -> Result<(), BoxError> {
        if proc.extension::<Attachment>().is_some() {
            return Err("the Rdma plugin was added twice".into());
        }
        let engine = Engine::start(proc.clone(), self.settle()?).await?;
        if let Some(absence) = engine.absence() {
            tracing::warn!(absence, "no RdmaManagerActor is attached");
            proc.insert_extension(Arc::new(Attachment(Err(absence))));
            return Ok(());
        }
        let (client, (started, manager)) = (RdmaClient(engine.clone()), tokio::sync::oneshot::channel());
        let actor = RdmaManagerActor { client: client.clone(), kept: HashMap::new() };
        let start_both = || async {
            let _ = started.send(actor.start());
            Ok(Service(engine))
        };
        proc.start_actor(SERVICE, start_both).await?;
        proc.insert_extension(Arc::new(Attachment(Ok((client, manager.await?)))));
        Ok(())
    }
}

fn attachment(proc: &Proc) -> Result<(RdmaClient, Addr<RdmaManagerActor>), Error> {
    let missing = "add .plugin(Rdma::default()) to its ProcBuilder, and keep it running";
    let attachment = proc.extension::<Attachment>().ok_or_else(|| ErrorKind::NotAttached(missing.into()))?;
    attachment.0.clone().map_err(|absence| {
        ErrorKind::NotAttached(format!("no allowed transport is present ({absence}); see ACTIX_RDMA_TRANSPORTS")).into()
    })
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
}

/// Exposes memory until it is sent [`Release`], or the proc stops.
#[derive(Debug, Message)]
#[rtype(result = "Result<Handle, Error>")]
#[non_exhaustive]
pub enum Expose {
    /// Peers may read.
    ReadOnly(Region),
    /// Peers may read and write.
    Writable(Region),
}

impl Handler<Expose> for RdmaManagerActor {
    type Result = Result<Handle, Error>;

    fn handle(&mut self, expose: Expose, _: &mut Context<Self>) -> Self::Result {
        let writable = matches!(expose, Expose::Writable(_));
        let (Expose::ReadOnly(region) | Expose::Writable(region)) = expose;
        let exposure = Exposure::new(&self.client.0, region, writable)?;
        let handle = exposure.handle();
        self.kept.insert(handle.key, exposure);
        Ok(handle)
    }
}

/// Revokes one of this proc's exposures, as [`RdmaClient::release`] does.
#[derive(Debug, Message)]
#[rtype(result = "Result<(), Error>")]
pub struct Release(pub Handle);

impl Handler<Release> for RdmaManagerActor {
    type Result = ResponseFuture<Result<(), Error>>;

    fn handle(&mut self, Release(handle): Release, _: &mut Context<Self>) -> Self::Result {
        self.kept.remove(&handle.key);
        let client = self.client.clone();
        Box::pin(async move { client.release(&handle).await })
    }
}

macro_rules! transfer_message {
    ($(#[$doc:meta])* $message:ident, $method:ident) => {
        $(#[$doc])*
        #[derive(Debug)]
        pub struct $message<M>(pub Handle, pub M);

        impl<M: Memory> Message for $message<M> {
            type Result = Result<(M, Completion), Failed<M>>;
        }

        impl<M: Memory> Handler<$message<M>> for RdmaManagerActor {
            type Result = ResponseFuture<Result<(M, Completion), Failed<M>>>;

            fn handle(&mut self, $message(remote, local): $message<M>, _: &mut Context<Self>) -> Self::Result {
                Box::pin(self.client.$method(&remote, local).start())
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
