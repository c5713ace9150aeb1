//! Collectives, from the call to the last message.
//!
//! `call` checks the arguments. [`start`] gives the call its round, which is its place in the
//! group's order, and runs it once the earlier rounds have ended. `algorithms` then turns it into
//! sends and receives, by a `schedule` or as direct `moves`, and `execution` carries those out.
//! `temporaries` has the memory that they need besides.
//!
//! Invariants:
//!
//! - Every call takes a round and ends it, even one that is invalid, cancelled or panics.
//! - A round that fails on one rank is announced to all, so no rank waits for it in vain.
//! - No rank ends a collective well before all have begun it, with the same signature.

mod algorithms;
mod call;
mod execution;
mod moves;
mod schedule;
mod temporaries;

use std::{mem, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use actix_mesh_runtime::panic_message;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tracing::Instrument;

pub use self::call::Algorithm;
pub(crate) use self::call::Call;
use self::execution::Execution;
use crate::{
    Error, Work,
    context::OpContext,
    member::{BegunRound, Member},
    observe::op_of,
};

/// Starts the group's next collective. If `call` is an error, that fails it on every rank.
pub(crate) fn start(
    member: &Arc<Member>,
    timeout: Duration,
    call: Result<Call, Error>,
) -> Work<()> {
    let rank = member.rank;
    let Ok(runtime) = member.runtime() else {
        return Work::forked(rank);
    };

    let BegunRound {
        number: round,
        signal,
        dequeued,
    } = member.begin_round(call.as_ref().map(|call| &call.signature));
    let ctx = OpContext::new(rank, timeout, signal.clone());
    let member = member.clone();

    Work::start(runtime, rank, signal, async move {
        let observed = member.observe(op_of(call.as_ref().ok().map(|call| call.signature.kind)));

        // `Work` would catch a panic too, but only for this rank, and the round would never end.
        let running = AssertUnwindSafe(run(&member, round, dequeued, call, &ctx));
        let running = running.catch_unwind().instrument(observed.span.clone());
        let result = running.await.unwrap_or_else(|panic| {
            let message = panic_message(&*panic).to_owned();
            Err(Error::Panicked { rank, message })
        });

        if let Err(error) = &result {
            member.fail_round(round, error);
        }
        member.end_round(round);
        observed.end(&ctx.moved, result.as_ref().err());
        result
    })
}

/// Waits for the earlier rounds, and then runs this one.
async fn run(
    member: &Member,
    round: u64,
    dequeued: Option<oneshot::Receiver<()>>,
    call: Result<Call, Error>,
    ctx: &OpContext,
) -> Result<(), Error> {
    let mut call = call?;

    if let Some(dequeued) = dequeued {
        let others = || schedule::others(member.rank, member.size()).collect();
        let _ = ctx.wait(dequeued, others).await?;
    }
    ctx.wait_for_streams(mem::take(&mut call.pending)).await?;
    ctx.signal.check()?;

    let execution = Execution {
        member,
        round,
        signature: call.signature.clone(),
        ctx,
        temporaries: Mutex::default(),
    };
    let result = call.run(&execution).await;

    // The round's first failure is the cause, and any later one its effect.
    if result.is_err() {
        ctx.signal.check()?;
    }
    result
}
