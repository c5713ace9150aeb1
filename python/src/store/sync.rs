//! Publishers and subscribers.

use actix_tensor_store::{self as store, Error, Update};
use parking_lot::Mutex;
use pyo3::{exceptions::PyValueError, prelude::*};

use super::{
    Size,
    keyed::Store,
    memory_limit,
    tensor::{Views, dtype_named, state_dict},
    writing,
};
use crate::{
    error::OrRaise,
    future::{Future, seconds},
    process::{json, proc},
};

fn closed() -> PyErr {
    PyValueError::new_err("it has been closed")
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    seat: (usize, usize),
    snapshots: Option<usize>,
    memory_limit: Option<Size>,
    cast: Option<String>,
    deltas: bool,
    first_version: u64,
}

/// The publisher, and its open update, until it is closed.
#[pyclass(frozen, module = "actix_mesh._native")]
pub(super) struct Publisher(Mutex<Option<(store::Publisher, Option<Update>)>>);

#[pymethods]
impl Publisher {
    #[staticmethod]
    fn start(
        py: Python<'_>,
        store: &Store,
        name: String,
        views: Views<'_>,
        settings: Settings,
    ) -> PyResult<Future> {
        let (store, proc, tensors) = (store.0.clone(), proc(py)?, state_dict(views));
        let Settings {
            seat: (rank, ranks),
            snapshots,
            deltas,
            first_version,
            ..
        } = settings;
        let (limit, cast) = (
            memory_limit(settings.memory_limit)?,
            settings.cast.as_deref().map(dtype_named).transpose()?,
        );
        let start = async move {
            let mut builder = store::Publisher::builder(&store.feed(&name).await?);
            builder = builder
                .rank(rank, ranks)
                .deltas(deltas)
                .first_version(first_version);
            builder = snapshots
                .into_iter()
                .fold(builder, store::PublisherBuilder::snapshots);
            builder = limit
                .into_iter()
                .fold(builder, store::PublisherBuilder::memory_limit);
            builder = cast
                .into_iter()
                .fold(builder, store::PublisherBuilder::cast);
            builder.start(proc, &tensors).await
        };
        Ok(Future::spawn(py, start, |_, publisher| {
            Ok(Self(Mutex::new(Some((publisher, None)))))
        }))
    }

    fn begin(&self, py: Python<'_>) -> PyResult<()> {
        let mut state = self.0.lock();
        let (publisher, open) = state.as_mut().ok_or_else(closed)?;
        let begun = publisher.update().map(|update| *open = Some(update));
        // Raising runs Python code, which may let in a thread that wants the lock.
        drop(state);
        begun.or_raise(py)
    }

    fn commit(&self, py: Python<'_>) -> PyResult<Future> {
        let update = self.take_update().ok_or_else(closed)?;
        Ok(Future::spawn(py, update.commit(), |_, version| Ok(version)))
    }

    fn abandon(&self) {
        self.take_update();
    }

    fn version(&self) -> PyResult<u64> {
        self.0
            .lock()
            .as_ref()
            .map(|(publisher, _)| publisher.version())
            .ok_or_else(closed)
    }

    fn close(&self) {
        let _dropped_unlocked = self.0.lock().take();
    }
}

impl Publisher {
    fn take_update(&self) -> Option<Update> {
        self.0.lock().as_mut()?.1.take()
    }
}

#[pyclass(frozen, module = "actix_mesh._native")]
pub(super) struct Subscriber(Mutex<Option<store::Subscriber>>);

#[pymethods]
impl Subscriber {
    #[staticmethod]
    fn start(
        py: Python<'_>,
        store: &Store,
        name: String,
        views: Views<'_>,
        cast: bool,
        relay: Option<bool>,
    ) -> PyResult<Future> {
        let (store, proc, tensors) = (store.0.clone(), proc(py)?, state_dict(views));
        let start = async move {
            let builder = store::Subscriber::builder(&store.feed(&name).await?).cast(cast);
            relay
                .into_iter()
                .fold(builder, store::SubscriberBuilder::relay)
                .start(proc, &tensors)
                .await
        };
        Ok(Future::spawn(py, start, |_, subscriber| {
            Ok(Self(Mutex::new(Some(subscriber))))
        }))
    }

    /// Gives the pull's report in JSON, and its transports.
    fn pull(
        &self,
        py: Python<'_>,
        next: bool,
        version: Option<u64>,
        timeout: Option<f64>,
    ) -> PyResult<Future> {
        let (pull, subscriber) = (self.plan(next, version, timeout)?, self.open()?);
        Ok(writing(
            py,
            pull,
            async move { subscriber.idle().await },
            |py, pulled| {
                Ok((
                    json(py, &pulled)?,
                    Vec::from_iter(pulled.transports().iter().map(|transport| transport.name())),
                ))
            },
        ))
    }

    fn next_available(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Future> {
        let available = self.plan(true, None, timeout)?.available();
        Ok(Future::spawn::<_, Error, _>(py, available, |_, version| {
            Ok(version)
        }))
    }

    fn version(&self) -> PyResult<Option<u64>> {
        Ok(self.open()?.version())
    }

    fn close(&self) {
        let _dropped_unlocked = self.0.lock().take();
    }
}

impl Subscriber {
    fn open(&self) -> PyResult<store::Subscriber> {
        self.0.lock().clone().ok_or_else(closed)
    }

    fn plan(
        &self,
        next: bool,
        version: Option<u64>,
        timeout: Option<f64>,
    ) -> PyResult<store::Pull> {
        let pull = seconds(timeout)?
            .into_iter()
            .fold(self.open()?.pull(), store::Pull::timeout);
        Ok(version
            .into_iter()
            .fold(if next { pull.next() } else { pull }, store::Pull::version))
    }
}
