//! The generator's side of weight sync.
//!
//! A pull has two steps. `reserve` finds a version and writes nothing, and `read_into` fills the
//! tensors. Between them, Python waits for the model's forward passes to end. An apply has the same
//! two, with `fetched` as the first.
//!
//! Dropping tensors can run Python code, so they are first taken out of their lock.

use std::{collections::BTreeMap, sync::Arc};

use actix_rdma::Transport;
use actix_tensor_store::{self as store, Error, Pulled, StateDict};
use parking_lot::Mutex;
use pyo3::{prelude::*, types::PyDict};

use super::{
    error::{Explained, closed},
    filling::Filling,
    keyed::Store,
    progress::Progress,
    tensor::{Views, described, state_dict},
};
use crate::{
    convert::{none, seconds},
    future::Future,
    process::proc,
};

/// The tensors of the last pull, if it pays to keep them: to relay from them, or because a NIC has
/// them registered.
type Kept = Arc<Mutex<StateDict>>;

#[pyclass(frozen, module = "actix_mesh._native")]
pub(super) struct Subscriber {
    /// `None` once it is closed.
    subscriber: Mutex<Option<store::Subscriber>>,
    kept: Kept,
}

#[pymethods]
impl Subscriber {
    /// With no `views`, it learns what there is to take from `Reserved::describe`.
    #[staticmethod]
    fn start(
        py: Python<'_>,
        store: &Store,
        name: String,
        views: Option<Views<'_>>,
        cast: bool,
        strict: bool,
        relay: Option<bool>,
    ) -> PyResult<Future> {
        let store = store.0.clone();
        let proc = proc(py)?;
        let tensors = views.map(state_dict);

        let start = async move {
            let mut builder = store::Subscriber::builder(&store.feed(&name).await?)
                .cast(cast)
                .strict(strict);
            if let Some(on) = relay {
                builder = builder.relay(on);
            }
            let Some(tensors) = tensors else {
                return builder.start_unbound(proc).await;
            };
            let subscriber = builder.start(proc, &tensors).await?;

            // Each pull brings its own tensors, which may be resized or replaced in between.
            subscriber.unbind().await?;
            Ok::<_, Error>(subscriber)
        };

        Future::spawn(py, start, |_, subscriber| {
            Ok(Self {
                subscriber: Mutex::new(Some(subscriber)),
                kept: Kept::default(),
            })
        })
    }

    /// Raises what `reserve` would for these arguments.
    fn check_pull(&self, next: bool, version: Option<u64>, timeout: Option<f64>) -> PyResult<()> {
        self.pull(next, version, timeout).map(drop)
    }

    /// Begins a pull, and gives it as [`Reserved`].
    fn reserve(
        &self,
        py: Python<'_>,
        next: bool,
        version: Option<u64>,
        timeout: Option<f64>,
    ) -> PyResult<Future> {
        let pull = self.pull(next, version, timeout)?;
        self.reservation(py, pull.reserve(), Version::Reserved)
    }

    /// Like `reserve`, and the version can then be fetched too.
    fn reserve_for_fetch(
        &self,
        py: Python<'_>,
        version: Option<u64>,
        timeout: Option<f64>,
    ) -> PyResult<Future> {
        let fetch = select(self.open()?.fetch(), false, version, timeout)?;
        self.reservation(py, fetch.reserve(), Version::Reserved)
    }

    /// Gives the fetch's report.
    fn fetch(
        &self,
        py: Python<'_>,
        next: bool,
        version: Option<u64>,
        timeout: Option<f64>,
        progress: Option<&Progress>,
    ) -> PyResult<Future> {
        let mut fetch = select(self.open()?.fetch(), next, version, timeout)?;
        if let Some(progress) = progress {
            fetch = fetch.progress(&progress.0);
        }

        let fetch = async move { fetch.await.map_err(explain) };
        Future::spawn(py, fetch, |py, pulled| report(py, &pulled))
    }

    fn has_fetched(&self) -> PyResult<bool> {
        Ok(self.open()?.has_fetched())
    }

