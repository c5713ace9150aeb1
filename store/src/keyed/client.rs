//! The store, as its users see it.

use std::{
    collections::{BTreeMap, HashSet},
    fmt,
    ops::Range,
    sync::Arc,
    time::Duration,
};

use actix_mesh::{Accepts, ActorId, Proc, ProcMesh, RemoteAddr, RemoteMessage, plugin::ProcExt};
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::{Get, Value, Volume, controller::Controller, get, protocol::*};
use crate::{
    Dtype, Error, Feed, StateDict, Tensor,
    error::Result,
    group::Seat,
    tensor::untie,
    worker::{Deadline, Worker, fresh_id, outcome},
};

/// The controller ends a put at its deadline and says why. This is how long its answer may take.
const GRACE: Duration = Duration::from_secs(1);

/// Names a store in any proc of the mesh. Send it in a message, and [`Store::connect`] there.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct StoreId(ActorId);

/// Tensors and small values by key, in the memory of the mesh's procs. Nothing is written to disk.
///
/// A put, of one key, a batch or a state dict, is atomic, and so is a get: it sees the store at one moment.
///
/// ```
/// use actix_tensor_store::{Dtype, Store, Tensor};
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// let proc = actix_mesh::Proc::builder().plugin(actix_rdma::Rdma::default()).start().await?;
/// let rdma = actix_rdma::Rdma::of(&proc)?;
/// let store = Store::start(&proc, "store").await?;
/// store.add_volume(None).await?;
///
/// store.put("grid", Tensor::from_bytes(&rdma, Dtype::U8, &[2, 3], &[1, 2, 3, 4, 5, 6])?).await?;
/// assert_eq!(store.get_slice("grid", &[0..2, 2..3]).await?.to_vec()?, [3, 6]);
/// assert_eq!(store.keys("gr").await?, ["grid"]);
/// store.shutdown().await
/// # ?; Ok(()) }
/// ```
///
/// # Cancel safety
///
/// A put that is dropped happens whole or not at all, and never after a later call from the same proc. A get that is
/// dropped or fails may leave its destination changed in part, and a dropped one may write until [`idle`](Self::idle).
#[derive(Clone)]
pub struct Store {
    worker: Arc<Worker>,
    controller: RemoteAddr<Controller>,
    seat: Seat,
    timeout: Duration,
}

/// Closes a ticket when its put or get ends, however that is.
struct Closer<'a>(&'a RemoteAddr<Controller>, Ticket);

impl Drop for Closer<'_> {
    fn drop(&mut self) {
        let _ = self.0.try_send(Close(self.1.id));
    }
}

impl Store {
    /// Starts a store's controller on `proc`, as the actor `name`. It needs a volume before anything can be put.
    pub async fn start(proc: &Proc, name: &str) -> Result<Self> {
        let (store, home) = (Self::at(proc, proc.id(), name)?, proc.downgrade());
        proc.start_actor(name, || async { Ok(Controller::new(home)) })
            .await?;
        Ok(store)
    }

    /// The store that was started on `home` as `name`. Nothing is checked until it is used.
    pub fn at(proc: &Proc, home: actix_mesh::ProcId, name: &str) -> Result<Self> {
        Self::connect(proc, &StoreId(ActorId::new(home, name)))
    }

    /// The store that `id` names. Nothing is checked until it is used.
    pub fn connect(proc: &Proc, id: &StoreId) -> Result<Self> {
        let controller = proc.addr(id.0.clone());
        Ok(Self {
            worker: Worker::of(proc)?,
            controller,
            seat: Seat::ALONE,
            timeout: Deadline::DEFAULT,
        })
    }

    /// What other procs connect to.
    pub fn id(&self) -> StoreId {
        StoreId(self.controller.id().clone())
    }

    /// A client whose calls each give up after `limit`. The default is 5 minutes.
    #[must_use]
    pub fn with_timeout(&self, limit: Duration) -> Self {
        Self {
            timeout: limit,
            ..self.clone()
        }
    }

    /// A client that puts shards. Each of its puts waits for the same put from the other ranks, and all land as one.
    ///
    /// As in a collective, every rank must make the same puts of a key, failed ones too. Replicas each take room until
    /// the put lands.
    pub fn with_rank(&self, rank: usize, ranks: usize) -> Result<Self> {
        Ok(Self {
            seat: Seat { rank, ranks }.check()?,
            ..self.clone()
        })
    }

    /// Starts a volume in this proc. With no `limit`, it takes up to half of the host's or the container's memory.
    pub async fn add_volume(&self, limit: Option<usize>) -> Result<()> {
        let volume = Volume::new(&self.worker.proc, limit)?;
        let addr = self
            .worker
            .proc
            .start_actor(&volume_name(), || async { Ok(volume) })
            .await?;
        self.ask(AddVolume(addr.id().clone())).await?
    }

