//! Puts, gets and checkpoints.

use std::{collections::BTreeMap, path::PathBuf};

use actix_mesh::ProcMesh;
use actix_tensor_store::{self as store, Checkpoint, Error, Get, Value};
use pyo3::prelude::*;

use super::{
    Explained, STORE, Size,
    filling::Filling,
    memory_limit, none,
    tensor::{Given, View, Views, all_fetched, fetched, state_dict},
};
use crate::{
    error::OrRaise,
    future::{Future, seconds},
    process::proc,
    procs::{Procs, parse_id},
    rdma::client,
};

/// A client. Those that are made from it share its order of calls.
#[pyclass(frozen, module = "actix_mesh._native")]
pub(super) struct Store(pub store::Store);

/// A destination, or the ranges of a slice.
#[derive(FromPyObject)]
enum Request<'py> {
    Into(Bound<'py, View>),
    Slice(Vec<(usize, Option<usize>)>),
}

async fn add_volumes(
    store: &store::Store,
    procs: Option<ProcMesh>,
    limit: Option<usize>,
) -> Result<(), Error> {
    match procs {
        Some(procs) => store.add_volumes(&procs, limit).await,
        None => store.add_volume(limit).await,
    }
}

#[pymethods]
impl Store {
    #[new]
    fn new(py: Python<'_>, home: &str) -> PyResult<Self> {
        store::Store::at(proc(py)?, parse_id(home)?, STORE)
            .map(Self)
            .or_raise(py)
    }

    fn with_timeout(&self, timeout: Option<f64>) -> PyResult<Self> {
        Ok(Self(match seconds(timeout)? {
            Some(limit) => self.0.with_timeout(limit),
            None => self.0.clone(),
        }))
    }

    fn with_rank(
        &self,
        py: Python<'_>,
        rank: usize,
        ranks: usize,
        group: Option<u64>,
        step: Option<u64>,
    ) -> PyResult<Self> {
        let mut store = self.0.with_rank(rank, ranks).or_raise(py)?;
        if let Some(group) = group {
            store = store.with_group(group);
        }
        if let Some(step) = step {
            store = store.with_step(step);
        }
        Ok(Self(store))
    }

    /// Starts the controller in this proc first, if `first`. With no `procs`, the volume is here too.
    fn add_volumes(
        &self,
        py: Python<'_>,
        procs: Option<&Procs>,
        limit: Option<Size>,
        first: bool,
    ) -> PyResult<Future> {
        let (store, proc, limit) = (self.0.clone(), proc(py)?, memory_limit(limit)?);
        let procs = procs.map(|procs| procs.mesh(py).cloned()).transpose()?;
        let add = async move {
            let own_store = store::Store::at(proc, proc.id(), STORE)?;
            if first && own_store.volumes().await.is_ok() {
                return Err(Error::Invalid(
                    "the store is running already; call store.shutdown() first".into(),
                ));
            } else if first {
                store::Store::start(proc, STORE).await?;
            }
            let added = add_volumes(&store, procs, limit).await;
            if first && added.is_err() {
                store.shutdown().await?;
            }
            added
        };
        Ok(Future::spawn(py, add, none))
    }

    fn volumes(&self, py: Python<'_>) -> Future {
        let store = self.0.clone();
        Future::spawn(py, async move { store.volumes().await }, |_, volumes| {
            Ok(Vec::from_iter(volumes.iter().map(|usage| {
                (usage.volume.to_string(), usage.used, usage.limit)
            })))
        })
    }

    /// With a `key` the values are one state dict, and with none each is a key.
    fn put(
        &self,
        py: Python<'_>,
        key: Option<String>,
        values: BTreeMap<String, Given<'_>>,
    ) -> Future {
        let store = self.0.clone();
        let values: Vec<_> = values
            .into_iter()
            .map(|(name, given)| (name, Value::from(given)))
            .collect();
        let put = async move {
            match key {
                Some(key) => store.put_state_dict(&key, values).await,
                None => store.put_batch(values).await,
            }
        };
        Future::spawn_in_order(py, put, none)
    }

    /// Stands for the put of the state dict `key`, or else of the keys `names`.
    fn skip_put(&self, key: Option<&str>, names: Vec<String>) {
        match key {
            Some(key) => self.0.skip_put_state_dict(key),
            None => self.0.skip_put_batch(names),
        }
    }