    /// Begins an apply, and gives it as [`Reserved`].
    fn fetched(&self, py: Python<'_>) -> PyResult<Future> {
        let subscriber = self.open()?;
        self.reservation(
            py,
            async move { subscriber.fetched().await },
            Version::Fetched,
        )
    }

    /// Waits until such a pull would find a version, and gives that.
    fn available(
        &self,
        py: Python<'_>,
        next: bool,
        version: Option<u64>,
        timeout: Option<f64>,
    ) -> PyResult<Future> {
        let available = self.pull(next, version, timeout)?.available();
        Future::spawn(py, available, |_, version| Ok(version))
    }

    fn keeps_tensors(&self) -> bool {
        !self.kept.lock().is_empty()
    }

    /// Releases the tensors of the last pull.
    fn let_go(&self, py: Python<'_>) -> PyResult<Future> {
        let kept = std::mem::take(&mut *self.kept.lock());
        drop(kept);

        let subscriber = self.subscriber.lock().clone();
        let unbind = async move {
            match subscriber {
                Some(subscriber) => subscriber.unbind().await,
                None => Ok(()),
            }
        };
        Future::spawn(py, unbind, none)
    }

    fn version(&self) -> PyResult<Option<u64>> {
        Ok(self.open()?.version())
    }

    fn close(&self) {
        let _dropped_unlocked = self.subscriber.lock().take();
    }
}

impl Subscriber {
    fn open(&self) -> PyResult<store::Subscriber> {
        self.subscriber.lock().clone().ok_or_else(closed)
    }

    fn pull(
        &self,
        next: bool,
        version: Option<u64>,
        timeout: Option<f64>,
    ) -> PyResult<store::Pull> {
        select(self.open()?.pull(), next, version, timeout)
    }

    fn reservation<T: Send + 'static>(
        &self,
        py: Python<'_>,
        finding: impl std::future::Future<Output = Result<T, Error>> + Send + 'static,
        as_version: fn(T) -> Version,
    ) -> PyResult<Future> {
        let subscriber = self.open()?;
        let kept = self.kept.clone();

        Future::spawn(py, finding, move |_, found| {
            let reservation = Reservation {
                version: as_version(found),
                subscriber,
                kept,
            };
            Ok(Reserved(Mutex::new(Some(reservation))))
        })
    }
}

fn select(
    mut pull: store::Pull,
    next: bool,
    version: Option<u64>,
    timeout: Option<f64>,
) -> PyResult<store::Pull> {
    if let Some(limit) = seconds(timeout)? {
        pull = pull.timeout(limit);
    }

    Ok(match version {
        Some(version) => pull.version(version),
        None if next => pull.next(),
        None => pull,
    })
}

/// A version that is ready to be written to the weights.
enum Version {
    Reserved(store::Reserved),
    Fetched(store::Fetched),
}

impl Version {
    /// Its number, and its trainer's.
    fn numbers(&self) -> (u64, u64) {
        match self {
            Self::Reserved(reserved) => (reserved.version(), reserved.trainer()),
            Self::Fetched(fetched) => (fetched.pulled().version(), fetched.pulled().trainer()),
        }
    }

    async fn write_to(self, tensors: &StateDict) -> Result<Pulled, Error> {
        match self {
            Self::Reserved(reserved) => reserved.read_into(tensors).await,
            Self::Fetched(fetched) => {
                let pulled = fetched.pulled().clone();
                fetched.apply_into(tensors).await.map(|_| pulled)
            }
        }
    }
}

struct Reservation {
    version: Version,
    subscriber: store::Subscriber,
    kept: Kept,
}

/// A pull or an apply that has its version, and has written nothing. It is empty once it is used or
/// given up.
#[pyclass(frozen, module = "actix_mesh._native")]
pub(super) struct Reserved(Mutex<Option<Reservation>>);

#[pymethods]
impl Reserved {
    /// Its number, and its trainer's.
    fn version(&self) -> PyResult<(u64, u64)> {
        match &*self.0.lock() {
            Some(reservation) => Ok(reservation.version.numbers()),
            None => Err(closed()),
        }
    }