    /// Starts one volume on each host of `procs`, in its first proc there. Their program must list [`Volume`].
    pub async fn add_volumes(&self, procs: &ProcMesh, limit: Option<usize>) -> Result<()> {
        let mut hosts = HashSet::new();
        let firsts = procs
            .values()
            .iter()
            .enumerate()
            .filter(|(_, proc)| hosts.insert(proc.address().ip()));
        let ranks: Vec<_> = firsts.map(|(rank, _)| rank).collect();
        let add = |rank| async move {
            let addr = procs
                .spawn::<Volume>(&volume_name(), &super::volume::Settings { limit })
                .at_rank(rank)
                .await?;
            self.ask(AddVolume(addr.id().clone())).await?
        };
        try_join_all(ranks.into_iter().map(add)).await.map(drop)
    }

    /// The running volumes.
    pub async fn volumes(&self) -> Result<Vec<VolumeUsage>> {
        self.ask(Usage).await
    }

    /// The weight feed that has `name` in this store. It is started on first use.
    pub async fn feed(&self, name: &str) -> Result<Feed> {
        self.ask(FindFeed(name.to_owned())).await?.map(Feed)
    }

    /// Stores a copy of `value`, which must not change until this returns.
    pub async fn put(&self, key: &str, value: impl Into<Value>) -> Result<()> {
        self.put_batch([(key, value)]).await
    }

    /// Stores all the values, or none.
    pub async fn put_batch(
        &self,
        values: impl IntoIterator<Item = (impl Into<String>, impl Into<Value>)>,
    ) -> Result<()> {
        self.put_values(Scope::Keys, by_name(values)).await
    }

    /// Stores named values under one key, in place of all that it held. Tied tensors are stored once.
    pub async fn put_state_dict(
        &self,
        key: &str,
        members: impl IntoIterator<Item = (impl Into<String>, impl Into<Value>)>,
    ) -> Result<()> {
        self.put_values(Scope::Dict(key.to_owned()), by_name(members))
            .await
    }

    /// The value of `key`, in new memory.
    pub async fn get(&self, key: &str) -> Result<Value> {
        Ok(self.get_batch([(key, Get::Whole)]).await?.remove(0))
    }

    /// Fills `tensor` from `key`. If it is a shard, only its part is read.
    pub async fn get_into(&self, key: &str, tensor: &Tensor) -> Result<()> {
        self.get_batch([(key, Get::Into(tensor.clone()))])
            .await
            .map(drop)
    }

    /// Part of the tensor at `key`, in new memory. Dimensions that are left out are taken whole.
    pub async fn get_slice(&self, key: &str, ranges: &[Range<usize>]) -> Result<Tensor> {
        let value = self
            .get_batch([(key, Get::Slice(ranges.to_vec()))])
            .await?
            .remove(0);
        value.into_tensor().ok_or_else(|| get::not_a_tensor(key))
    }

    /// One value for each request, in their order.
    pub async fn get_batch(
        &self,
        requests: impl IntoIterator<Item = (impl Into<String>, Get)>,
    ) -> Result<Vec<Value>> {
        let (keys, gets) = requests
            .into_iter()
            .map(|(key, get)| (key.into(), get))
            .unzip();
        Ok(self
            .get_values(Scope::Keys, Some(keys), gets)
            .await?
            .into_iter()
            .map(|(_, value)| value)
            .collect())
    }

    /// All of a state dict, in new memory. Tensors that were tied come back tied.
    pub async fn get_state_dict(&self, key: &str) -> Result<BTreeMap<String, Value>> {
        Ok(self
            .get_values(Scope::Dict(key.to_owned()), None, Vec::new())
            .await?
            .into_iter()
            .collect())
    }

    /// Fills `tensors`, which may be shards, from the members of those names. Gives the members that are no tensors.
    pub async fn get_state_dict_into(
        &self,
        key: &str,
        tensors: &StateDict,
    ) -> Result<BTreeMap<String, Vec<u8>>> {
        let (names, gets) = tensors
            .iter()
            .map(|(name, tensor)| (name.clone(), Get::Into(tensor.clone())))
            .unzip();
        let values = self
            .get_values(Scope::Dict(key.to_owned()), Some(names), gets)
            .await?;
        Ok(values
            .into_iter()
            .filter_map(|(name, value)| Some((name, value.into_bytes()?)))
            .collect())
    }

    /// Removes `key`, and tells whether it was there.
    pub async fn delete(&self, key: &str) -> Result<bool> {
        Ok(self.delete_batch([key]).await? == 1)
    }

