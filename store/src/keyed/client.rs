//! The store, as its users see it.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    fmt,
    ops::Range,
    sync::Arc,
    time::Duration,
};

use actix_mesh::{Accepts, ActorId, Proc, ProcMesh, RemoteAddr, RemoteMessage, plugin::ProcExt};
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::{
    Get, Value, Volume,
    controller::Controller,
    get,
    order::{Call, CallOrder, Place},
    protocol::*,
    put::Unsent,
};
use crate::{
    Feed, StateDict, Tensor,
    error::Result,
    group::Seat,
    worker::{Deadline, Worker, fresh_id, outcome},
};

/// Names a store in any proc of the mesh. Send it in a message, and [`Store::connect`] there.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct StoreId(ActorId);

/// Tensors and small values by key, in the memory of the mesh's procs. Nothing is written to disk.
///
/// A put, of one key, a batch or a state dict, is atomic, and so is a get: it sees the store at one moment.
/// The calls on a key by one client, its clones and those made `with_` it take effect in the order in which they are
/// first polled. What a get allocates is the caller's own, across a fork too.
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
/// dropped or fails may leave its destination changed in part. Dropping it blocks for the moment that it takes to stop
/// writing.
#[derive(Clone)]
pub struct Store {
    pub(super) worker: Arc<Worker>,
    pub(super) controller: RemoteAddr<Controller>,
    pub(super) order: Arc<CallOrder>,
    pub(super) seat: Seat,
    pub(super) group: Option<u64>,
    pub(super) step: Option<u64>,
    pub(super) timeout: Duration,
}

/// Closes a ticket when its put or get ends, however that is.
pub(super) struct OpenTicket<'a> {
    store: &'a Store,
    pub ticket: Ticket,
}

impl Drop for OpenTicket<'_> {
    fn drop(&mut self) {
        self.store
            .worker
            .tell(&self.store.controller, || Close(self.ticket.id));
    }
}

