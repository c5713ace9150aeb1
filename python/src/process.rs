//! The one proc of a Python process: what it is made of, and its start and end.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use actix_mesh::{BoxError, Plugin, Proc, ProcBuilder, plugin::setting};
use actix_mesh_runtime::ForkGuard;
use parking_lot::Mutex;
use pyo3::{exceptions::PyValueError, prelude::*};
use tokio::runtime::Runtime;
use tracing::level_filters::LevelFilter;

use crate::{
    actor,
    error::{OrRaise, exception},
    future::{Future, block_on},
};

/// Children look for modules where their owner does, and that includes this package.
const BOOTSTRAP: &str = "import os, sys; sys.path[:] = os.environ.pop('ACTIX_MESH_SYS_PATH').split(os.pathsep); \
                         from actix_mesh._child import main; main()";

/// A value that lasts as long as its process. A fork starts without one, and leaves its parent's alone.
pub(crate) struct PerProcess<T: 'static>(Mutex<Option<(ForkGuard, &'static T)>>);

impl<T> PerProcess<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(None))
    }

    pub fn get(&self) -> Option<&'static T> {
        self.0
            .lock()
            .filter(|(fork_guard, _)| !fork_guard.is_forked())
            .map(|(_, value)| value)
    }

    pub fn set(&self, value: T) -> &'static T {
        let value = Box::leak(Box::new(value));
        *self.0.lock() = Some((ForkGuard::new(), value));
        value
    }

    fn take(&self) -> Option<&'static T> {
        self.0
            .lock()
            .take()
            .filter(|(fork_guard, _)| !fork_guard.is_forked())
            .map(|(_, value)| value)
    }

    /// The GIL is what keeps two threads from both running `create`.
    pub fn get_or_init(&self, _: Python<'_>, create: impl FnOnce() -> T) -> &'static T {
        self.get().unwrap_or_else(|| self.set(create()))
    }
}

static PROC: PerProcess<Proc> = PerProcess::new();
static JOINING: PerProcess<AtomicBool> = PerProcess::new();
static BACKGROUND: PerProcess<Runtime> = PerProcess::new();

/// Makes a proc the process's own before any peer can reach it, whether it was started, spawned or joined.
struct Adopt;

impl Plugin for Adopt {
    async fn start(&self, proc: Proc) -> Result<(), BoxError> {
        PROC.set(proc);
        Ok(())
    }
}

/// Describes every Python proc. Plugins and Rust actor types go here, ahead of `Adopt`.
fn builder(py: Python<'_>) -> PyResult<ProcBuilder> {
    start_logging()?;
    let interpreter: std::ffi::OsString = py.import("sys")?.getattr("executable")?.extract()?;
    let builder = Proc::builder()
        .command(interpreter, ["-u", "-c", BOOTSTRAP])
        .actor::<actix_tensor_store::Volume>();
    Ok(builder
        .plugin(actix_rdma::Rdma::default())
        .plugin(actor::Hosting)
        .plugin(Adopt))
}

/// Python's names for the levels work too.
fn parse_level(text: &str) -> Option<LevelFilter> {
    match text.to_lowercase().as_str() {
        "warning" => Some(LevelFilter::WARN),
        "critical" | "fatal" => Some(LevelFilter::ERROR),
        other => other.parse().ok(),
    }
}

/// Logs go straight to stderr, since Python's `logging` would need the GIL.
pub(crate) fn start_logging() -> PyResult<()> {
    let level = setting(
        "ACTIX_MESH_LOG",
        "off, error, warn, info, debug or trace",
        parse_level,
    );
    let level = level
        .map_err(|error| PyValueError::new_err(error.to_string()))?
        .unwrap_or(LevelFilter::WARN);
    let _already_set = tracing_subscriber::fmt()
        .with_max_level(level)
        .with_writer(std::io::stderr)
        .try_init();
    Ok(())
}

