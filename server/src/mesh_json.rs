//! A mesh's status, for programs.

use actix_mesh::Cause;
use actix_mesh::status::{ActorStatus, LocalProc, ProcState, ProcStatus};
use serde_json::{Map, Value, json};

/// A word for the state, and what else is known of it.
pub(crate) fn state(state: &ProcState) -> (&'static str, Option<String>) {
    match state {
        ProcState::Up => ("up", None),
        ProcState::Stopping => ("stopping", None),
        ProcState::Suspended => ("suspended", None),
        ProcState::Silent(reason) => ("silent", Some(reason.clone())),
        ProcState::Ended(Cause::ShutDown) => ("stopped", None),
        ProcState::Ended(cause) => ("dead", Some(cause.to_string())),
        _ => ("unknown", None),
    }
}

pub(crate) fn proc(proc: &ProcStatus) -> Value {
    let (state, cause) = state(&proc.state);
    let coordinates = proc.coordinates.iter();
    let coordinates = coordinates.map(|(name, index)| (name.to_owned(), index.into()));

    json!({
        "proc": proc.id.first().to_string(),
        "owner": proc.owner.map(|owner| owner.first().to_string()),
        "rank": proc.rank,
        "coordinates": Map::from_iter(coordinates),
        "state": state,
        "cause": cause,
        "host": proc.host,
        "pid": proc.pid,
        "uptime": proc.uptime.map(|uptime| uptime.as_secs_f64()),
        "actors": Value::from_iter(proc.actors.iter().map(actor)),
        "stacks": proc.stacks.stacks,
        "note": proc.stacks.note,
    })
}

fn actor(actor: &ActorStatus) -> Value {
    let calls = actor.calls.iter();
    let calls =
        calls.map(|call| json!({"endpoint": call.endpoint, "seconds": call.elapsed.as_secs_f64()}));

    json!({
        "name": actor.name,
        "kind": actor.kind,
        "waiting": actor.waiting,
        "running": actor.running,
        "calls": Value::from_iter(calls),
    })
}

pub(crate) fn jobs(jobs: &[LocalProc]) -> Value {
    let jobs = jobs.iter().map(|job| {
        json!({
            "pid": job.pid(),
            "address": job.id().address().to_string(),
            "is_suspended": job.is_suspended(),
            "command": job.command_line(),
        })
    });
    json!({"jobs": Value::from_iter(jobs)})
}
