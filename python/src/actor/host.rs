//! Starts Python actors: the actor on every proc that takes the orders, and the side that gives them.

use std::time::Duration;

use actix::{Actor, Context, Handler, Message, ResponseFuture};
use actix_mesh::{ActorId, BoxError, Plugin, Proc, RemoteAddr, remote};
use bytes::Bytes;
use futures_util::{
    FutureExt, StreamExt,
    future::{OptionFuture, join, join_all},
    stream::FuturesUnordered,
};
use parking_lot::Mutex;
use pyo3::prelude::*;
use serde::{Deserialize, Serialize};
use tokio::{runtime, sync::oneshot, time::timeout};

use super::{CallError, Description, Raised, mailbox};
use crate::{callback::call, future::Future, pickle, process::proc, procs::Procs};

const HOST: &str = "$python";
/// How long a failed spawn waits for the other constructors before it logs the failure.
const QUIET_WAIT: Duration = Duration::from_secs(2);
/// How much longer it waits, so that the name is free when it raises. They may be waiting for the one that failed.
const LAST_WAIT: Duration = Duration::from_secs(60);

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<(), Unbuilt>")]
struct StartActor {
    name: String,
    rank: usize,
    /// Pickled: all else that the actor is built from.
    recipe: Bytes,
}

#[derive(Serialize, Deserialize)]
enum Unbuilt {
    Raised(Box<Raised>),
    Refused(String),
}

/// The plugin that lets a proc host Python actors.
pub(crate) struct Hosting;

impl Plugin for Hosting {
    async fn start(&self, proc: Proc) -> Result<(), BoxError> {
        proc.export(HOST, Host(proc.clone()).start())?;
        Ok(())
    }
}

struct Host(Proc);

impl Actor for Host {
    type Context = Context<Self>;
}

impl Handler<StartActor> for Host {
    type Result = ResponseFuture<Result<(), Unbuilt>>;

    fn handle(&mut self, start: StartActor, _: &mut Context<Self>) -> Self::Result {
        let (report, built) = oneshot::channel();
        let StartActor { name, rank, recipe } = start;
        let order = Order {
            proc: self.0.clone(),
            io: runtime::Handle::current(),
            name,
            rank,
            recipe: recipe.into(),
            report: Mutex::new(Some(report)),
        };
        // This is the I/O thread, which must not wait for the GIL.
        let handed_over = tokio::task::spawn_blocking(move || {
            let start = |py: Python<'_>| {
                call(
                    &py.import("actix_mesh._serving")?.getattr("start")?,
                    (order,),
                )
                .map(drop)
            };
            Python::try_attach(|py| start(py).map_err(|error| error.to_string()))
        });
        Box::pin(async {
            if let Ok(Some(Err(reason))) = handed_over.await {
                return Err(Unbuilt::Refused(reason));
            }
            built
                .await
                .unwrap_or_else(|_| Err(Unbuilt::Refused("its interpreter is exiting".to_owned())))
        })
    }
}

remote!(Host: StartActor);

/// An actor that this proc has been asked to start.
#[pyclass(frozen, module = "actix_mesh._native")]
pub(super) struct Order {
    proc: Proc,
    io: runtime::Handle,
    #[pyo3(get)]
    name: String,
    #[pyo3(get)]
    rank: usize,
    recipe: Mutex<Bytes>,
    report: Mutex<Option<oneshot::Sender<Result<(), Unbuilt>>>>,
}

impl Order {
    fn report(&self, outcome: Result<(), Unbuilt>) {
        let _nobody_waits = self.report.lock().take().map(|report| report.send(outcome));
    }
}

#[pymethods]
impl Order {
    fn take_recipe<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let recipe = std::mem::take(&mut *self.recipe.lock());
        pickle::loads(py, &recipe)
    }

    /// Gives this thread the actor's mailbox. If that fails, the spawner is told why.
    fn open_mailbox(&self) -> bool {
        let opened = mailbox::open(&self.proc, &self.name, self.io.clone());
        opened
            .map_err(|error| self.report(Err(Unbuilt::Refused(error.to_string()))))
            .is_ok()
    }

    fn succeed(&self) {
        self.report(Ok(()));
    }

    fn fail(&self, error: Description) {
        self.report(Err(Unbuilt::Raised(error.into())));
    }
}

/// Starts one actor on each proc. If any fails, the others are stopped again.
#[pyfunction]
pub(super) fn spawn_actors(
    py: Python<'_>,
    procs: &Procs,
    name: &str,
    recipe: &Bound<'_, PyAny>,
) -> PyResult<Future> {
    let (procs, proc, recipe) = (procs.mesh(py)?, proc(py)?, pickle::dumps(recipe)?);
    let starts = procs.values().iter().enumerate().map(|(rank, &id)| {
        let host = proc.addr::<Host>(ActorId::new(id, HOST));
        let request = host.send(StartActor {
            name: name.to_owned(),
            rank,
            recipe: recipe.clone(),
        });
        let actor = proc.addr::<mailbox::PythonActor>(ActorId::new(id, name));
        async move {
            match request.await? {
                Ok(()) => Ok(Ok(actor)),
                Err(Unbuilt::Raised(raised)) => Ok(Err(CallError::Raised(raised))),
                Err(Unbuilt::Refused(reason)) => {
                    Ok(Err(CallError::Refused(format!("on {id}: {reason}"))))
                }
            }
        }
    });
    let flatten = |start: Result<_, _>| {
        start.unwrap_or_else(|error| Err(CallError::Send(error, "__init__".into())))
    };
    let mut starts: FuturesUnordered<_> = starts.map(|start| start.map(flatten)).collect();
    let (report, spawned) = oneshot::channel();
    crate::process::background(py).spawn(async move {
        let mut built = Vec::new();
        let outcome = loop {
            match starts.next().await {
                Some(Ok(actor)) => built.push(actor),
                Some(Err(failure)) => break Err(failure),
                None => break Ok(()),
            }
        };
        // A spawn that was cancelled leaves no actors either.
        if outcome.is_err() || report.is_closed() {
            let stop_late = |start: Result<RemoteAddr<_>, _>| {
                OptionFuture::from(start.ok().map(|actor| actor.stop())).map(drop)
            };
            let stops = join(
                join_all(built.iter().map(RemoteAddr::stop)),
                starts.for_each_concurrent(None, stop_late),
            );
            let mut stopped = tokio::spawn(stops);
            if timeout(QUIET_WAIT, &mut stopped).await.is_err()
                && let Err(failure) = &outcome
            {
                tracing::warn!(
                    "a spawn has failed, and is waiting for its other actors to stop: {failure}"
                );
                let _goes_on = timeout(LAST_WAIT, stopped).await;
            }
        }
        let _cancelled = report.send(outcome);
    });
    let spawned = async {
        spawned
            .await
            .unwrap_or_else(|lost| Err(CallError::Refused(lost.to_string())))
    };
    Ok(Future::watch(spawned, |py, ()| Ok(py.None())))
}
