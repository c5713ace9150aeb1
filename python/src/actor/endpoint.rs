//! Calls of endpoints: to one actor, or to all of a mesh.

use std::sync::Arc;

use actix_mesh::{Fault, SendError};
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, future::join_all, stream::FuturesUnordered};
use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    prelude::*,
    types::{PyBytes, PyDict, PyGenericAlias, PyTuple, PyType},
};
use tokio::sync::oneshot;

use super::{
    error::CallError,
    members::{Actors, Members},
    places::Answers,
};
use crate::{
    background::background,
    callback,
    convert::none,
    error::{OrRaise, exception},
    future::Future,
    hosting::{Call, is_actor_thread},
    pickle,
};

type Reply = Result<<Call as actix::Message>::Result, SendError>;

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

    fn members(&self, py: Python<'_>) -> PyResult<Arc<Members>> {
        self.actors.get().members(py)
    }

    /// For `map_err`: it adds this endpoint's name and the actor's rank to an error.
    fn failed(
        &self,
        members: &Arc<Members>,
        index: Option<usize>,
    ) -> impl Fn(SendError) -> CallError + use<> {
        let name = self.name.clone();
        let members = members.clone();
        move |error| members.failed(&name, index, error)
    }

    /// The result of a call that was sent. Dropping the future withdraws the call, unless the
    /// endpoint has started.
    fn result_of<F: std::future::Future<Output = Reply>>(
        &self,
        members: &Arc<Members>,
        index: Option<usize>,
        request: F,
    ) -> impl std::future::Future<Output = Result<Bytes, CallError>> + use<F> {
        let failed = self.failed(members, index);
        request.map(move |reply| match reply {
            Ok(result) => result.map_err(CallError::Raised),
            Err(error) => Err(failed(error)),
        })
    }

    /// Sends `call` to every actor, for each one's index and result. The second value tells a
    /// timeout which have not answered.
    fn call_all(
        &self,
        members: &Arc<Members>,
        call: &Call,
    ) -> (
        FuturesUnordered<impl std::future::Future<Output = Answer> + use<>>,
        impl Fn() -> String + Clone + use<>,
    ) {
        let answers = Answers::new(members.addrs().len());

        let requests = FuturesUnordered::new();
        for (index, addr) in members.addrs().iter().enumerate() {
            let answers = answers.clone();
            let request = self.result_of(members, Some(index), addr.send(call.clone()));
            requests.push(request.map(move |result| {
                answers.note(index);
                (index, result)
            }));
        }

        let name = self.name.clone();
        let places = members.places.clone();
        (requests, move || places.awaited(&name, answers.missing()))
    }
}

/// An actor's index, and its result.
type Answer = (usize, Result<Bytes, CallError>);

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
        py: Python<'_>,
        args: &Bound<'_, PyTuple>,
        kwargs: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Future> {
        let members = self.members(py)?;
        let [addr] = members.addrs() else {
            return Err(PyValueError::new_err(format!(
                "call_one needs a mesh of one actor, but this has {}; \
                 slice it, or use call or choose",
                members.addrs().len()
            )));
        };

        let loads = pickle::loader(py)?;
        let request = addr.send(self.message(args, kwargs, true)?);
        let result = self.result_of(&members, Some(0), request);

        let name = self.name.clone();
        let awaited = move || members.places.awaited(&name, 0..1);
        Ok(Future::watch(result, pickled).then(loads).awaiting(awaited))
    }

    /// Calls one live actor, picked at random. A call that finds its actor gone goes to another.
    #[pyo3(signature = (*args, **kwargs))]
    fn choose(
        &self,
        py: Python<'_>,
        args: &Bound<'_, PyTuple>,
        kwargs: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Future> {
        let members = self.members(py)?;
        let loads = pickle::loader(py)?;
        let request = members.mesh.call_any(self.message(args, kwargs, true)?);
        let result = self.result_of(&members, None, request);

        let name = self.name.clone();
        let awaited = move || format!("{name}() of one of the actors {:?}", members.places.name());
        Ok(Future::watch(result, pickled).then(loads).awaiting(awaited))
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
        let members = self.members(py)?;
        let call = self.message(args, kwargs, true)?;
        // A lone call leaves no others behind when it fails, so it needs no background thread.
        let background = if members.addrs().len() > 1 {
            Some(background(py)?)
        } else {
            None
        };

        let (mut requests, awaited) = self.call_all(&members, &call);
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

        let results = Future::watch(gathered, all_pickled).awaiting(awaited);
        Ok(results.then(self.lay_out.bind(py)))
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
        let members = self.members(py)?;
        let loads = pickle::loader(py)?;
        let call = self.message(args, kwargs, true)?;
        let background = background(py)?;

        let (mut requests, awaited) = self.call_all(&members, &call);

        // One task gives the first result to the first future, the second to the second, and so on.
        let (senders, receivers): (Vec<_>, Vec<_>) =
            members.addrs().iter().map(|_| oneshot::channel()).unzip();
        let gathering = background.spawn(async move {
            for sender in senders {
                if let Some((_, result)) = requests.next().await {
                    let _unwanted = sender.send(result);
                }
            }
        });

        let mut futures = Vec::with_capacity(receivers.len());
        for receiver in receivers {
            let gathering = gathering.abort_handle();
            let result = receiver.map(|sent| sent.ok().transpose());
            let future = Future::watch(result, streamed)
                .then(loads)
                .awaiting(awaited.clone());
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
        let members = self.members(py)?;
        let call = self.message(args, kwargs, false)?;

        // Every actor is sent to, whatever happens to the others. The first error is kept.
        let mut sent = Ok(());
        let mut waiting_for_room = Vec::new();
        for addr in members.addrs() {
            match addr.try_send(call.clone()) {
                Err(error) if *error.fault() == Fault::Full && !is_actor_thread() => {
                    waiting_for_room.push(addr.post(call.clone()));
                }
                result => sent = sent.and(result),
            }
        }

        let failed = self.failed(&members, None);
        if waiting_for_room.is_empty() {
            return sent.map_err(failed).or_raise(py);
        }

        // One wait for all, so that one Ctrl-C ends it.
        let posted = join_all(waiting_for_room)
            .map(|results| results.into_iter().fold(sent, Result::and).map_err(failed));
        Future::watch(posted, none).get(py, None)?;
        Ok(())
    }

    /// To a type checker an endpoint is a method, so none catches this.
    #[pyo3(signature = (*_args, **_kwargs))]
    fn __call__(
        &self,
        _args: &Bound<'_, PyTuple>,
        _kwargs: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<()> {
        let name = &self.name;
        Err(PyTypeError::new_err(format!(
            "{name} is an endpoint of other actors; \
             use {name}.call(...), or call_one, choose, stream or broadcast"
        )))
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        match self.members(py) {
            Ok(members) => format!(
                "<endpoint {} of {} actors>",
                self.name,
                members.addrs().len()
            ),
            Err(_forked) => format!("<endpoint {}>", self.name),
        }
    }

    #[classmethod]
    fn __class_getitem__<'py>(
        class: &Bound<'py, PyType>,
        item: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        Ok(PyGenericAlias::new(class.py(), class, item)?.into_any())
    }
}