    /// Removes the keys, and tells how many were there.
    pub async fn delete_batch(
        &self,
        keys: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<usize> {
        self.ask(Delete(keys.into_iter().map(Into::into).collect()))
            .await
    }

    /// Whether `key` was put and not deleted.
    pub async fn exists(&self, key: &str) -> Result<bool> {
        self.ask(Exists(key.to_owned())).await
    }

    /// The keys that start with `prefix`, sorted.
    pub async fn keys(&self, prefix: &str) -> Result<Vec<String>> {
        self.ask(Keys(prefix.to_owned())).await
    }

    /// Waits until the gets that this proc has dropped have stopped writing. Later gets wait for that by themselves.
    pub async fn idle(&self) {
        self.worker.idle().await;
    }

    /// Stops the controller, the volumes and the feeds. Everything stored is gone, for every client.
    pub async fn shutdown(&self) -> Result<()> {
        let dismantled = self.ask(Dismantle).await;
        let (stopped, deadline) = (self.controller.stop(), Deadline::after(self.timeout));
        let stopped = async move {
            tokio::time::timeout(deadline.left(), stopped)
                .await
                .map_err(|_| deadline.missed("the store to stop"))
        };
        dismantled.and(outcome(self.worker.detach(stopped)?).await.map(drop))
    }

    async fn ask<M: RemoteMessage>(&self, message: M) -> Result<M::Result>
    where
        Controller: Accepts<M>,
    {
        self.ask_by(message, Deadline::after(self.timeout), Duration::ZERO)
            .await
    }

    async fn ask_by<M: RemoteMessage>(
        &self,
        message: M,
        deadline: Deadline,
        grace: Duration,
    ) -> Result<M::Result>
    where
        Controller: Accepts<M>,
    {
        let answer = self
            .controller
            .send(message)
            .timeout(deadline.left() + grace)
            .await;
        answer.map_err(|error| deadline.unanswered("the store's controller", error))
    }

    fn ticket(&self, deadline: Deadline) -> Closer<'_> {
        Closer(
            &self.controller,
            Ticket {
                id: fresh_id(),
                client: self.worker.proc.id(),
                limit: deadline.left(),
            },
        )
    }

    async fn put_values(&self, scope: Scope, values: BTreeMap<String, Value>) -> Result<()> {
        let (deadline, mut tensors, mut opaque) = (
            Deadline::after(self.timeout),
            StateDict::new(),
            HashSet::new(),
        );
        for (name, value) in values {
            let tensor = match value {
                Value::Tensor(tensor) => tensor,
                Value::Bytes(bytes) => {
                    opaque.insert(name.clone());
                    Tensor::from_bytes(&self.worker.rdma, Dtype::U8, &[bytes.len()], &bytes)?
                }
            };
            tensors.insert(name, tensor);
        }
        let (names, tensors): (Vec<_>, Vec<_>) = untie(&tensors).into_iter().unzip();
        let exposures = self.worker.expose(&tensors).await?;
        let uploads =
            names
                .into_iter()
                .zip(tensors)
                .zip(&exposures)
                .map(|((names, tensor), exposure)| Upload {
                    opaque: opaque.contains(&names[0]),
                    names,
                    layout: tensor.layout,
                    handle: exposure.handle(),
                });
        let (uploads, ticket) = (uploads.collect(), self.ticket(deadline));
        match self
            .ask_by(
                Put {
                    ticket: ticket.1,
                    seat: self.seat,
                    scope,
                    uploads,
                },
                deadline,
                GRACE,
            )
            .await?
        {
            Err(Error::Timeout { waiting_for, .. }) => Err(deadline.missed(waiting_for)),
            outcome => outcome,
        }
    }

    async fn get_values(
        &self,
        scope: Scope,
        names: Option<Vec<String>>,
        gets: Vec<Get>,
    ) -> Result<Vec<(String, Value)>> {
        let deadline = Deadline::after(self.timeout);
        let ticket = self.ticket(deadline);
        let lookup = Lookup {
            ticket: ticket.1,
            scope: scope.clone(),
            names,
        };
        let found = self.ask_by(lookup, deadline, Duration::ZERO).await??;
        self.worker
            .run(|cancel| get::read(self.worker.clone(), scope, found, gets, deadline, cancel))
            .await
    }
}

fn by_name(
    values: impl IntoIterator<Item = (impl Into<String>, impl Into<Value>)>,
) -> BTreeMap<String, Value> {
    values
        .into_iter()
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

fn volume_name() -> String {
    format!("volume-{:016x}", fresh_id())
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Store({})", self.controller.id())
    }
}