/// This process's proc, which the first use starts.
pub(crate) fn proc(py: Python<'_>) -> PyResult<&'static Proc> {
    if let Some(proc) = PROC.get() {
        return Ok(proc);
    }
    if is_joining() {
        return Err(exception(
            py,
            "MeshError",
            "this process is still joining its launcher's mesh; wait for join()",
        ));
    }
    // The GIL is kept for this moment, so that no other thread starts a second proc.
    let proc = block_on(builder(py)?.start()).or_raise(py)?;
    keep_until_exit(py, proc)
}

/// This process's proc, if it has been started.
pub(crate) fn started() -> Option<&'static Proc> {
    PROC.get()
}

fn is_joining() -> bool {
    JOINING.get().is_some_and(|joining| joining.load(SeqCst))
}

fn keep_until_exit(py: Python<'_>, proc: Proc) -> PyResult<&'static Proc> {
    let proc = PROC.set(proc);
    py.import("actix_mesh._exit")?
        .call_method0("stop_at_exit")?;
    Ok(proc)
}

/// Drives futures that no Python thread is waiting on. It has one thread, started on first use.
pub(crate) fn background(py: Python<'_>) -> &'static Runtime {
    BACKGROUND.get_or_init(py, || {
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        runtime
            .worker_threads(1)
            .thread_name("mesh-python")
            .enable_all()
            .build()
            .expect("can't start a thread")
    })
}

/// Leaves the process without a proc if a join ends, by failure or cancellation, while its flag is still set.
struct JoinAttempt(&'static AtomicBool);

impl Drop for JoinAttempt {
    fn drop(&mut self) {
        if self.0.load(SeqCst) {
            let _stopping = PROC.take().map(Proc::stop);
            self.0.store(false, SeqCst);
        }
    }
}

/// Joins a launcher's ranks. The result is the mesh's dimensions, its procs, and this one's rank.
#[pyfunction]
fn join(py: Python<'_>) -> PyResult<Future> {
    if PROC.get().is_some() || is_joining() {
        let reason =
            "this process has a proc already; call join() once, before any other use of actix_mesh";
        return Err(exception(py, "SpawnError", reason));
    }
    let builder = builder(py)?;
    py.import("actix_mesh._exit")?
        .call_method0("stop_at_exit")?;
    let attempt = JoinAttempt(JOINING.set(AtomicBool::new(true)));
    let joined = async move {
        let joined = builder
            .join()
            .await
            .map(|(proc, world)| (PROC.set(proc), world).1);
        attempt.0.store(joined.is_err(), SeqCst);
        drop(attempt);
        joined
    };
    Ok(Future::spawn(py, joined, |_, world| {
        let dimensions: Vec<_> = world
            .shape()
            .dimensions()
            .map(|(name, size)| (name.to_owned(), size))
            .collect();
        Ok((dimensions, crate::procs::printed(&world), world.own_rank()))
    }))
}

/// In a spawned child, serves until the proc stops, and gives the exit status. Elsewhere it gives `None`.
#[pyfunction]
fn serve_as_child(py: Python<'_>) -> PyResult<Option<i32>> {
    let builder = builder(py)?;
    Ok(py.detach(|| builder.serve_if_child()))
}

/// Stops this process's proc in good order, if it has one.
#[pyfunction]
fn stop_own_proc() -> Future {
    let stopping = PROC.get().map(Proc::stop);
    Future::after(futures_util::future::OptionFuture::from(stopping))
}

#[pyfunction]
fn own_proc_id(py: Python<'_>) -> PyResult<String> {
    Ok(proc(py)?.id().to_string())
}

#[pyfunction]
fn proc_stats(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    counters(py, &proc(py)?.stats())
}

/// A struct of counters as a dict.
pub(crate) fn counters<'py>(
    py: Python<'py>,
    stats: &impl serde::Serialize,
) -> PyResult<Bound<'py, PyAny>> {
    py.import("json")?
        .call_method1("loads", (json(py, stats)?,))
}

pub(crate) fn json(py: Python<'_>, value: &impl serde::Serialize) -> PyResult<String> {
    serde_json::to_string(value).map_err(|error| exception(py, "MeshError", error))
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(join, module)?)?;
    module.add_function(wrap_pyfunction!(serve_as_child, module)?)?;
    module.add_function(wrap_pyfunction!(stop_own_proc, module)?)?;
    module.add_function(wrap_pyfunction!(own_proc_id, module)?)?;
    module.add_function(wrap_pyfunction!(proc_stats, module)?)
}
