//! Calls of endpoints: to one actor, or to all of a mesh.

use std::sync::Arc;

use actix_mesh::{ActorMesh, Fault, RemoteAddr, SendError};
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, future::join_all, stream::FuturesUnordered};
use pyo3::{
    exceptions::PyValueError,
    prelude::*,
    types::{PyBytes, PyDict, PyTuple},
};
use tokio::sync::oneshot;

use super::error::CallError;
use crate::{
    background::background,
    callback,
    convert::none,
    error::{OrRaise, exception},
    future::Future,
    hosting::{Call, PythonActor, is_actor_thread},
    pickle,
    procs::Procs,
};

type Addr = RemoteAddr<PythonActor>;
type Reply = Result<<Call as actix::Message>::Result, SendError>;

/// The actors of one name on some procs.
#[pyclass(frozen, module = "actix_mesh._native")]
pub(super) struct Actors {
    mesh: ActorMesh<PythonActor>,
    procs: Py<Procs>,
}

impl Actors {
    /// It fails in a fork.
    fn mesh(&self, py: Python<'_>) -> PyResult<&ActorMesh<PythonActor>> {
        self.procs.get().mesh(py)?;
        Ok(&self.mesh)
    }

    /// The addresses in rank order.
    fn addrs(&self, py: Python<'_>) -> PyResult<&[Addr]> {
        Ok(self.mesh(py)?.values())
    }
}

#[pymethods]
impl Actors {
    #[new]
    fn new(py: Python<'_>, procs: Py<Procs>, name: &str) -> PyResult<Self> {
        let mesh = procs.get().mesh(py)?.actors(name);
        Ok(Self { mesh, procs })
    }

    fn stop(&self, py: Python<'_>) -> PyResult<Future> {
        let stops = self.addrs(py)?.iter().map(Addr::stop);
        Ok(Future::after(join_all(stops)))
    }
}

/// One endpoint of every actor of a mesh.
#[pyclass(frozen, module = "actix_mesh.actor")]
pub(super) struct Endpoint {
    actors: Py<Actors>,
    name: Arc<str>,
    /// Makes a value mesh of a list of pickled results.
    lay_out: Py<PyAny>,
}

impl Endpoint {
    fn message(
        &self,
        args: &Bound<'_, PyTuple>,
        kwargs: Option<&Bound<'_, PyDict>>,
        wants_reply: bool,
    ) -> PyResult<Call> {
        let arguments = pickle::dumps((args, kwargs).into_pyobject(args.py())?.as_any())?;
        Ok(Call {
            endpoint: self.name.clone(),
            arguments,
            wants_reply,
        })
    }

    fn addrs(&self, py: Python<'_>) -> PyResult<&[Addr]> {
        self.actors.get().addrs(py)
    }

    /// For `map_err`: it adds this endpoint's name to an error.
    fn failed(&self) -> impl Fn(SendError) -> CallError + use<> {
        let name = self.name.clone();
        move |error| CallError::Send {
            error,
            endpoint: name.clone(),
        }
    }

    /// The result of a call that was sent. Dropping the future withdraws the call, unless the
    /// endpoint has started.
    fn result_of<F: std::future::Future<Output = Reply>>(
        &self,
        request: F,
    ) -> impl std::future::Future<Output = Result<Bytes, CallError>> + use<F> {
        let failed = self.failed();
        request.map(move |reply| match reply {
            Ok(result) => result.map_err(CallError::Raised),
            Err(error) => Err(failed(error)),
        })
    }

    fn call_with<F: std::future::Future<Output = Reply> + Send + 'static>(
        &self,
        send: impl FnOnce(Call) -> F,
        args: &Bound<'_, PyTuple>,
        kwargs: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Future> {
        let loads = pickle::loader(args.py())?;
        let call = self.message(args, kwargs, true)?;
        Ok(Future::watch(self.result_of(send(call)), pickled).then(loads))
    }
}

/// A result as Python's `bytes`. It is unpickled in a step of its own, which survives Ctrl-C.
fn pickled(py: Python<'_>, result: Bytes) -> PyResult<Py<PyBytes>> {
    Ok(PyBytes::new(py, &result).unbind())
}

fn all_pickled(py: Python<'_>, results: Vec<Bytes>) -> PyResult<Vec<Py<PyBytes>>> {
    results
        .into_iter()
        .map(|result| pickled(py, result))
        .collect()
}

/// [`pickled`] for a stream, whose result is `None` if it was cancelled.
fn streamed(py: Python<'_>, result: Option<Bytes>) -> PyResult<Py<PyBytes>> {
    let Some(result) = result else {
        let reason = "the stream was cancelled before this result";
        return Err(exception(py, "MeshError", reason));
    };
    pickled(py, result)
}

#[pymethods]
impl Endpoint {
    #[new]
    fn new(actors: Py<Actors>, name: &str, lay_out: Py<PyAny>) -> Self {
        Self {
            actors,
            name: name.into(),
            lay_out,
        }
    }