    /// Gives `None` for what landed in place.
    fn get(&self, py: Python<'_>, requests: Vec<(String, Option<Request<'_>>)>) -> Future {
        let range = |(start, stop): (usize, Option<usize>)| start..stop.unwrap_or(usize::MAX);
        let get = |request| match request {
            None => Get::Whole,
            Some(Request::Into(view)) => Get::Into(view.get().0.clone()),
            Some(Request::Slice(ranges)) => Get::Slice(ranges.into_iter().map(range).collect()),
        };
        let requests: Vec<_> = requests
            .into_iter()
            .map(|(key, request)| (key, get(request)))
            .collect();
        let is_fresh: Vec<_> = requests
            .iter()
            .map(|(_, get)| !matches!(get, Get::Into(_)))
            .collect();
        let destinations = requests.iter().filter_map(|(_, get)| match get {
            Get::Into(tensor) => Some(tensor),
            _ => None,
        });
        let filling = Filling::of(py, destinations);
        let store = self.0.clone();
        Future::spawn_in_order(
            py,
            filling.during(async move { store.get_batch(requests).await }),
            |py, values| {
                let values = values.into_iter().zip(is_fresh);
                values
                    .map(|(value, is_fresh)| is_fresh.then(|| fetched(py, value)).transpose())
                    .collect::<PyResult<Vec<_>>>()
            },
        )
    }

    fn get_state_dict(&self, py: Python<'_>, key: String) -> Future {
        let store = self.0.clone();
        Future::spawn_in_order(
            py,
            async move { store.get_state_dict(&key).await },
            all_fetched,
        )
    }

    /// Fills `into`, and gives what is no tensor or is under one of `branches`.
    fn get_members(
        &self,
        py: Python<'_>,
        key: String,
        into: Views<'_>,
        branches: Vec<String>,
    ) -> Future {
        let store = self.0.clone();
        let into = state_dict(into);
        let filling = Filling::of(py, into.values());
        let get = async move {
            let members = store.get_members(&key, &into, &branches).await;
            members.map_err(|error| match error {
                Error::MissingKey(member) if member != key => Explained::Missing(format!(
                    "there is no {member:?}; leave it out of the destination, or see what there is with \
                     get_state_dict({key:?})"
                )),
                other => Explained::Other(other),
            })
        };
        Future::spawn_in_order(py, filling.during(get), all_fetched)
    }

    fn delete(&self, py: Python<'_>, keys: Vec<String>) -> Future {
        let store = self.0.clone();
        Future::spawn_in_order(
            py,
            async move { store.delete_batch(keys).await },
            |_, count| Ok(count),
        )
    }

    fn exists(&self, py: Python<'_>, key: String) -> Future {
        let store = self.0.clone();
        Future::spawn_in_order(py, async move { store.exists(&key).await }, |_, exists| {
            Ok(exists)
        })
    }

    fn keys(&self, py: Python<'_>, prefix: String) -> Future {
        let store = self.0.clone();
        Future::spawn(py, async move { store.keys(&prefix).await }, |_, keys| {
            Ok(keys)
        })
    }

    fn shutdown(&self, py: Python<'_>) -> Future {
        let store = self.0.clone();
        Future::spawn(py, async move { store.shutdown().await }, none)
    }
}

async fn on_a_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work)
        .await
        .unwrap_or_else(|failed| std::panic::resume_unwind(failed.into_panic()))
}

#[pyfunction]
pub(super) fn save_checkpoint(
    py: Python<'_>,
    path: PathBuf,
    views: Views<'_>,
    metadata: BTreeMap<String, String>,
) -> Future {
    let mut checkpoint = Checkpoint::from(state_dict(views));
    checkpoint.metadata = metadata;
    Future::spawn(py, on_a_thread(move || checkpoint.save(path)), none)
}

#[pyfunction]
pub(super) fn load_checkpoint(py: Python<'_>, path: PathBuf) -> PyResult<Future> {
    let rdma = client(py)?;
    let load = on_a_thread(move || Checkpoint::load(rdma, path));
    Ok(Future::spawn(py, load, |py, loaded| {
        Ok((all_fetched(py, loaded.tensors)?, loaded.metadata_by_file))
    }))
}
