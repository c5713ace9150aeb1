//! Starts one Python actor on each proc of a mesh. If any fails, the others are stopped again.

use std::time::Duration;

use actix_mesh::{ActorId, Proc, ProcId, RemoteAddr};
use futures_util::{
    StreamExt,
    future::{join, join_all},
    stream::FuturesUnordered,
};
use pyo3::prelude::*;
use tokio::{sync::oneshot, time::timeout};

use super::error::CallError;
use crate::{
    background::background,
    convert::none,
    future::Future as PyFuture,
    hosting::{HOST, Host, PythonActor, StartActor, Unbuilt},
    pickle,
    process::proc,
    procs::Procs,
};

/// How long a failed spawn waits for the other constructors before it logs the failure.
const QUIET_WAIT: Duration = Duration::from_secs(2);
/// How much longer it waits, so that the name is free when it raises. It can't wait for ever,
/// since those constructors may be waiting for the one that failed.
const LAST_WAIT: Duration = Duration::from_secs(60);

type Started = Result<RemoteAddr<PythonActor>, CallError>;

#[pyfunction]
pub(super) fn spawn_actors(
    py: Python<'_>,
    procs: &Procs,
    name: &str,
    recipe: &Bound<'_, PyAny>,
) -> PyResult<PyFuture> {
    let procs = procs.mesh(py)?;
    let proc = proc(py)?;
    let recipe = pickle::dumps(recipe)?;
    let background = background(py)?;

    let starts = FuturesUnordered::new();
    for (rank, &target) in procs.values().iter().enumerate() {
        let request = StartActor {
            name: name.to_owned(),
            rank,
            recipe: recipe.clone(),
        };
        starts.push(start_one(proc, target, request));
    }

    // This is a task of its own, so that it still cleans up after the future is cancelled.
    let (report, reported) = oneshot::channel();
    background.spawn(all_or_none(starts, report));

    let spawned = async {
        match reported.await {
            Ok(outcome) => outcome,
            Err(lost) => Err(CallError::Refused(lost.to_string())),
        }
    };
    Ok(PyFuture::watch(spawned, none))
}

/// Sends the request now. The future gives the actor, once it is built.
fn start_one(
    proc: &Proc,
    target: ProcId,
    request: StartActor,
) -> impl Future<Output = Started> + use<> {
    let actor = proc.addr(ActorId::new(target, &request.name));
    let host = proc.addr::<Host>(ActorId::new(target, HOST));
    let reply = host.send(request);

    async move {
        match reply.await {
            Ok(Ok(())) => Ok(actor),
            Ok(Err(Unbuilt::Raised(raised))) => Err(CallError::Raised(raised)),
            Ok(Err(Unbuilt::Refused(reason))) => {
                Err(CallError::Refused(format!("on {target}: {reason}")))
            }
            Err(error) => Err(CallError::Send {
                error,
                endpoint: "__init__".into(),
            }),
        }
    }
}

/// Waits for all the actors or for the first failure, and reports which it was.
async fn all_or_none(
    mut starts: FuturesUnordered<impl Future<Output = Started> + Send + 'static>,
    report: oneshot::Sender<Result<(), CallError>>,
) {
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
        let stop_built = join_all(built.iter().map(RemoteAddr::stop));
        let stop_late = starts.for_each_concurrent(None, |started| async {
            if let Ok(actor) = started {
                actor.stop().await;
            }
        });
        let mut stopped = tokio::spawn(join(stop_built, stop_late));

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
}
