//! The actor on every proc that starts other actors there.

use std::{collections::BTreeMap, sync::Arc};

use actix::{Actor, Context, Handler, Message, ResponseFuture};
use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::Point;
use crate::{
    ActorId, BoxError, Error, Proc, ProcId, RemoteActor, RemoteAddr, actor::start_on_thread,
    codec::Envelope,
};

/// An actor that can be started on other procs. List it with [`ProcBuilder::actor`](crate::ProcBuilder::actor).
///
/// The [crate's front page](crate) has an example.
pub trait Spawnable: RemoteActor {
    /// What it is built from.
    type Args: Serialize + DeserializeOwned;

    /// Builds the actor, on the thread that it will have to itself.
    fn build(args: Self::Args, place: Place) -> impl Future<Output = Result<Self, BoxError>>;
}

/// Where a spawned actor finds itself.
#[derive(Debug, Clone)]
pub struct Place {
    proc: Proc,
    id: ActorId,
    point: Point,
}

impl Place {
    /// Its proc.
    pub fn proc(&self) -> &Proc {
        &self.proc
    }

    /// Its own id, from which [`Proc::addr`] makes its address.
    pub fn id(&self) -> &ActorId {
        &self.id
    }

    /// Its rank and coordinates in its actor mesh.
    pub fn point(&self) -> &Point {
        &self.point
    }
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<(), String>")]
pub(super) struct StartActor {
    pub kind: String,
    pub name: String,
    pub args: Bytes,
    pub point: Point,
    pub restarts: u32,
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub(super) struct ShutDown;

pub(super) fn arguments_envelope<A: Spawnable>() -> Envelope {
    Envelope::value::<A>(A::wire_name)
}

type Starter = fn(Proc, StartActor) -> BoxFuture<'static, Result<(), Error>>;

fn start<A: Spawnable>(proc: Proc, order: StartActor) -> BoxFuture<'static, Result<(), Error>> {
    let StartActor {
        name,
        args,
        point,
        restarts,
        ..
    } = order;
    let (node, place) = (
        proc.node.clone(),
        Place {
            id: ActorId::new(proc.id(), &name),
            proc,
            point,
        },
    );
    let create = move || {
        let opened = arguments_envelope::<A>().open(&args);
        let place = place.clone();
        async move {
            let (args, _) = opened.map_err(|fault| format!("its arguments: {fault}"))?;
            A::build(args, place).await
        }
    };
    async move { start_on_thread(&node, &name, restarts, create).await }.boxed()
}

/// The actor types that a program's procs can start.
#[derive(Clone, Default)]
pub(crate) struct ActorTypes(BTreeMap<&'static str, (std::any::TypeId, Starter)>);

impl ActorTypes {
    /// False if another type has the same name.
    pub fn add<A: Spawnable>(&mut self) -> bool {
        let id = std::any::TypeId::of::<A>();
        self.0.entry(A::wire_name()).or_insert((id, start::<A>)).0 == id
    }
}

pub(crate) struct Host {
    pub proc: Proc,
    pub actor_types: ActorTypes,
}

impl Host {
    pub const NAME: &str = "$host";

    pub fn on(proc: ProcId, from: &Arc<crate::node::Node>) -> RemoteAddr<Self> {
        RemoteAddr::new(from.clone(), ActorId::new(proc, Self::NAME))
    }
}

impl Actor for Host {
    type Context = Context<Self>;
}

impl Handler<StartActor> for Host {
    type Result = ResponseFuture<Result<(), String>>;

    fn handle(&mut self, order: StartActor, _: &mut Context<Self>) -> Self::Result {
        let Some((_, start)) = self.actor_types.0.get(order.kind.as_str()) else {
            let reason = format!(
                "its proc can't start a {0}, but only {1:?}; add .actor::<{0}>() to the ProcBuilder",
                order.kind,
                self.actor_types.0.keys()
            );
            return Box::pin(async { Err(reason) });
        };
        Box::pin(start(self.proc.clone(), order).map(|started| {
            started.map_err(|error| match error {
                Error::Actor { reason, .. } => reason,
                Error::Name { reason, .. } => reason.to_owned(),
                other => other.to_string(),
            })
        }))
    }
}

impl Handler<ShutDown> for Host {
    type Result = ();

    fn handle(&mut self, _: ShutDown, _: &mut Context<Self>) {
        self.proc.node.stopping.cancel();
    }
}

crate::remote!(Host: StartActor, ShutDown);
