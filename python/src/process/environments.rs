//! Asks a host for the variables of the procs that it is about to spawn.
//!
//! Only the host knows its cores, its search path and its settings. `_inheritance.py` has the rules.

use std::{collections::HashMap, ffi::OsString};

use actix::{Actor, Context, Handler, Message, ResponseFuture};
use actix_mesh::{ActorId, BoxError, Fault, Plugin, Proc, ProcId, remote};
use pyo3::prelude::*;
use serde::{Deserialize, Serialize};

use crate::callback::call;

const NAME: &str = "$python-environments";

pub(super) type Variables = HashMap<OsString, OsString>;

/// The arguments of `_inheritance.environments`. An error is why it gave nothing.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<Vec<Variables>, String>")]
pub(super) struct GetEnvironments {
    pub procs: usize,
    pub changes: Vec<Variables>,
    pub spawners: Variables,
}

impl GetEnvironments {
    /// This process's answer.
    pub fn answer(self, py: Python<'_>) -> PyResult<Vec<Variables>> {
        let environments = py
            .import("actix_mesh._inheritance")?
            .getattr("environments")?;
        call(&environments, (self.procs, self.changes, self.spawners))?.extract()
    }

    /// Another's answer, or else why its procs can't start.
    pub async fn ask(self, proc: &Proc, host: ProcId) -> Result<Vec<Variables>, String> {
        let environments = proc.addr::<Environments>(ActorId::new(host, NAME));

        match environments.send(self).await {
            Ok(answer) => answer.map_err(|reason| format!("on the host {host}, {reason}")),
            Err(error) => Err(match error.fault() {
                Fault::Ended(cause) => {
                    format!("its host {host} is gone ({cause}); spawn on the hosts that are left")
                }
                Fault::NoSuchActor => format!(
                    "{host} is no host; spawn on Python processes that have called join(), \
                     or that were spawned"
                ),
                fault => format!("the host {host} didn't take the request: {fault}"),
            }),
        }
    }
}

/// The plugin of the procs that can be hosts, and its actor.
pub(super) struct Environments;

impl Plugin for Environments {
    async fn start(&self, proc: Proc) -> Result<(), BoxError> {
        proc.export(NAME, Actor::start(Self))?;
        Ok(())
    }
}

impl Actor for Environments {
    type Context = Context<Self>;
}

impl Handler<GetEnvironments> for Environments {
    type Result = ResponseFuture<Result<Vec<Variables>, String>>;

    fn handle(&mut self, request: GetEnvironments, _: &mut Context<Self>) -> Self::Result {
        // This is the I/O thread, which must not wait for the GIL.
        let answered = tokio::task::spawn_blocking(move || {
            Python::try_attach(|py| request.answer(py).map_err(|error| error.to_string()))
        });

        Box::pin(async {
            match answered.await {
                Ok(Some(answer)) => answer,
                _ => Err("the interpreter is exiting".to_owned()),
            }
        })
    }
}

remote!(Environments as "python::Environments": GetEnvironments);