impl Store {
    /// Starts a store's controller on `proc`, as the actor `name`. It needs a volume before anything can be put.
    pub async fn start(proc: &Proc, name: &str) -> Result<Self> {
        let store = Self::at(proc, proc.id(), name)?;
        let home = proc.downgrade();
        proc.start_actor(name, || async { Ok(Controller::new(home)?) })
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
            order: Arc::default(),
            group: None,
            step: None,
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
    /// Each rank's puts of a key are counted, failed ones too, so every rank must make the same ones, as in a collective.
    /// Ranks that put the same elements must give them the same values. Replicas each take room until the put lands.
    pub fn with_rank(&self, rank: usize, ranks: usize) -> Result<Self> {
        Ok(Self {
            seat: Seat { rank, ranks }.check()?,
            ..self.clone()
        })
    }

    /// A client whose puts of shards pair with the other ranks' puts of the same `step`, and not by their count. So ranks
    /// may skip puts, or restart at different steps.
    #[must_use]
    pub fn with_step(&self, step: u64) -> Self {
        Self {
            step: Some(step),
            ..self.clone()
        }
    }

    /// A client in one of several groups that each number their ranks from 0. Its puts pair only within the group, and it
    /// replaces another group's state dict only with one that has all the same tensors.
    #[must_use]
    pub fn with_group(&self, group: u64) -> Self {
        Self {
            group: Some(group),
            ..self.clone()
        }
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

    /// The weight feed that has `name` in this store. It takes no memory while nobody is on it.
    pub async fn feed(&self, name: &str) -> Result<Feed> {
        Ok(Feed::in_hub(self.ask(FindHub).await??, name))
    }

    /// Stores a copy of `value`. If it is changed before it has been copied, the put fails.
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

    /// Stands for this rank's [`put_batch`](Self::put_batch) of these keys, where it has no values to give. The other
    /// ranks' parts fail, and its next put meets their next.
    pub fn skip_put_batch(&self, keys: impl IntoIterator<Item = impl Into<String>>) {
        let keys: BTreeSet<String> = keys.into_iter().map(Into::into).collect();
        drop(Unsent::new(self, Scope::Keys, keys.into_iter()));
    }

    /// The same for [`put_state_dict`](Self::put_state_dict).
    pub fn skip_put_state_dict(&self, key: &str) {
        drop(Unsent::new(
            self,
            Scope::Dict(key.to_owned()),
            std::iter::empty(),
        ));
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
        let values = self.get_values(Selection::Keys(keys), |_| Ok(gets)).await?;
        Ok(values.into_iter().map(|(_, value)| value).collect())
    }

    /// All of a state dict, in new memory. Tensors that were tied come back tied.
    pub async fn get_state_dict(&self, key: &str) -> Result<BTreeMap<String, Value>> {
        let whole = |found: &[Found]| Ok(vec![Get::Whole; found.len()]);
        let values = self
            .get_values(Selection::Dict(key.to_owned()), whole)
            .await?;
        Ok(values.into_iter().collect())
    }

    /// Fills `tensors`, which may be shards, from the members of those names. Gives the members that are no tensors.
    pub async fn get_state_dict_into(
        &self,
        key: &str,
        tensors: &StateDict,
    ) -> Result<BTreeMap<String, Vec<u8>>> {
        let values = self.get_members(key, tensors, &[]).await?;
        let bytes = |(name, value): (String, Value)| Some((name, value.into_bytes()?));
        Ok(values.into_iter().filter_map(bytes).collect())
    }

    /// Like [`get_state_dict_into`](Self::get_state_dict_into), but also gives, in new memory, the members whose names are
    /// in `branches` or go on from one of them with a dot.
    pub async fn get_members(
        &self,
        key: &str,
        tensors: &StateDict,
        branches: &[String],
    ) -> Result<BTreeMap<String, Value>> {
        let selection = Selection::Members {
            key: key.to_owned(),
            names: tensors.keys().cloned().collect(),
            branches: branches.to_vec(),
        };
        let gets = |found: &[Found]| get::members_into(key, found, tensors);
        let values = self.get_values(selection, gets).await?.into_iter();
        Ok(values
            .filter(|(name, _)| !tensors.contains_key(name))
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
        let keys: Vec<String> = keys.into_iter().map(Into::into).collect();
        self.ask_in_turn(keys.clone(), Call::Write, Delete(keys))
            .await
    }

    /// Whether `key` was put and not deleted.
    pub async fn exists(&self, key: &str) -> Result<bool> {
        self.ask_in_turn(vec![key.to_owned()], Call::Read, Exists(key.to_owned()))
            .await
    }

    /// The keys that start with `prefix`, sorted.
    pub async fn keys(&self, prefix: &str) -> Result<Vec<String>> {
        self.ask(Keys(prefix.to_owned())).await
    }

    /// Waits until none of this proc's gets is writing.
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
        self.ask_by(message, Deadline::after(self.timeout)).await
    }

    async fn ask_in_turn<M: RemoteMessage>(
        &self,
        keys: Vec<String>,
        call: Call,
        message: M,
    ) -> Result<M::Result>
    where
        Controller: Accepts<M>,
    {
        let deadline = Deadline::after(self.timeout);
        let place = self.order.enter(keys, call);
        self.wait_for_turn(&place, deadline).await?;
        self.ask_by(message, deadline).await
    }

    async fn ask_by<M: RemoteMessage>(&self, message: M, deadline: Deadline) -> Result<M::Result>
    where
        Controller: Accepts<M>,
    {
        let answer = self.controller.send(message).timeout(deadline.left()).await;
        answer.map_err(|error| deadline.unanswered("the store's controller", error))
    }

    pub(super) async fn wait_for_turn(&self, place: &Place, deadline: Deadline) -> Result<()> {
        let turn = self.worker.within(deadline, place.turn()).await?;
        turn.ok_or_else(|| deadline.missed("this client's earlier calls on the same key to end"))
    }

    pub(super) fn ticket(&self, deadline: Deadline) -> OpenTicket<'_> {
        OpenTicket {
            store: self,
            ticket: Ticket {
                id: fresh_id(),
                client: self.worker.proc.id(),
                limit: deadline.left(),
            },
        }
    }

    async fn put_values(&self, scope: Scope, values: BTreeMap<String, Value>) -> Result<()> {
        let unsent = Unsent::new(self, scope, values.keys().cloned());
        unsent.send(values).await
    }

    async fn get_values(
        &self,
        selection: Selection,
        gets: impl FnOnce(&[Found]) -> Result<Vec<Get>>,
    ) -> Result<Vec<(String, Value)>> {
        let deadline = Deadline::after(self.timeout);
        let place = self.order.enter(selection.keys().to_vec(), Call::Read);
        self.wait_for_turn(&place, deadline).await?;

        let scope = selection.scope();
        let open = self.ticket(deadline);
        let lookup = Lookup {
            ticket: open.ticket,
            selection,
        };
        let found = self.ask_by(lookup, deadline).await??;
        let gets = gets(&found)?;
        let read = |cancel| get::read(self.worker.clone(), scope, found, gets, deadline, cancel);
        self.worker.write(read).await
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
