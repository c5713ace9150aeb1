//! The store, as its users see it.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    fmt,
    ops::Range,
    time::Duration,
};

use actix_mesh::{ActorId, Proc, ProcId, ProcMesh, plugin::ProcExt};
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::{
    client::Client,
    controller::Controller,
    get,
    order::Access,
    protocol::{
        AddVolume, Delete, Exists, FindHub, Found, Keys, Scope, Selection, Shutdown, Usage,
        VolumeUsage,
    },
    put,
    value::{Get, Value},
    volume::{Settings, Volume},
};
use crate::{
    deadline::DeadlineExt,
    error::Result,
    id::fresh_name,
    rank::Rank,
    sync::Feed,
    tensor::{StateDict, Tensor},
    worker::{Worker, join},
};

/// Names a store in any proc of the mesh. Send it in a message, and [`Store::connect`] there.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct StoreId(ActorId);

/// Tensors and small values by key, in the memory of the mesh's procs. Nothing is written to disk.
///
/// A put, of one key, a batch or a state dict, is atomic, and so is a get: it sees the store at one
/// moment. The calls on a key by one client, its clones and those made `with_` it take effect in
/// the order in which they are first polled. What a get allocates is the caller's own, across a
/// fork too.
///
/// ```
/// use actix_tensor_store::{Dtype, Store, Tensor};
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// let proc = actix_mesh::Proc::builder().plugin(actix_rdma::Rdma::default()).start().await?;
/// let rdma = actix_rdma::Rdma::of(&proc)?;
/// let store = Store::start(&proc, "store").await?;
/// store.add_volume(None).await?;
///
/// let grid = Tensor::from_bytes(&rdma, Dtype::U8, &[2, 3], &[1, 2, 3, 4, 5, 6])?;
/// store.put("grid", grid).await?;
/// assert_eq!(store.get_slice("grid", &[0..2, 2..3]).await?.to_vec()?, [3, 6]);
/// assert_eq!(store.keys("gr").await?, ["grid"]);
/// store.shutdown().await
/// # ?; Ok(()) }
/// ```
///
/// # Cancel safety
///
/// A put that is dropped happens whole or not at all, and never after a later call from the same
/// proc. A get that is dropped or fails may leave its destination changed in part. Dropping it
/// blocks for the moment that it takes to stop writing.
///
/// Since a drop blocks, a get that a plugin awaits on the proc's shared thread fails.
#[derive(Clone)]
pub struct Store {
    client: Client,
}

impl Store {
    /// Starts a store's controller on `proc`, as the actor `name`. It needs a volume before
    /// anything can be put.
    pub async fn start(proc: &Proc, name: &str) -> Result<Self> {
        let store = Self::at(proc, proc.id(), name)?;

        let home = proc.downgrade();
        proc.start_actor(name, || async { Ok(Controller::new(home)?) })
            .await?;
        Ok(store)
    }

    /// The store that was started on `home` as `name`. Nothing is checked until it is used.
    pub fn at(proc: &Proc, home: ProcId, name: &str) -> Result<Self> {
        Self::connect(proc, &StoreId(ActorId::new(home, name)))
    }

    /// The store that `id` names. Nothing is checked until it is used.
    pub fn connect(proc: &Proc, id: &StoreId) -> Result<Self> {
        let client = Client::new(Worker::of(proc)?, proc.addr(id.0.clone()));
        Ok(Self { client })
    }

    /// What other procs connect to.
    pub fn id(&self) -> StoreId {
        StoreId(self.client.controller.id().clone())
    }

    /// A client whose calls each give up after `limit`. The default is 5 minutes.
    #[must_use]
    pub fn with_timeout(&self, limit: Duration) -> Self {
        let mut store = self.clone();
        store.client.timeout = limit;
        store
    }

