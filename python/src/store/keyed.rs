//! Puts and gets by key.
//!
//! One client's calls on a key take effect in call order. The Rust client takes its place in that
//! order at the first poll, so those calls use [`Future::spawn_in_order`].

use std::collections::BTreeMap;

use actix_mesh::{Proc, plugin::parse_address};
use actix_tensor_store::{self as store, Error, Get, Value};
use pyo3::{exceptions::PyValueError, prelude::*};

use super::{
    error::{Explained, STORE},
    filling::Filling,
    limit::{Size, memory_limit},
    progress::Progress,
    tensor::{Given, View, Views, all_fetched, fetched, state_dict},
};
use crate::{
    convert::{none, parse_id, seconds},
    error::OrRaise,
    future::Future,
    process::{proc, proc_for},
    procs::Procs,
};

/// A client. Those that are made from it share its order of calls.
#[pyclass(frozen, module = "actix_mesh._native")]
pub(super) struct Store(pub store::Store);

/// What a get asks for, if not the whole value in new memory.
#[derive(FromPyObject)]
enum Request<'py> {
    Into(Bound<'py, View>),
    /// The start and the stop in each dimension.
    Slice(Vec<(usize, Option<usize>)>),
}

fn as_get(request: Option<Request<'_>>) -> Get {
    match request {
        None => Get::Whole,
        Some(Request::Into(view)) => Get::Into(view.get().0.clone()),
        Some(Request::Slice(ranges)) => {
            let range = |(start, stop): (usize, Option<usize>)| start..stop.unwrap_or(usize::MAX);
            Get::Slice(ranges.into_iter().map(range).collect())
        }
    }
}

async fn start_controller(proc: &Proc) -> Result<(), Error> {
    let own_store = store::Store::at(proc, proc.id(), STORE)?;
    if own_store.volumes().await.is_ok() {
        let reason = "the store is running already; call store.shutdown() first";
        return Err(Error::Invalid(reason.into()));
    }

    store::Store::start(proc, STORE).await?;
    Ok(())
}

#[pymethods]
impl Store {
    /// `home` is the id of the proc that has the controller, or else an address to attach to.
    #[new]
    fn new(py: Python<'_>, home: &str) -> PyResult<Self> {
        let store = if home.contains('#') {
            store::Store::at(proc(py)?, parse_id(home)?, STORE)
        } else {
            store::Store::attach(proc(py)?, home)
        };
        store.map(Self).or_raise(py)
    }

    /// Checks an address, and gives it as `host:port`. If the process has no proc, it gets one that
    /// the store there can reach.
    #[staticmethod]
    fn prepare_for(py: Python<'_>, address: &str) -> PyResult<String> {
        let address = parse_address("the store's address", address);
        let address = address.map_err(|error| PyValueError::new_err(error.to_string()))?;

        proc_for(py, Some(&address))?;
        Ok(address)
    }

    fn address(&self) -> String {
        self.0.address()
    }

    fn ready(&self, py: Python<'_>) -> PyResult<Future> {
        let store = self.0.clone();
        Future::spawn(py, async move { store.ready().await }, none)
    }

    fn with_timeout(&self, timeout: Option<f64>) -> PyResult<Self> {
        Ok(Self(match seconds(timeout)? {
            Some(limit) => self.0.with_timeout(limit),
            None => self.0.clone(),
        }))
    }

