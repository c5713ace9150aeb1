//! The Rust half of `actix_mesh.store`.

mod keyed;
mod sync;
mod tensor;

use actix_mesh::{Cause, Fault};
use actix_tensor_store::Error;
use pyo3::{
    exceptions::{PyKeyError, PyKeyboardInterrupt, PyValueError},
    prelude::*,
};
use tokio::sync::oneshot;

use crate::{
    error::{Raise, exception, forked},
    future::{Future, Value},
};

/// The controller's name. The `$` keeps users' actors from taking it.
const STORE: &str = "$store";

impl Raise for Error {
    fn raise(&self, py: Python<'_>) -> PyErr {
        let class = match self {
            Self::MissingKey(key) => return PyKeyError::new_err(key.clone()),
            Self::Mismatch { .. } | Self::Invalid(_) => {
                return PyValueError::new_err(self.to_string());
            }
            Self::NotRunning(Cause::Forked) => return forked(py),
            Self::Rdma(error) => return error.raise(py),
            Self::Send(error)
                if error.actor().name() == STORE
                    && matches!(
                        error.fault(),
                        Fault::NoSuchActor | Fault::Ended(Cause::Stopped)
                    ) =>
            {
                return exception(
                    py,
                    "StoreError",
                    "no store is running; call store.initialize() in the main process",
                );
            }
            Self::Send(error) => return error.raise(py),
            Self::Mixed(cause) => {
                let cause = cause.raise(py);
                if cause.is_instance_of::<PyKeyboardInterrupt>(py) {
                    return cause;
                }
                let error = exception(py, "MixedError", self);
                error.set_cause(py, Some(cause));
                return error;
            }
            Self::Timeout { .. } => "DeadlineError",
            Self::Full { .. } => "StoreFullError",
            Self::VersionGone(_) => "VersionGoneError",
            _ => "StoreError",
        };
        exception(py, class, self)
    }
}

/// For an `op` that writes to Python's memory. Cancelling drops it, and shows in Python only after `idle`.
fn writing<T: Send + 'static, V: Value>(
    py: Python<'_>,
    op: impl IntoFuture<Output = Result<T, Error>, IntoFuture: Send> + Send + 'static,
    idle: impl IntoFuture<Output = (), IntoFuture: Send> + Send + 'static,
    convert: impl FnOnce(Python<'_>, T) -> PyResult<V> + Send + 'static,
) -> Future {
    let (cancel, cancelled) = oneshot::channel();
    let run = async move {
        tokio::select! {
            outcome = op => outcome,
            Ok(()) = cancelled => {
                idle.await;
                Err(actix_rdma::Error::from(actix_rdma::ErrorKind::Cancelled).into())
            }
        }
    };
    Future::spawn(py, run, convert).on_cancel(move || cancel.send(()).unwrap_or_default())
}

fn none(py: Python<'_>, (): ()) -> PyResult<Py<PyAny>> {
    Ok(py.None())
}

/// Bytes, or text with a unit.
#[derive(FromPyObject)]
enum Size {
    Bytes(i128),
    Text(String),
}

fn memory_limit(limit: Option<Size>) -> PyResult<Option<usize>> {
    let bytes = |limit| match limit {
        Size::Bytes(bytes) => usize::try_from(bytes).map_err(|_| bytes.to_string()),
        Size::Text(text) => actix_mesh::plugin::parse_size(text.trim()).ok_or(format!("{text:?}")),
    };
    let refuse = |given| {
        PyValueError::new_err(format!(
            "a memory limit is bytes, or text such as \"8 GiB\", not {given}"
        ))
    };
    limit.map(bytes).transpose().map_err(refuse)
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<tensor::View>()?;
    module.add_class::<keyed::Store>()?;
    module.add_class::<sync::Publisher>()?;
    module.add_class::<sync::Subscriber>()?;
    module.add_function(wrap_pyfunction!(keyed::save_checkpoint, module)?)?;
    module.add_function(wrap_pyfunction!(keyed::load_checkpoint, module)?)
}