    /// A client that puts shards. Each of its puts waits for the same put from the other ranks, and
    /// all land as one.
    ///
    /// Each rank's puts of a key are counted, failed ones too, so every rank must make the same
    /// ones, as in a collective. Ranks that put the same elements must give them the same values.
    /// Replicas each take room until the put lands.
    pub fn with_rank(&self, rank: usize, ranks: usize) -> Result<Self> {
        let rank = Rank {
            index: rank,
            count: ranks,
        };

        let mut store = self.clone();
        store.client.rank = rank.check()?;
        Ok(store)
    }

    /// A client whose puts of shards pair with the other ranks' puts of the same `step`, and not by
    /// their count. So ranks may skip puts, or restart at different steps.
    #[must_use]
    pub fn with_step(&self, step: u64) -> Self {
        let mut store = self.clone();
        store.client.step = Some(step);
        store
    }

    /// A client in one of several groups that each number their ranks from 0. Its puts pair only
    /// within the group, and it replaces another group's state dict only with one that has all the
    /// same tensors.
    #[must_use]
    pub fn with_group(&self, group: u64) -> Self {
        let mut store = self.clone();
        store.client.group = Some(group);
        store
    }

    /// Starts a volume in this proc. With no `limit`, it takes up to half of the host's or the
    /// container's memory.
    pub async fn add_volume(&self, limit: Option<usize>) -> Result<()> {
        let proc = &self.client.worker.proc;
        let volume = Volume::new(proc, limit)?;
        let name = fresh_name("volume");

        let addr = proc.start_actor(&name, || async { Ok(volume) }).await?;
        self.client.ask(AddVolume(addr.id().clone())).await?
    }

    /// Starts one volume on each host of `procs`, in its first proc there. Their program must list
    /// [`Volume`].
    pub async fn add_volumes(&self, procs: &ProcMesh, limit: Option<usize>) -> Result<()> {
        let add_at = |rank| async move {
            let spawn = procs.spawn::<Volume>(&fresh_name("volume"), &Settings { limit });
            let addr = spawn.at_rank(rank).await?;
            self.client.ask(AddVolume(addr.id().clone())).await?
        };

        let mut hosts = HashSet::new();
        let mut additions = Vec::new();
        for (rank, proc) in procs.values().iter().enumerate() {
            if hosts.insert(proc.address().ip()) {
                additions.push(add_at(rank));
            }
        }

        try_join_all(additions).await?;
        Ok(())
    }

    /// The running volumes.
    pub async fn volumes(&self) -> Result<Vec<VolumeUsage>> {
        self.client.ask(Usage).await
    }

    /// The weight feed that has `name` in this store. It takes no memory while nobody is on it.
    pub async fn feed(&self, name: &str) -> Result<Feed> {
        let hub = self.client.ask(FindHub).await??;
        Ok(Feed::in_hub(hub, name))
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
        put::put(&self.client, Scope::Keys, by_name(values)).await
    }

    /// Stores named values under one key, in place of all that it held. Tied tensors are stored
    /// once.
    pub async fn put_state_dict(
        &self,
        key: &str,
        members: impl IntoIterator<Item = (impl Into<String>, impl Into<Value>)>,
    ) -> Result<()> {
        let scope = Scope::Dict(key.to_owned());
        put::put(&self.client, scope, by_name(members)).await
    }

    /// Stands for this rank's [`put_batch`](Self::put_batch) of these keys, where it has no values
    /// to give. The other ranks' parts fail, and its next put meets their next.
    pub fn skip_put_batch(&self, keys: impl IntoIterator<Item = impl Into<String>>) {
        let keys: BTreeSet<String> = keys.into_iter().map(Into::into).collect();
        put::skip(&self.client, Scope::Keys, keys.into_iter());
    }

    /// The same for [`put_state_dict`](Self::put_state_dict).
    pub fn skip_put_state_dict(&self, key: &str) {
        let scope = Scope::Dict(key.to_owned());
        put::skip(&self.client, scope, std::iter::empty());
    }

