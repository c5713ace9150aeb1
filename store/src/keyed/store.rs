//! The store, as its users see it.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    fmt,
    ops::Range,
    time::Duration,
};

use actix_mesh::{
    ActorId, Proc, ProcId, ProcMesh,
    plugin::{ProcExt, parse_address},
};
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::{
    client::Client,
    connection::{Connection, hub_name},
    controller::Controller,
    get,
    order::Access,
    protocol::{
        AddVolume, Delete, Exists, Found, IsReady, Keys, Scope, Selection, Shutdown, Usage,
    },
    put,
    value::{Get, Value},
    volume::{Settings, Volume},
};
use crate::{
    deadline::DeadlineExt,
    error::{Error, Result},
    home::Home,
    id::fresh_name,
    progress::{Progress, Tracker},
    rank::Rank,
    status::{Status, VolumeUsage},
    sync::{Feed, GetStatus, Hub},
    tensor::{StateDict, Tensor, names_of},
    worker::{Worker, join},
};

/// Names a store in any proc of the mesh. Send it in a message, and [`Store::connect`] there.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct StoreId {
    home: Home,
    name: String,
}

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
    /// The name of the store that others [attach](Self::attach) to by its proc's address.
    pub const SERVED: &str = "$store";

    /// Starts the store that separate programs attach to, with one [volume](Self::add_volume).
    ///
    /// Build `proc` with [`serve_at`](actix_mesh::ProcBuilder::serve_at).
    pub async fn serve(proc: &Proc, limit: Option<usize>) -> Result<Self> {
        let store = Self::start(proc, Self::SERVED).await?;
        store.add_volume(limit).await?;
        Ok(store)
    }

    /// The store that is served at `host:port`, now or later, and after each of its restarts.
    ///
    /// Build `proc` with [`client_of`](actix_mesh::ProcBuilder::client_of). While the store is
    /// away, calls on keys wait for it until their deadlines, and its feeds go on.
    pub fn attach(proc: &Proc, address: &str) -> Result<Self> {
        let address = parse_address("the store's address", address);
        let id = StoreId {
            home: Home::Address(address.map_err(|error| Error::Invalid(error.to_string()))?),
            name: Self::SERVED.to_owned(),
        };
        Self::connect(proc, &id)
    }

    /// [Attaches](Self::attach) to the address that `proc`, or the proc that spawned it, was given
    /// by [`client_of`](actix_mesh::ProcBuilder::client_of) or `ACTIX_MESH_STORE`.
    pub fn of(proc: &Proc) -> Result<Self> {
        match proc.server_address() {
            Some(address) => Self::attach(proc, address),
            None => Err(Error::invalid(
                "this proc has no store's address; set ACTIX_MESH_STORE, or build it with client_of",
            )),
        }
    }

    /// Starts a store's controller on `proc`, as the actor `name`. It needs a volume before
    /// anything can be put.
    pub async fn start(proc: &Proc, name: &str) -> Result<Self> {
        let store = Self::at(proc, proc.id(), name)?;

        let home = proc.downgrade();
        let own_name = name.to_owned();
        let build = move || async move { Ok(Controller::new(home, &own_name)?) };
        proc.start_actor(name, build).await?;
        Ok(store)
    }

    /// The store that was started on `home` as `name`. Nothing is checked until it is used.
    pub fn at(proc: &Proc, home: ProcId, name: &str) -> Result<Self> {
        let id = StoreId {
            home: Home::of(home),
            name: name.to_owned(),
        };
        Self::connect(proc, &id)
    }

    /// The store that `id` names. Nothing is checked until it is used.
    pub fn connect(proc: &Proc, id: &StoreId) -> Result<Self> {
        let worker = Worker::of(proc)?;
        let connection = Connection::new(&worker, id.home.clone(), &id.name)?;
        let client = Client::new(worker, connection);
        Ok(Self { client })
    }

    /// What other procs connect to.
    pub fn id(&self) -> StoreId {
        StoreId {
            home: self.client.connection.locator.home.clone(),
            name: self.client.connection.name.clone(),
        }
    }

    /// Where it is, as `host:port`.
    pub fn address(&self) -> String {
        match &self.client.connection.locator.home {
            Home::Proc(id) => id.address().to_string(),
            Home::Address(address) => address.clone(),
        }
    }

    /// Waits until the store answers, and counts this proc among its members if it has attached.
    pub async fn ready(&self) -> Result<()> {
        let deadline = self.client.deadline();
        self.client.query(&[], IsReady, deadline).await?;
        self.client.connection.announce(deadline).await;
        Ok(())
    }

    /// Its members, volumes and feeds at this moment.
    pub async fn status(&self) -> Result<Status> {
        let deadline = self.client.deadline();
        let volumes = self.client.query(&[], Usage, deadline).await?;

        let controller = self.client.controller(&[], deadline).await?;
        let home = controller.id().proc();
        let hub = ActorId::new(home, &hub_name(controller.id().name()));
        let request = self.client.worker.proc.addr::<Hub>(hub).send(GetStatus);

        let answer = request.timeout(deadline.left()).await;
        let (members, feeds) = answer.map_err(|error| deadline.unanswered("the feeds", error))?;
        Ok(Status {
            address: home.address().to_string(),
            members,
            volumes,
            feeds,
        })
    }

    /// A client whose calls each give up after `limit`. The default is 5 minutes.
    #[must_use]
    pub fn with_timeout(&self, limit: Duration) -> Self {
        let mut store = self.clone();
        store.client.timeout = limit;
        store
    }

    /// A client whose gets report how many bytes they have read.
    #[must_use]
    pub fn with_progress(&self, progress: &Progress) -> Self {
        let mut store = self.clone();
        store.client.progress = Tracker::of(progress);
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
        self.client.query(&[], Usage, self.client.deadline()).await
    }

    /// The weight feed that has `name` in this store. It takes no memory while nobody is on it.
    pub async fn feed(&self, name: &str) -> Result<Feed> {
        // Nobody waits for a store that may come later, but a wrong id shows at once.
        if !self.client.connection.locator.home.is_address() {
            self.ready().await?;
        }
        Ok(self.client.connection.feed(name))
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
        let (keys, gets): (_, Vec<_>) = requests
            .into_iter()
            .map(|(key, get)| (key.into(), get))
            .unzip();

        let choose = |found: Vec<Found>| Ok(found.into_iter().zip(gets).collect());
        let values = get::get(&self.client, Selection::Keys(keys), choose).await?;
        Ok(values.into_iter().map(|(_, value)| value).collect())
    }

    /// All of a state dict, in new memory. Tensors that were tied come back tied.
    pub async fn get_state_dict(&self, key: &str) -> Result<BTreeMap<String, Value>> {
        let selection = Selection::Dict(key.to_owned());
        let all_whole =
            |found: Vec<Found>| Ok(found.into_iter().map(|one| (one, Get::Whole)).collect());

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
        let filled = names_of(tensors.keys());
        let selection = Selection::Members {
            key: key.to_owned(),
            names: filled.clone(),
            branches: branches.to_vec(),
        };
        let choose = |found| get::members_into(key, found, tensors);

        let mut values = get::get(&self.client, selection, choose).await?;
        values.retain(|(name, _)| filled.binary_search(name).is_err());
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
        let deadline = self.client.deadline();

        let _permit = self
            .client
            .take_turn(&keys, Access::Write, deadline)
            .await?;
        self.client
            .change(&keys, Delete(keys.clone()), deadline)
            .await
    }

    /// Whether `key` was put and not deleted.
    pub async fn exists(&self, key: &str) -> Result<bool> {
        let keys = [key.to_owned()];
        let deadline = self.client.deadline();

        let _permit = self.client.take_turn(&keys, Access::Read, deadline).await?;
        self.client
            .query(&keys, Exists(key.to_owned()), deadline)
            .await
    }

    /// The keys that start with `prefix`, sorted.
    pub async fn keys(&self, prefix: &str) -> Result<Vec<String>> {
        let keys = Keys(prefix.to_owned());
        self.client.query(&[], keys, self.client.deadline()).await
    }

    /// Waits until none of this proc's gets is writing.
    pub async fn idle(&self) {
        self.client.worker.idle().await;
    }

    /// Stops the controller, the volumes and the feeds. Everything stored is gone, for every
    /// client. A client that has [attached](Self::attach) can't do this.
    pub async fn shutdown(&self) -> Result<()> {
        if self.client.connection.locator.home.is_address() {
            return Err(Error::invalid(
                "other programs may be using this store; to end it, stop the process that serves it",
            ));
        }

        let deadline = self.client.deadline();
        let controller = self.client.controller(&[], deadline).await?;
        let emptied = self.client.ask(Shutdown).await;

        // The controller is stopped even if that has failed, and even if this call is dropped now.
        let stopping = controller.stop();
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
        let StoreId { home, name } = self.id();
        write!(f, "Store({name:?} on {home})")
    }
}
