//! Meshes of actors, and casts to them.

use std::{fmt, ops::Deref, time::Duration};

use futures_util::{
    FutureExt, Stream,
    future::{BoxFuture, join_all},
    stream::FuturesUnordered,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    choice::{AnyCall, pick},
    selection::Selection,
    shape::{Point, Shape},
    values::ValueMesh,
};
use crate::{
    Accepts, Cause, RemoteAddr, RemoteMessage, Request, SendError, ShapeError, actor::envelope,
    codec::Copies, link::Mode,
};

/// Actors of one type, laid out in a shape. It derefs to their addresses, and can be sent in
/// messages.
///
/// A cast is serialized once, and keeps its order with direct sends to the same actors.
///
/// ```
/// # use actix::prelude::*;
/// # use actix_mesh::*;
/// # #[derive(Message, serde::Serialize, serde::Deserialize)]
/// # #[rtype(result = "usize")]
/// # struct Rank;
/// # struct Worker(usize);
/// # impl Actor for Worker { type Context = Context<Self>; }
/// # impl Handler<Rank> for Worker {
/// #     type Result = usize;
/// #     fn handle(&mut self, _: Rank, _: &mut Context<Self>) -> usize {
/// #         self.0
/// #     }
/// # }
/// # remote!(Worker: Rank);
/// # impl Spawnable for Worker {
/// #     type Args = ();
/// #     async fn build(_: (), place: Place) -> Result<Self, BoxError> {
/// #         Ok(Self(place.point().rank()))
/// #     }
/// # }
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// # let proc = Proc::builder().actor::<Worker>().start().await?;
/// let procs = proc.spawn([("hosts", 2), ("gpus", 2)]).await?;
/// let workers = procs.spawn::<Worker>("worker", &()).await?;
/// let ranks = workers.slice("gpus", 0)?.call(&Rank).await.transpose()?;
/// assert_eq!(ranks.values(), [0, 2]);
/// # Ok(()) }
/// ```
#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
pub struct ActorMesh<A>(ValueMesh<RemoteAddr<A>>);

impl<A> ActorMesh<A> {
    /// Keeps part of one dimension: `slice("gpus", 0)`, `slice("hosts", 1..3)`.
    pub fn slice(&self, dimension: &str, selection: impl Selection) -> Result<Self, ShapeError> {
        self.0.slice(dimension, selection).map(Self)
    }

    /// The only actor of a mesh of one.
    pub fn one(&self) -> Result<RemoteAddr<A>, ShapeError> {
        self.item(&[]).cloned()
    }

    /// One actor, at random among those whose procs are not known to be gone. If all are, it is any
    /// of them.
    pub fn choose(&self) -> RemoteAddr<A> {
        let actors = self.values();
        actors[pick(actors)].clone()
    }

    /// Sends the message to a [chosen](Self::choose) actor now, and gives a future of its reply.
    ///
    /// If it is not delivered because that actor or its proc is gone, the future sends it to
    /// another, where it may come after later messages. It fails if all are gone.
    pub fn call_any<M: RemoteMessage + Clone>(&self, message: M) -> AnyCall<A, M>
    where
        A: Accepts<M>,
    {
        AnyCall::new(self.values(), message)
    }

    /// Puts another actor at `rank`. Copies of the mesh that were made before keep the old one.
    pub fn replace(&mut self, rank: usize, actor: RemoteAddr<A>) -> Result<(), ShapeError> {
        self.0.replace(rank, actor)
    }

    fn cast<M: RemoteMessage, R>(&self, message: &M, mode: Mode) -> Cast<R>
    where
        A: Accepts<M>,
    {
        let mut copies = Copies::new(envelope::<A, M>(), message);
        let requests = self.values().iter().map(|actor| {
            let target = &actor.target;
            Request::send_payload(target, A::MESSAGE, copies.get(target.form), mode)
        });

        Cast {
            shape: self.shape().clone(),
            requests: requests.collect(),
        }
    }

    /// Sends the message to every actor now. Await the cast for each rank's reply or error.
    pub fn call<M: RemoteMessage>(&self, message: &M) -> Cast<M::Result>
    where
        A: Accepts<M>,
    {
        self.cast(message, Mode::Call)
    }

    /// Sends a one-way message to every actor now. Await the cast for room at each.
    pub fn post<M: RemoteMessage>(&self, message: &M) -> Cast<()>
    where
        A: Accepts<M>,
    {
        self.cast(message, Mode::Post)
    }

    /// Sends a one-way message to every actor. Failures go to
    /// [`Proc::undelivered`](crate::Proc::undelivered).
    pub fn broadcast<M: RemoteMessage>(&self, message: &M)
    where
        A: Accepts<M>,
    {
        let cast = self.cast::<M, ()>(message, Mode::Try);

        // Sends that can't wait have all ended by now.
        for (request, actor) in cast.requests.into_iter().zip(self.values()) {
            if let Some(Err(error)) = request.now_or_never() {
                actor.target.node.mailboxes.reports.report(error, 1);
            }
        }
    }

    /// Stops every actor after this proc's earlier messages to it, and tells how each ended.
    pub async fn stop(&self) -> ValueMesh<Cause> {
        let causes = join_all(self.values().iter().map(RemoteAddr::stop)).await;
        self.0.with_values(causes)
    }
}

impl<A> From<ValueMesh<RemoteAddr<A>>> for ActorMesh<A> {
    fn from(actors: ValueMesh<RemoteAddr<A>>) -> Self {
        Self(actors)
    }
}

impl<A> Deref for ActorMesh<A> {
    type Target = ValueMesh<RemoteAddr<A>>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<A> Clone for ActorMesh<A> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<A> fmt::Debug for ActorMesh<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ActorMesh").field(&self.0).finish()
    }
}

/// A message on its way to every actor of a mesh. Await it for all outcomes, or stream them.
///
/// # Cancel safety
///
/// As for [`Request`], at each rank.
#[must_use = "dropping a cast withdraws its messages; \
              broadcast is for messages that nobody waits for"]
pub struct Cast<R> {
    shape: Shape,
    requests: Vec<Request<R>>,
}

impl<R: DeserializeOwned + Send + 'static> Cast<R> {
    /// Ranks that have not answered after `limit` get a timeout error.
    pub fn timeout(self, limit: Duration) -> Self {
        let requests = self.requests.into_iter();
        Self {
            shape: self.shape,
            requests: requests.map(|request| request.timeout(limit)).collect(),
        }
    }

    /// The outcomes as they come.
    pub fn stream(self) -> impl Stream<Item = (Point, Result<R, SendError>)> + Send + Unpin {
        let requests = self.shape.points().zip(self.requests);
        requests
            .map(|(point, request)| request.map(|outcome| (point, outcome)))
            .collect::<FuturesUnordered<_>>()
    }
}

impl<R: DeserializeOwned + Send + 'static> IntoFuture for Cast<R> {
    type Output = ValueMesh<Result<R, SendError>>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        join_all(self.requests)
            .map(|outcomes| ValueMesh::new(self.shape, outcomes).expect("one for each rank"))
            .boxed()
    }
}
