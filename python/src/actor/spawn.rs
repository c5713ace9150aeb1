//! Starts one Python actor on each proc of a mesh. If any fails, the others are stopped again.

use std::{sync::Arc, time::Duration};

use actix_mesh::RemoteAddr;
use futures_util::{
    FutureExt, StreamExt,
    future::{join, join_all},
    stream::FuturesUnordered,
};
use pyo3::prelude::*;
use tokio::{sync::oneshot, time::timeout};

use super::{
    error::CallError,
    members::Actors,
    places::Answers,
    recipes::{Recipe, Recipes},
};
use crate::{
    background::background, convert::none, future::Future as PyFuture, hosting::PythonActor,
    pickle, process::proc,
};

/// How long a failed spawn waits for the other constructors before it logs the failure.
const QUIET_WAIT: Duration = Duration::from_secs(2);
/// How much longer it waits, so that the name is free when it raises. It can't wait for ever,
/// since those constructors may be waiting for the one that failed.
const LAST_WAIT: Duration = Duration::from_secs(60);

type Started = Result<RemoteAddr<PythonActor>, CallError>;

/// `keep_in` is empty, or has each rank's list of recipes.
#[pyfunction]
pub(super) fn spawn_actors(
    py: Python<'_>,
    actors: &Actors,
    recipe: &Bound<'_, PyAny>,
    keep_in: Vec<PyRef<'_, Recipes>>,
) -> PyResult<PyFuture> {
    let members = actors.members(py)?;
    let proc = proc(py)?;
    let pickled = pickle::dumps(recipe)?;
    let background = background(py)?;
    let answers = Answers::new(members.addrs().len());

    let starts = FuturesUnordered::new();
    let mut recipes = Vec::new();
    for (rank, actor) in members.addrs().iter().enumerate() {
        let recipe = Arc::new(Recipe {
            places: members.places.clone(),
            rank,
            pickled: pickled.clone(),
        });

        let answers = answers.clone();
        let start = recipe.start(proc, actor.id().proc());
        starts.push(start.inspect(move |_| answers.note(rank)));

        if let Some(list) = keep_in.get(rank) {
            recipes.push((Recipes::clone(list), recipe, actor.clone()));
        }
    }
    let keep_recipes = move || {
        for (index, (list, recipe, actor)) in recipes.iter().enumerate() {
            if let Err(replaced) = list.keep(recipe, actor) {
                for (list, ..) in &recipes[..index] {
                    list.forget(recipe.places.name());
                }
                return Err(replaced);
            }
        }
        Ok(())
    };

    // This is a task of its own, so that it still cleans up after the future is cancelled.
    let (report, reported) = oneshot::channel();
    background.spawn(all_or_none(starts, keep_recipes, report));

    let spawned = async {
        match reported.await {
            Ok(outcome) => outcome,
            Err(lost) => Err(CallError::Refused(lost.to_string())),
        }
    };
    let awaited = move || members.places.awaited("__init__", answers.missing());
    Ok(PyFuture::watch(spawned, none).awaiting(awaited))
}

/// Waits for all the actors or for the first failure, and reports which it was.
async fn all_or_none(
    mut starts: FuturesUnordered<impl Future<Output = Started> + Send + 'static>,
    on_all_built: impl FnOnce() -> Result<(), CallError>,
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
    let is_cancelled = report.is_closed();
    let outcome = match outcome {
        Ok(()) if !is_cancelled => on_all_built(),
        outcome => outcome,
    };

    // A spawn that was cancelled leaves no actors either.
    if outcome.is_err() || is_cancelled {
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
