//! The caller's side of Python actors.

use std::sync::Arc;

use actix_mesh::{ActorId, Fault, RemoteAddr, SendError};
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, future::join_all, stream::FuturesUnordered};
use pyo3::{
    exceptions::PyValueError,
    prelude::*,
    types::{PyBytes, PyDict, PyTuple},
};
use tokio::sync::oneshot;

use super::{Call, CallError, mailbox::PythonActor};
use crate::{
    callback,
    error::{OrRaise, exception},
    future::Future,
    pickle,
    process::{background, proc},
    procs::Procs,
};

type Addr = RemoteAddr<PythonActor>;

/// The actors of one name on some procs.
#[pyclass(frozen, module = "actix_mesh._native")]
pub(super) struct Actors {
    addrs: Vec<Addr>,
    procs: Py<Procs>,
}

impl Actors {
    fn addrs(&self, py: Python<'_>) -> PyResult<&[Addr]> {
        self.procs.get().mesh(py).map(|_| &self.addrs[..])
    }
}

#[pymethods]
impl Actors {
    #[new]
    fn new(py: Python<'_>, procs: Py<Procs>, name: &str) -> PyResult<Self> {
        let (mesh, proc) = (procs.get().mesh(py)?, proc(py)?);
        Ok(Self {
            addrs: mesh
                .values()
                .iter()
                .map(|&id| proc.addr(ActorId::new(id, name)))
                .collect(),
            procs,
        })
    }

    fn stop(&self, py: Python<'_>) -> PyResult<Future> {
        Ok(Future::after(join_all(
            self.addrs(py)?.iter().map(Addr::stop),
        )))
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

    fn failed(&self) -> impl Fn(SendError) -> CallError + use<> {
        let name = self.name.clone();
        move |error| CallError::Send(error, name.clone())
    }

    fn request(
        &self,
        addr: &Addr,
        call: Call,
    ) -> impl std::future::Future<Output = Result<Bytes, CallError>> + use<> {
        let failed = self.failed();
        addr.send(call)
            .map(move |reply| reply.map_err(failed)?.map_err(CallError::Raised))
    }

    fn call_at(
        &self,
        addr: &Addr,
        args: &Bound<'_, PyTuple>,
        kwargs: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Future> {
        let (loads, call) = (
            pickle::loader(args.py())?,
            self.message(args, kwargs, true)?,
        );
        Ok(Future::watch(self.request(addr, call), pickled).then(loads))
    }
}

fn pickled(py: Python<'_>, result: Bytes) -> PyResult<Py<PyBytes>> {
    Ok(PyBytes::new(py, &result).unbind())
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
            [addr] => self.call_at(addr, args, kwargs),
            many => Err(PyValueError::new_err(format!(
                "call_one needs a mesh of one actor, but this has {}; slice it, or use call or choose",
                many.len()
            ))),
        }
    }

    /// Calls one actor, picked at random.
    #[pyo3(signature = (*args, **kwargs))]
    fn choose(
        &self,
        args: &Bound<'_, PyTuple>,
        kwargs: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Future> {
        let addrs = self.addrs(args.py())?;
        self.call_at(&addrs[fastrand::usize(..addrs.len())], args, kwargs)
    }

    /// Calls every actor, for a value mesh. It fails as soon as one does, while the other calls go on.
    #[pyo3(signature = (*args, **kwargs))]
    fn call(
        &self,
        py: Python<'_>,
        args: &Bound<'_, PyTuple>,
        kwargs: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Future> {
        let (addrs, call) = (self.addrs(py)?, self.message(args, kwargs, true)?);
        let ranked = |(rank, addr)| {
            self.request(addr, call.clone())
                .map(move |result| (rank, result))
        };
        let mut requests: FuturesUnordered<_> = addrs.iter().enumerate().map(ranked).collect();
        let background = (addrs.len() > 1).then(|| background(py));
        let gathered = async move {
            let mut results = vec![Bytes::new(); requests.len()];
            while let Some((rank, result)) = requests.next().await {
                match result {
                    Ok(result) => results[rank] = result,
                    Err(error) => {
                        // Dropping the others would withdraw them.
                        background.map(|background| background.spawn(requests.count()));
                        return Err(error);
                    }
                }
            }
            Ok(results)
        };
        let all_pickled = |py: Python<'_>, results: Vec<Bytes>| {
            results
                .into_iter()
                .map(|result| pickled(py, result))
                .collect::<PyResult<Vec<_>>>()
        };
        Ok(Future::watch(gathered, all_pickled).then(self.lay_out.bind(py)))
    }

    /// Calls every actor, for their results in the order in which they come. Cancelling one cancels all the rest.
    #[pyo3(signature = (*args, **kwargs))]
    fn stream(
        &self,
        py: Python<'_>,
        args: &Bound<'_, PyTuple>,
        kwargs: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Py<PyAny>> {
        let (addrs, loads, call) = (
            self.addrs(py)?,
            pickle::loader(py)?,
            self.message(args, kwargs, true)?,
        );
        let mut requests: FuturesUnordered<_> = addrs
            .iter()
            .map(|addr| self.request(addr, call.clone()))
            .collect();
        let (senders, receivers): (Vec<_>, Vec<_>) =
            addrs.iter().map(|_| oneshot::channel()).unzip();
        let gathering = background(py).spawn(async move {
            for sender in senders {
                let _unwanted = requests.next().await.map(|result| sender.send(result));
            }
        });
        let watch = |result: oneshot::Receiver<_>| {
            let gathering = gathering.abort_handle();
            let convert = |py: Python<'_>, sent: Option<Bytes>| {
                pickled(
                    py,
                    sent.ok_or_else(|| {
                        exception(
                            py,
                            "MeshError",
                            "the stream was cancelled before this result",
                        )
                    })?,
                )
            };
            Future::watch(result.map(|sent| sent.ok().transpose()), convert)
                .then(loads)
                .on_cancel(move || gathering.abort())
        };
        let futures: Vec<_> = receivers.into_iter().map(watch).collect();
        Ok(callback::call(
            &py.import("actix_mesh._meshes")?.getattr("Stream")?,
            (futures,),
        )?
        .unbind())
    }

    /// Sends to every actor, and wants no result. It raises for an actor that is known to be gone.
    ///
    /// If an actor is far behind, it waits for room. In an actor, where waiting could deadlock, it raises instead.
    #[pyo3(signature = (*args, **kwargs))]
    fn broadcast(
        &self,
        py: Python<'_>,
        args: &Bound<'_, PyTuple>,
        kwargs: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<()> {
        let (addrs, call) = (self.addrs(py)?, self.message(args, kwargs, false)?);
        let mut posts = Vec::new();
        let send = |addr: &Addr| match addr.try_send(call.clone()) {
            Err(error) if *error.fault() == Fault::Full && !super::mailbox::is_open() => {
                posts.push(addr.post(call.clone()));
                Ok(())
            }
            sent => sent,
        };
        let sent = addrs.iter().map(send).fold(Ok(()), Result::and);
        if posts.is_empty() {
            return sent.map_err(self.failed()).or_raise(py);
        }
        // One wait for all, so that one Ctrl-C ends it.
        let failed = self.failed();
        let posted =
            join_all(posts).map(|posts| posts.into_iter().fold(sent, Result::and).map_err(failed));
        Future::watch(posted, |py, ()| Ok(py.None()))
            .get(py, None)
            .map(drop)
    }

    fn __repr__(&self) -> String {
        format!(
            "<endpoint {} of {} actors>",
            self.name,
            self.actors.get().addrs.len()
        )
    }
}
