//! A second actor on each worker's proc. It holds the worker's thread up, and starts a process that
//! must end with the proc.

use std::{os::unix::process::CommandExt, process::Command, sync::Barrier};

use actix::prelude::*;
use actix_mesh::{BoxError, Place, Spawnable, remote};
use actix_mesh_integration::process::Process;
use serde::{Deserialize, Serialize};

use super::shared::Worker;

/// The worker and the gate wait here twice: when a stall begins, and when it ends.
static RENDEZVOUS: Barrier = Barrier::new(2);

/// Blocks the worker's thread until the gate has had two [`Pass`]es.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub struct Stall;

impl Handler<Stall> for Worker {
    type Result = ();

    fn handle(&mut self, _: Stall, _: &mut Context<Self>) {
        RENDEZVOUS.wait();
        RENDEZVOUS.wait();
    }
}

pub struct Gate;

impl Actor for Gate {
    type Context = Context<Self>;
}

impl Spawnable for Gate {
    type Args = ();

    async fn build((): (), _: Place) -> Result<Self, BoxError> {
        Ok(Self)
    }
}

/// The first is answered once the worker has stalled, and the second ends the stall.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub struct Pass;

impl Handler<Pass> for Gate {
    type Result = ();

    fn handle(&mut self, _: Pass, _: &mut Context<Self>) {
        RENDEZVOUS.wait();
    }
}

/// Starts a process in a process group of its own, as a daemon would be.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<Process, String>")]
pub struct StartDaemon;

impl Handler<StartDaemon> for Gate {
    type Result = Result<Process, String>;

    fn handle(&mut self, _: StartDaemon, _: &mut Context<Self>) -> Self::Result {
        match Command::new("sleep").arg("100000").process_group(0).spawn() {
            Ok(daemon) => Ok(Process(daemon.id())),
            Err(error) => Err(format!("can't run sleep: {error}")),
        }
    }
}

remote!(Gate: Pass, StartDaemon);
