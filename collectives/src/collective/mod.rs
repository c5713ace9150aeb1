//! Checks a collective's arguments, and runs it in its turn.

mod algorithms;
mod call;
mod run;
mod schedule;

use std::{sync::Arc, time::Duration};

pub(crate) use self::call::Call;
use self::run::Run;
use crate::{Error, Work, limit::Limit, member::Member, task};

/// How an all-reduce moves its data. All ranks must choose alike.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Algorithm {
    /// The ring for large inputs, and halving and doubling for small ones.
    #[default]
    Auto,
    /// 2(n-1) steps between neighbours. It moves the fewest bytes for any number of ranks.
    Ring,
    /// Recursive halving and doubling, or bcube of base 2. It takes the fewest steps.
    HalvingDoubling,
}

pub(crate) fn start(
    member: &Arc<Member>,
    timeout: Duration,
    call: Result<Call, Error>,
) -> Work<()> {
    let begun = member.begin_round(call.as_ref().map(|call| &call.signature));
    let (work, outcome) = Work::new(member.rank, begun.stop.clone());
    let (round, limit, shared) = (
        begun.round,
        Limit::new(member.rank, timeout, begun.stop),
        member.clone(),
    );
    task::start(&member.hub.runtime, async move {
        let member = &*shared;
        let run = async {
            let call = call?;
            if let Some(turn) = begun.turn {
                let _ = limit
                    .wait(turn, || {
                        schedule::others(member.rank, member.size()).collect()
                    })
                    .await?;
            }
            limit.stop.check()?;
            // The first failure is the cause, and any later one its effect.
            let run = Run {
                member,
                round,
                signature: call.signature.clone(),
                limit: &limit,
            };
            call.run(&run)
                .await
                .or_else(|error| limit.stop.check().and(Err(error)))
        };
        let result = task::catch_panic(member.rank, run)
            .await
            .inspect_err(|error| member.fail_round(round, error));
        member.end_round(round);
        drop(shared);
        outcome.settle(result);
    });
    work
}