    /// The value of `key`, in new memory.
    pub async fn get(&self, key: &str) -> Result<Value> {
        self.get_one(key, Get::Whole).await
    }

    /// Fills `tensor` from `key`. If it is a shard, only its part is read.
    pub async fn get_into(&self, key: &str, tensor: &Tensor) -> Result<()> {
        self.get_one(key, Get::Into(tensor.clone())).await?;
        Ok(())
    }

    /// Part of the tensor at `key`, in new memory. Dimensions that are left out are taken whole.
    pub async fn get_slice(&self, key: &str, ranges: &[Range<usize>]) -> Result<Tensor> {
        let value = self.get_one(key, Get::Slice(ranges.to_vec())).await?;
        value.into_tensor().ok_or_else(|| get::not_a_tensor(key))
    }

    async fn get_one(&self, key: &str, get: Get) -> Result<Value> {
        let mut values = self.get_batch([(key, get)]).await?;
        Ok(values.remove(0))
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

        let values = get::get(&self.client, Selection::Keys(keys), |_| Ok(gets)).await?;
        Ok(values.into_iter().map(|(_, value)| value).collect())
    }

    /// All of a state dict, in new memory. Tensors that were tied come back tied.
    pub async fn get_state_dict(&self, key: &str) -> Result<BTreeMap<String, Value>> {
        let selection = Selection::Dict(key.to_owned());
        let all_whole = |found: &[Found]| Ok(vec![Get::Whole; found.len()]);

        let values = get::get(&self.client, selection, all_whole).await?;
        Ok(values.into_iter().collect())
    }

    /// Fills `tensors`, which may be shards, from the members of those names. Gives the members
    /// that are no tensors.
    pub async fn get_state_dict_into(
        &self,
        key: &str,
        tensors: &StateDict,
    ) -> Result<BTreeMap<String, Vec<u8>>> {
        let values = self.get_members(key, tensors, &[]).await?;
        let bytes = |(name, value): (String, Value)| Some((name, value.into_bytes()?));
        Ok(values.into_iter().filter_map(bytes).collect())
    }

    /// Like [`get_state_dict_into`](Self::get_state_dict_into), but also gives, in new memory, the
    /// members whose names are in `branches` or go on from one of them with a dot.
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
        let choose = |found: &[Found]| get::members_into(key, found, tensors);

        let mut values = get::get(&self.client, selection, choose).await?;
        values.retain(|(name, _)| !tensors.contains_key(name));
        Ok(values.into_iter().collect())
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
        let delete = Delete(keys.clone());
        self.client.ask_in_order(keys, Access::Write, delete).await
    }

    /// Whether `key` was put and not deleted.
    pub async fn exists(&self, key: &str) -> Result<bool> {
        let keys = vec![key.to_owned()];
        let exists = Exists(key.to_owned());
        self.client.ask_in_order(keys, Access::Read, exists).await
    }

    /// The keys that start with `prefix`, sorted.
    pub async fn keys(&self, prefix: &str) -> Result<Vec<String>> {
        self.client.ask(Keys(prefix.to_owned())).await
    }

    /// Waits until none of this proc's gets is writing.
    pub async fn idle(&self) {
        self.client.worker.idle().await;
    }

    /// Stops the controller, the volumes and the feeds. Everything stored is gone, for every
    /// client.
    pub async fn shutdown(&self) -> Result<()> {
        let emptied = self.client.ask(Shutdown).await;

        // The controller is stopped even if that has failed, and even if this call is dropped now.
        let stopping = self.client.controller.stop();
        let deadline = self.client.deadline();
        let task = self.client.worker.detach(async move {
            match deadline.run(stopping).await {
                Some(_) => Ok(()),
                None => Err(deadline.missed("the store to stop")),
            }
        })?;

        let stopped = join(task).await;
        emptied.and(stopped)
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

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Store({})", self.client.controller.id())
    }
}