    /// Gives the reservation anew, with each tensor's names, dtype and shape.
    fn describe(&self, py: Python<'_>) -> PyResult<Future> {
        let reservation = self.0.lock().take().ok_or_else(closed)?;

        let describe = async move {
            let Version::Reserved(reserved) = &reservation.version else {
                return Err(Error::Invalid("describe a version before its fetch".into()));
            };
            let tensors = reserved.describe().await?;
            Ok((reservation, tensors))
        };

        Future::spawn(py, describe, |_, (reservation, tensors)| {
            let described: PyResult<Vec<_>> = tensors.into_iter().map(described).collect();
            Ok((Self(Mutex::new(Some(reservation))), described?))
        })
    }

    /// Brings a version from `reserve_for_fetch` into the subscriber's copy.
    fn fetch(&self, py: Python<'_>) -> PyResult<Future> {
        let reservation = self.0.lock().take().ok_or_else(closed)?;
        let Version::Reserved(reserved) = reservation.version else {
            return Err(closed());
        };

        Future::spawn(py, reserved.read(), |py, pulled| report(py, &pulled))
    }

    /// Gives the pull's report, and what the ranks have attached.
    #[pyo3(signature = (views, progress = None))]
    fn read_into(
        &self,
        py: Python<'_>,
        views: Views<'_>,
        progress: Option<&Progress>,
    ) -> PyResult<Future> {
        let Reservation {
            version,
            subscriber,
            kept,
        } = self.0.lock().take().ok_or_else(closed)?;

        let version = match (version, progress) {
            (Version::Reserved(pull), Some(progress)) => {
                Version::Reserved(pull.progress(&progress.0))
            }
            (version, _) => version,
        };

        // A kept tensor has the registrations that a new view of the same memory lacks.
        let mut tensors = state_dict(views);
        for (name, tensor) in &mut tensors {
            let old = kept.lock().get(name).cloned();
            if let Some(old) = old
                && old.is_same_view(tensor)
            {
                old.region().set_stream(tensor.region().stream());
                *tensor = old;
            }
        }

        let filling = Filling::of(tensors.values());
        let read = async move {
            let pulled = version.write_to(&tensors).await;

            let by_verbs = |pulled: &Pulled| pulled.transports().contains(&Transport::Verbs);
            let is_worth_keeping = subscriber.is_relaying() || pulled.as_ref().is_ok_and(by_verbs);
            if !is_worth_keeping {
                tensors.clear();
            }
            let _dropped_unlocked = std::mem::replace(&mut *kept.lock(), tensors);

            pulled.map_err(explain)
        };

        Future::spawn(py, filling.during(read), |py, pulled| {
            Ok((report(py, &pulled)?, pulled.attachments().to_vec()))
        })
    }

    fn give_up(&self) {
        let _dropped_unlocked = self.0.lock().take();
    }
}

fn explain(error: Error) -> Explained {
    match error {
        Error::MissingKey(name) => Explained::Missing(format!(
            "the trainer publishes no {:?}, and its nearest names are {:?}; give rename= on either \
             side to match them, or to leave this one out",
            *name,
            name.nearest()
        )),
        other => Explained::Other(other),
    }
}

/// The fields of Python's `Pulled`.
fn report(py: Python<'_>, pulled: &Pulled) -> PyResult<Py<PyDict>> {
    let transports: Vec<_> = pulled
        .transports()
        .iter()
        .map(|transport| transport.name())
        .collect();

    let paths = pulled
        .paths()
        .iter()
        .map(|(path, bytes)| (path.name(), bytes));

    let report = PyDict::new(py);
    report.set_item("version", pulled.version())?;
    report.set_item("trainer", pulled.trainer())?;
    report.set_item("bytes", pulled.bytes())?;
    report.set_item("relayed_bytes", pulled.relayed_bytes())?;
    report.set_item("is_delta", pulled.is_delta())?;
    report.set_item("retries", pulled.retries())?;
    report.set_item("seconds", pulled.duration().as_secs_f64())?;
    report.set_item("transports", transports)?;
    report.set_item("paths", BTreeMap::from_iter(paths))?;
    report.set_item("untaken", pulled.untaken())?;
    Ok(report.unbind())
}