    /// Calls the only actor of a mesh of one.
    #[pyo3(signature = (*args, **kwargs))]
    fn call_one(
        &self,
        args: &Bound<'_, PyTuple>,
        kwargs: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Future> {
        match self.addrs(args.py())? {
            [addr] => self.call_with(|call| addr.send(call), args, kwargs),
            many => Err(PyValueError::new_err(format!(
                "call_one needs a mesh of one actor, but this has {}; \
                 slice it, or use call or choose",
                many.len()
            ))),
        }
    }

    /// Calls one live actor, picked at random. A call that finds its actor gone goes to another.
    #[pyo3(signature = (*args, **kwargs))]
    fn choose(
        &self,
        args: &Bound<'_, PyTuple>,
        kwargs: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Future> {
        let actors = self.actors.get().mesh(args.py())?;
        self.call_with(|call| actors.call_any(call), args, kwargs)
    }

    /// Calls every actor, for a value mesh. It fails as soon as one does, while the other calls go
    /// on.
    #[pyo3(signature = (*args, **kwargs))]
    fn call(
        &self,
        py: Python<'_>,
        args: &Bound<'_, PyTuple>,
        kwargs: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Future> {
        let addrs = self.addrs(py)?;
        let call = self.message(args, kwargs, true)?;
        // A lone call leaves no others behind when it fails, so it needs no background thread.
        let background = if addrs.len() > 1 {
            Some(background(py)?)
        } else {
            None
        };

        let mut requests = FuturesUnordered::new();
        for (rank, addr) in addrs.iter().enumerate() {
            let request = self.result_of(addr.send(call.clone()));
            requests.push(request.map(move |result| (rank, result)));
        }

        let gathered = async move {
            let mut results = vec![Bytes::new(); requests.len()];
            while let Some((rank, result)) = requests.next().await {
                match result {
                    Ok(result) => results[rank] = result,
                    Err(error) => {
                        // Dropping the other calls would withdraw them.
                        if let Some(background) = background {
                            background.spawn(requests.count());
                        }
                        return Err(error);
                    }
                }
            }
            Ok(results)
        };

        Ok(Future::watch(gathered, all_pickled).then(self.lay_out.bind(py)))
    }

    /// Calls every actor, for their results in the order in which they come. Cancelling one cancels
    /// all the rest.
    #[pyo3(signature = (*args, **kwargs))]
    fn stream(
        &self,
        py: Python<'_>,
        args: &Bound<'_, PyTuple>,
        kwargs: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Py<PyAny>> {
        let addrs = self.addrs(py)?;
        let loads = pickle::loader(py)?;
        let call = self.message(args, kwargs, true)?;
        let background = background(py)?;

        let mut requests = FuturesUnordered::new();
        for addr in addrs {
            requests.push(self.result_of(addr.send(call.clone())));
        }

        // One task gives the first result to the first future, the second to the second, and so on.
        let (senders, receivers): (Vec<_>, Vec<_>) =
            addrs.iter().map(|_| oneshot::channel()).unzip();
        let gathering = background.spawn(async move {
            for sender in senders {
                if let Some(result) = requests.next().await {
                    let _unwanted = sender.send(result);
                }
            }
        });

        let mut futures = Vec::with_capacity(receivers.len());
        for receiver in receivers {
            let gathering = gathering.abort_handle();
            let result = receiver.map(|sent| sent.ok().transpose());
            let future = Future::watch(result, streamed).then(loads);
            futures.push(future.on_cancel(move || gathering.abort()));
        }

        let stream = py.import("actix_mesh._meshes")?.getattr("Stream")?;
        Ok(callback::call(&stream, (futures,))?.unbind())
    }

    /// Sends to every actor, and wants no result. It raises for an actor that is known to be gone.
    ///
    /// If an actor is far behind, it waits for room. In an actor, where waiting could deadlock, it
    /// raises instead.
    #[pyo3(signature = (*args, **kwargs))]
    fn broadcast(
        &self,
        py: Python<'_>,
        args: &Bound<'_, PyTuple>,
        kwargs: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<()> {
        let addrs = self.addrs(py)?;
        let call = self.message(args, kwargs, false)?;

        // Every actor is sent to, whatever happens to the others. The first error is kept.
        let mut sent = Ok(());
        let mut waiting_for_room = Vec::new();
        for addr in addrs {
            match addr.try_send(call.clone()) {
                Err(error) if *error.fault() == Fault::Full && !is_actor_thread() => {
                    waiting_for_room.push(addr.post(call.clone()));
                }
                result => sent = sent.and(result),
            }
        }

        let failed = self.failed();
        if waiting_for_room.is_empty() {
            return sent.map_err(failed).or_raise(py);
        }

        // One wait for all, so that one Ctrl-C ends it.
        let posted = join_all(waiting_for_room)
            .map(|results| results.into_iter().fold(sent, Result::and).map_err(failed));
        Future::watch(posted, none).get(py, None)?;
        Ok(())
    }

    fn __repr__(&self) -> String {
        let count = self.actors.get().mesh.values().len();
        format!("<endpoint {} of {count} actors>", self.name)
    }
}