    fn with_progress(&self, progress: &Progress) -> Self {
        Self(self.0.with_progress(&progress.0))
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

    /// Starts the controller in this proc first, if `first`. With no `procs`, the volume is here
    /// too.
    fn add_volumes(
        &self,
        py: Python<'_>,
        procs: Option<&Procs>,
        limit: Option<Size>,
        first: bool,
    ) -> PyResult<Future> {
        let store = self.0.clone();
        let proc = proc(py)?;
        let limit = memory_limit(limit)?;
        let procs = match procs {
            Some(procs) => Some(procs.mesh(py)?.clone()),
            None => None,
        };

        let add = async move {
            if first {
                start_controller(proc).await?;
            }

            let added = match procs {
                Some(procs) => store.add_volumes(&procs, limit).await,
                None => store.add_volume(limit).await,
            };
            // A failed `initialize` leaves no store behind, so that it can be called again.
            if first && added.is_err() {
                store.shutdown().await?;
            }
            added
        };
        Future::spawn(py, add, none)
    }

    /// Gives each volume's name, the bytes that it holds, and its limit.
    fn volumes(&self, py: Python<'_>) -> PyResult<Future> {
        let store = self.0.clone();
        let volumes = async move { store.volumes().await };

        Future::spawn(py, volumes, |_, volumes| {
            let rows = volumes
                .iter()
                .map(|usage| (usage.volume.to_string(), usage.used, usage.limit));
            Ok(Vec::from_iter(rows))
        })
    }

    /// With a `key` the values are one state dict, and with none each is a key.
    fn put(
        &self,
        py: Python<'_>,
        key: Option<String>,
        values: BTreeMap<String, Given<'_>>,
    ) -> PyResult<Future> {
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

    /// Stands for a put that this rank could not make: the other ranks' parts fail, and its next
    /// put meets their next. It was of the state dict `key`, or else of the keys `names`.
    fn skip_put(&self, key: Option<&str>, names: Vec<String>) {
        match key {
            Some(key) => self.0.skip_put_state_dict(key),
            None => self.0.skip_put_batch(names),
        }
    }

    /// Gives `None` for what landed in place.
    fn get(
        &self,
        py: Python<'_>,
        requests: Vec<(String, Option<Request<'_>>)>,
    ) -> PyResult<Future> {
        let store = self.0.clone();
        let gets: Vec<_> = requests
            .into_iter()
            .map(|(key, request)| (key, as_get(request)))
            .collect();

        let in_place: Vec<_> = gets
            .iter()
            .map(|(_, get)| matches!(get, Get::Into(_)))
            .collect();
        let destinations = gets.iter().filter_map(|(_, get)| match get {
            Get::Into(tensor) => Some(tensor),
            _ => None,
        });
        let get = Filling::of(destinations).during(async move { store.get_batch(gets).await });

        Future::spawn_in_order(py, get, |py, values| {
            let mut results = Vec::with_capacity(values.len());
            for (value, is_in_place) in values.into_iter().zip(in_place) {
                results.push(if is_in_place {
                    None
                } else {
                    Some(fetched(py, value)?)
                });
            }
            Ok(results)
        })
    }

    fn get_state_dict(&self, py: Python<'_>, key: String) -> PyResult<Future> {
        let store = self.0.clone();
        let get = async move { store.get_state_dict(&key).await };
        Future::spawn_in_order(py, get, all_fetched)
    }

    /// Fills `into`, and gives what is no tensor or is under one of `branches`.
    fn get_members(
        &self,
        py: Python<'_>,
        key: String,
        into: Views<'_>,
        branches: Vec<String>,
    ) -> PyResult<Future> {
        let store = self.0.clone();
        let into = state_dict(into);
        let filling = Filling::of(into.values());

        let get = async move {
            let members = store.get_members(&key, &into, &branches).await;
            members.map_err(|error| match error {
                Error::MissingKey(member) if member != key => Explained::Missing(format!(
                    "there is no {:?}; leave it out of the destination, \
                     or see what there is with get_state_dict({key:?})",
                    *member
                )),
                other => Explained::Other(other),
            })
        };
        Future::spawn_in_order(py, filling.during(get), all_fetched)
    }

    fn delete(&self, py: Python<'_>, keys: Vec<String>) -> PyResult<Future> {
        let store = self.0.clone();
        let delete = async move { store.delete_batch(keys).await };
        Future::spawn_in_order(py, delete, |_, count| Ok(count))
    }

    fn exists(&self, py: Python<'_>, key: String) -> PyResult<Future> {
        let store = self.0.clone();
        let exists = async move { store.exists(&key).await };
        Future::spawn_in_order(py, exists, |_, exists| Ok(exists))
    }

    fn keys(&self, py: Python<'_>, prefix: String) -> PyResult<Future> {
        let store = self.0.clone();
        let keys = async move { store.keys(&prefix).await };
        Future::spawn(py, keys, |_, keys| Ok(keys))
    }

    fn shutdown(&self, py: Python<'_>) -> PyResult<Future> {
        let store = self.0.clone();
        Future::spawn(py, async move { store.shutdown().await }, none)
    }
}
