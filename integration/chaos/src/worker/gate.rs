//! Blocks a worker's thread until a second actor of its proc lets it go.

use std::sync::Barrier;

use actix::prelude::*;
use actix_mesh::{BoxError, Place, Spawnable, remote};
use serde::{Deserialize, Serialize};

use super::Worker;

static MEETING: Barrier = Barrier::new(2);

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub struct Stall;

impl Handler<Stall> for Worker {
    type Result = ();

    fn handle(&mut self, _: Stall, _: &mut Context<Self>) {
        MEETING.wait();
        MEETING.wait();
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
        MEETING.wait();
    }
}

remote!(Gate: Pass);
