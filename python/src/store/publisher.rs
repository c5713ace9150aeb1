//! The trainer's side of weight sync.
//!
//! A publisher is made in two steps, `Prepared::start` and `join`, and an update in three: `begin`,
//! `capture` and `commit`. Between the steps, Python can still give up with nothing published.
//!
//! Dropping a publisher or an update can release tensors, which runs Python code. So each is first
//! taken out of its lock.

use std::sync::Arc;

use actix_tensor_store::{self as store, Error, Update};
use parking_lot::Mutex;
use pyo3::prelude::*;

use super::{
    error::closed,
    filling::check_settled,
    keyed::Store,
    limit::{Size, memory_limit},
    tensor::{Views, dtype_named, state_dict},
};
use crate::{
    convert::none,
    error::{OrRaise, Raise},
    future::{Future, block_on},
    process::proc,
};

/// The options of `store.publisher`, from a dict.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    rank: usize,
    ranks: usize,
    job: Option<String>,
    direct: bool,
    snapshots: Option<usize>,
    memory_limit: Option<Size>,
    cast: Option<String>,
    deltas: bool,
    first_version: u64,
    attachment: Vec<u8>,
}

/// A publisher that has not been closed.
struct Open {
    publisher: store::Publisher,
    /// The update that has begun, except while a capture has it.
    update: Option<Update>,
}

/// A publisher that has its first version, and that no subscriber can see yet.
#[pyclass(frozen, module = "actix_mesh._native")]
pub(super) struct Prepared(Mutex<Option<store::PreparedPublisher>>);

#[pymethods]
impl Prepared {
    #[staticmethod]
    fn start(
        py: Python<'_>,
        store: &Store,
        name: String,
        views: Views<'_>,
        settings: Settings,
    ) -> PyResult<Future> {
        let store = store.0.clone();
        let proc = proc(py)?;
        let tensors = state_dict(views);
        check_settled(&tensors)?;
        let limit = memory_limit(settings.memory_limit)?;
        let cast = settings.cast.as_deref().map(dtype_named).transpose()?;

        let start = async move {
            let mut builder = store::Publisher::builder(&store.feed(&name).await?)
                .rank(settings.rank, settings.ranks)
                .deltas(settings.deltas)
                .first_version(settings.first_version)
                .attach(settings.attachment);
            if let Some(job) = settings.job {
                builder = builder.job(job);
            }
            if settings.direct {
                builder = builder.direct();
            }
            if let Some(keep) = settings.snapshots {
                builder = builder.snapshots(keep);
            }
            if let Some(limit) = limit {
                builder = builder.memory_limit(limit);
            }
            if let Some(dtype) = cast {
                builder = builder.cast(dtype);
            }

            builder.prepare(proc, &tensors).await
        };
        Future::spawn(py, start, |_, prepared| {
            Ok(Self(Mutex::new(Some(prepared))))
        })
    }

    /// Lets subscribers see it, and gives the [`Publisher`].
    fn join(&self, py: Python<'_>) -> PyResult<Future> {
        let prepared = self.0.lock().take().ok_or_else(closed)?;

        Future::spawn(py, prepared.join(), |_, publisher| {
            publisher.unbind();
            let open = Open {
                publisher,
                update: None,
            };
            Ok(Publisher(Arc::new(Mutex::new(Some(open)))))
        })
    }

    fn give_up(&self) {
        let _dropped_unlocked = self.0.lock().take();
    }
}

/// It holds no tensors between commits, unless it is direct. The state is `None` once it is closed.
#[pyclass(frozen, module = "actix_mesh._native")]
pub(super) struct Publisher(Arc<Mutex<Option<Open>>>);

#[pymethods]
impl Publisher {
    fn begin(&self, py: Python<'_>) -> PyResult<()> {
        let mut state = self.0.lock();
        let open = state.as_mut().ok_or_else(closed)?;

        match open.publisher.update() {
            Ok(update) => {
                open.update = Some(update);
                Ok(())
            }
            Err(error) => {
                // Raising runs Python code, which may let in a thread that wants the lock.
                drop(state);
                Err(error.raise(py))
            }
        }
    }

    /// Takes the tensors' values for the update. If it fails or is cancelled, the update is
    /// abandoned.
    fn capture(&self, py: Python<'_>, views: Views<'_>) -> PyResult<Future> {
        let mut update = self.take_update().ok_or_else(closed)?;
        let state = self.0.clone();
        let tensors = state_dict(views);
        check_settled(&tensors)?;

        let capture = async move {
            update.capture(&tensors).await?;
            if let Some(open) = &mut *state.lock() {
                open.update = Some(update);
            }
            Ok::<_, Error>(())
        };
        Future::spawn(py, capture, none)
    }

    /// Gives the new version. It keeps the GIL, since after a capture nothing is left to wait for.
    fn commit(&self, py: Python<'_>, attachment: Vec<u8>) -> PyResult<u64> {
        let mut update = self.take_update().ok_or_else(closed)?;
        update.attach(attachment);
        block_on(update.commit()).or_raise(py)
    }

    fn set_job(&self, job: &str) {
        if let Some(open) = &*self.0.lock() {
            open.publisher.set_job(job);
        }
    }

    fn abandon(&self) {
        self.take_update();
    }

    fn version(&self) -> PyResult<u64> {
        let version = self.0.lock().as_ref().map(|open| open.publisher.version());
        version.ok_or_else(closed)
    }

    fn close(&self) {
        let _dropped_unlocked = self.0.lock().take();
    }
}

impl Publisher {
    fn take_update(&self) -> Option<Update> {
        self.0.lock().as_mut()?.update.take()
    }
}
