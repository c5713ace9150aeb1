//! What a proc's actors were built from, so that the proc's replacement can have them too.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use actix_mesh::{ActorId, Cause, Proc, ProcId, RemoteAddr, SendError};
use bytes::Bytes;
use parking_lot::Mutex;
use pyo3::prelude::*;

use super::{
    error::CallError,
    places::{Place, Places},
};
use crate::{
    convert::parse_id,
    future::Future as PyFuture,
    hosting::{HOST, Host, PythonActor, SetTorchrunEnv, StartActor, Unbuilt},
    process::proc,
};

/// How to build one actor.
pub(super) struct Recipe {
    pub places: Arc<Places>,
    pub rank: usize,
    /// All ranks share these bytes.
    pub pickled: Bytes,
}

impl Recipe {
    /// Sends the request now. The future gives the actor, once it is built.
    pub fn start(
        &self,
        proc: &Proc,
        target: ProcId,
    ) -> impl Future<Output = Result<RemoteAddr<PythonActor>, CallError>> + use<> {
        let name = self.places.name();
        let place = self.places.get(self.rank);
        let actor = proc.addr(ActorId::new(target, name));

        let host = proc.addr::<Host>(ActorId::new(target, HOST));
        let reply = host.send(StartActor {
            name: name.to_owned(),
            rank: self.rank,
            recipe: self.pickled.clone(),
        });

        async move {
            match reply.await {
                Ok(Ok(())) => Ok(actor),
                Ok(Err(Unbuilt::Raised(raised))) => Err(CallError::Raised(raised)),
                Ok(Err(Unbuilt::Refused(reason))) => Err(refusal(&actor, place, &reason)),
                Err(error) => Err(CallError::Send {
                    error,
                    actor: actor.id().clone(),
                    endpoint: "__init__".to_owned(),
                    place,
                }),
            }
        }
    }
}

/// Puts torchrun's variables into a proc's `os.environ`.
pub(super) async fn set_variables(
    proc: &Proc,
    target: ProcId,
    place: Option<Place>,
    variables: BTreeMap<String, String>,
) -> Result<(), CallError> {
    let host = proc.addr::<Host>(ActorId::new(target, HOST));

    match host.send(SetTorchrunEnv { variables }).await {
        Ok(set) => set.map_err(|reason| CallError::Refused(format!("on {target}: {reason}"))),
        Err(error) => Err(undelivered_variables(error, place)),
    }
}

pub(super) fn undelivered_variables(error: SendError, place: Option<Place>) -> CallError {
    CallError::Send {
        actor: error.actor().clone(),
        error,
        endpoint: "set_torchrun_env".to_owned(),
        place,
    }
}

fn refusal(actor: &RemoteAddr<PythonActor>, place: Option<Place>, reason: &str) -> CallError {
    let place = place.map_or(String::new(), |place| format!(" at {place}"));
    let name = actor.id().name();
    let proc = actor.id().proc();
    CallError::Refused(format!("actor {name:?}{place} on {proc}: {reason}"))
}

#[derive(Default)]
struct List {
    recipes: Vec<Arc<Recipe>>,
    /// What the rank was last given by `set_torchrun_env`.
    torchrun_env: Option<BTreeMap<String, String>>,
    /// The last proc that they were built again on.
    replacement: Option<ProcId>,
}

/// The recipes of the actors that this process has spawned on one rank, oldest first. An actor that
/// anyone stops leaves the list, and one that ends with its proc stays.
#[pyclass(frozen, module = "actix_mesh._native")]
#[derive(Clone, Default)]
pub(super) struct Recipes(Arc<Mutex<List>>);

impl Recipes {
    /// It fails if the actor's proc has a replacement by now, which lacks the actor. It must be
    /// called within a tokio runtime.
    pub fn keep(
        &self,
        recipe: &Arc<Recipe>,
        actor: &RemoteAddr<PythonActor>,
    ) -> Result<(), CallError> {
        let mut list = self.0.lock();
        if list.replacement.is_some_and(|new| new != actor.id().proc()) {
            let reason = "its proc was replaced before the spawn was done; spawn it again";
            return Err(refusal(actor, recipe.places.get(recipe.rank), reason));
        }

        // The news that an earlier actor of this name has stopped may still be on its way.
        let name = recipe.places.name();
        list.recipes.retain(|kept| kept.places.name() != name);

        list.recipes.push(recipe.clone());
        self.forget_when_stopped(recipe, actor);
        Ok(())
    }

    pub fn keep_torchrun_env(&self, variables: BTreeMap<String, String>) {
        self.0.lock().torchrun_env = Some(variables);
    }

    fn forget_when_stopped(&self, recipe: &Arc<Recipe>, actor: &RemoteAddr<PythonActor>) {
        let list = Arc::downgrade(&self.0);
        let recipe = Arc::downgrade(recipe);
        let ended = actor.ended();

        tokio::spawn(async move {
            if ended.await == Cause::Stopped
                && let Some(list) = list.upgrade()
            {
                list.lock()
                    .recipes
                    .retain(|kept| !Weak::ptr_eq(&Arc::downgrade(kept), &recipe));
            }
        });
    }
}

#[pymethods]
impl Recipes {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn names(&self) -> Vec<String> {
        let recipes = &self.0.lock().recipes;
        Vec::from_iter(recipes.iter().map(|kept| kept.places.name().to_owned()))
    }

    pub fn forget(&self, name: &str) {
        let recipes = &mut self.0.lock().recipes;
        recipes.retain(|kept| kept.places.name() != name);
    }

    /// Gives `target` torchrun's variables, then builds the actors one after another, and gives
    /// their names.
    fn build_on(&self, py: Python<'_>, target: &str) -> PyResult<PyFuture> {
        let proc = proc(py)?;
        let target = parse_id(target)?;
        let (torchrun_env, recipes) = {
            let mut list = self.0.lock();
            list.replacement = Some(target);
            (list.torchrun_env.clone(), list.recipes.clone())
        };
        let this = self.clone();

        let built = async move {
            if let Some(variables) = torchrun_env {
                set_variables(proc, target, None, variables).await?;
            }

            let mut names = Vec::new();
            for recipe in recipes {
                let actor = recipe.start(proc, target).await?;
                this.forget_when_stopped(&recipe, &actor);
                names.push(recipe.places.name().to_owned());
            }
            Ok::<_, CallError>(names)
        };
        PyFuture::spawn(py, built, |_, names| Ok(names))
    }
}
