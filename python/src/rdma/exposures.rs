//! How long this process's exposures live: while a buffer object has them or, once sent, until they are dropped.

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
};

use actix_rdma::{Error, Exposure, Handle, Location, Region};
use futures_util::future::{OptionFuture, join_all};
use parking_lot::Mutex;
use pyo3::{exceptions::PyRuntimeError, intern, prelude::*, sync::PyOnceLock};

use super::client;
use crate::{
    error::OrRaise,
    future::{Future, block_on},
    process::PerProcess,
};

/// Buffers that agree in all of this share one exposure.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    actor: u64,
    address: usize,
    len: usize,
    writable: bool,
    /// Zero, or a number that no other buffer has.
    alone: u64,
}

/// Nothing that holds memory is dropped under this lock: that can run Python code, which can come back here.
#[derive(Default)]
struct Registry {
    live: HashMap<Key, Weak<Exposed>>,
    sent: HashMap<Handle, Arc<Exposed>>,
}

static REGISTRY: PerProcess<Mutex<Registry>> = PerProcess::new();

pub(super) struct Exposed {
    pub handle: Handle,
    key: Key,
    exposure: Mutex<Option<Exposure<Region>>>,
    is_updating: AtomicBool,
}

impl Exposed {
    /// Exposes the region for the running actor, or if `shared`, finds where that has done so already.
    pub fn new(
        py: Python<'_>,
        region: Region,
        writable: bool,
        shared: bool,
    ) -> PyResult<Arc<Self>> {
        static NUMBERS: AtomicU64 = AtomicU64::new(1);
        static SCOPE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let scope = SCOPE
            .import(py, "actix_mesh._context", "current")?
            .call_method0(intern!(py, "get"))?;
        let actor = scope.getattr(intern!(py, "number"))?.extract()?;
        let key = Key {
            actor,
            address: region.as_ptr().addr(),
            len: region.len(),
            writable,
            alone: if shared {
                0
            } else {
                NUMBERS.fetch_add(1, SeqCst)
            },
        };
        if region.location() != Location::Host {
            // From here on the GIL is kept, so that two threads don't both expose it.
            py.detach(|| region.synchronize()).or_raise(py)?;
        }
        let (rdma, registry) = (client(py)?, REGISTRY.get_or_init(py, Mutex::default));
        let known = registry.lock().live.get(&key).and_then(Weak::upgrade);
        if let Some(known) = known {
            return Ok(known);
        }
        let exposure = if writable {
            block_on(rdma.expose_writable(region))
        } else {
            block_on(rdma.expose(region))
        };
        let exposure = exposure.or_raise(py)?;
        let handle = exposure.handle();
        let exposed = Arc::new(Self {
            handle,
            key,
            exposure: Mutex::new(Some(exposure)),
            is_updating: false.into(),
        });
        registry.lock().live.insert(key, Arc::downgrade(&exposed));
        Ok(exposed)
    }

    /// This process's exposure that a handle has come back for.
    pub fn find_sent(handle: &Handle) -> Option<Arc<Self>> {
        REGISTRY.get()?.lock().sent.get(handle).cloned()
    }

    /// Keeps it from now on, though no object here may have it.
    pub fn mark_sent(self: &Arc<Self>) {
        if let Some(registry) = REGISTRY.get().filter(|_| self.exposure.lock().is_some()) {
            registry
                .lock()
                .sent
                .entry(self.handle.clone())
                .or_insert_with(|| self.clone());
        }
    }

    fn unlist(&self) -> Option<Arc<Self>> {
        let mut registry = REGISTRY.get()?.lock();
        if registry
            .live
            .get(&self.key)
            .is_some_and(|listed| std::ptr::eq(listed.as_ptr(), self))
        {
            registry.live.remove(&self.key);
        }
        let sent = registry.sent.remove(&self.handle);
        if registry.live.len() < registry.live.capacity() / 8 {
            registry.live.shrink_to(1024);
            registry.sent.shrink_to(1024);
        }
        sent
    }

    /// Ends it now. `None` if that has been done.
    pub fn revoke(
        &self,
    ) -> Option<impl std::future::Future<Output = Result<Region, Error>> + use<>> {
        self.unlist();
        let exposure = self.exposure.lock().take();
        exposure.map(Exposure::revoke)
    }

    fn with<T>(&self, act: impl FnOnce(&Exposure<Region>) -> T) -> Result<T, Error> {
        self.exposure
            .lock()
            .as_ref()
            .map(act)
            .ok_or_else(|| actix_rdma::ErrorKind::Revoked.into())
    }

    pub fn version(&self) -> Result<u64, Error> {
        self.with(Exposure::version)
    }
}

impl Drop for Exposed {
    fn drop(&mut self) {
        self.unlist();
    }
}

/// Ends every exposure of an actor.
#[pyfunction]
pub(super) fn drop_exposures(actor: u64) -> Future {
    let listed = |registry: &Mutex<Registry>| -> Vec<_> {
        registry
            .lock()
            .live
            .iter()
            .filter(|(key, _)| key.actor == actor)
            .filter_map(|(_, live)| live.upgrade())
            .collect()
    };
    let exposures = REGISTRY.get().map(listed).unwrap_or_default();
    Future::after(join_all(
        exposures
            .iter()
            .map(|exposed| OptionFuture::from(exposed.revoke())),
    ))
}

/// A change to a read-only buffer. Readers get `StaleError` until it ends, and after it if it ends in an exception.
#[pyclass(frozen, module = "actix_mesh.rdma")]
pub(super) struct Update(pub Arc<Exposed>);

#[pymethods]
impl Update {
    fn __enter__(&self, py: Python<'_>) -> PyResult<()> {
        if self.0.is_updating.swap(true, SeqCst) {
            return Err(PyRuntimeError::new_err(
                "the buffer is being updated already; one update runs at a time",
            ));
        }
        let begun = py.detach(|| self.0.with(|exposure| block_on(exposure.begin_update())));
        begun
            .inspect_err(|_| self.0.is_updating.store(false, SeqCst))
            .or_raise(py)
    }

    fn __exit__(
        &self,
        kind: &Bound<'_, PyAny>,
        _value: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        // If it was dropped meanwhile, there is nothing to end.
        let mut committed = Ok(());
        if let Ok(region) = self.0.with(|exposure| exposure.region().clone()) {
            if kind.is_none() {
                committed = kind.py().detach(|| region.synchronize());
            }
            if kind.is_none() && committed.is_ok() {
                // The wait above was made without the GIL, so this one is short.
                committed = self
                    .0
                    .with(Exposure::commit_update)
                    .unwrap_or(Ok(0))
                    .map(drop);
            } else {
                let _ = self.0.with(Exposure::abandon_update);
            }
        }
        self.0.is_updating.store(false, SeqCst);
        committed.or_raise(kind.py())
    }
}
