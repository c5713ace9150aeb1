//! A mesh's status, for people.

use std::{collections::HashMap, time::Duration};

use actix_mesh::{
    ProcId,
    status::{ActorStatus, Frame, LocalProc, ProcStatus, Stack},
};

use crate::{
    mesh_json,
    text::{escaped, or_dash, table},
};

/// The procs that are named over one stack.
const NAMED_PROCS: usize = 8;
/// The calls that are named for one actor.
const NAMED_CALLS: usize = 3;
/// The characters that are shown of a command line.
const COMMAND_WIDTH: usize = 100;

pub(crate) fn describe(procs: &[ProcStatus]) -> String {
    let mut text = format!("{}\n{}", proc_table(procs), actor_table(procs));

    for (stack, procs) in like_stacks(procs) {
        text += &describe_stack(stack, &procs);
    }
    for proc in procs {
        if let Some(note) = &proc.stacks.note {
            text += &format!("\n{}: {}\n", name_of(proc), escaped(note));
        }
    }
    text
}

/// Each proc is indented under its owner.
fn proc_table(procs: &[ProcStatus]) -> String {
    let mut depths = HashMap::<ProcId, usize>::new();

    let rows = procs.iter().map(|proc| {
        let owners = proc.owner.and_then(|owner| depths.get(&owner.first()));
        let depth = owners.map_or(0, |depth| depth + 1);
        depths.insert(proc.id.first(), depth);

        let state = match mesh_json::state(&proc.state) {
            (word, Some(cause)) => format!("{word}: {}", escaped(&cause)),
            (word, None) => word.to_owned(),
        };
        vec![
            format!("{}{}", "  ".repeat(depth), proc.id.address()),
            coordinates_of(proc),
            or_dash(proc.host.as_deref().map(escaped)),
            or_dash(proc.pid),
            state,
        ]
    });
    table(&["PROC", "COORDINATES", "HOST", "PID", "STATE"], rows, "")
}

fn actor_table(procs: &[ProcStatus]) -> String {
    // The mesh's own and its plugins' matter only when they fall behind.
    let is_shown = |actor: &&ActorStatus| !actor.name.starts_with('$') || actor.waiting > 0;

    let rows = procs.iter().flat_map(|proc| {
        proc.actors.iter().filter(is_shown).map(|actor| {
            vec![
                escaped(&actor.name),
                proc.id.address().to_string(),
                coordinates_of(proc),
                actor.waiting.to_string(),
                describe_calls(actor),
            ]
        })
    });
    let header = ["ACTOR", "PROC", "COORDINATES", "WAITING", "RUNNING"];
    table(&header, rows, "no actors")
}

fn describe_calls(actor: &ActorStatus) -> String {
    let calls = actor.calls.iter().take(NAMED_CALLS);
    let calls =
        calls.map(|call| format!("{}() for {}", escaped(&call.endpoint), time(call.elapsed)));
    let calls = Vec::from_iter(calls);

    match actor.running.saturating_sub(calls.len()) {
        0 if calls.is_empty() => "-".to_owned(),
        0 => calls.join(", "),
        unnamed if calls.is_empty() => format!("{unnamed} async"),
        unnamed => format!("{} and {unnamed} more", calls.join(", ")),
    }
}

fn time(elapsed: Duration) -> String {
    match elapsed.as_secs() {
        0..120 => format!("{:.1} s", elapsed.as_secs_f64()),
        seconds => format!("{} min", seconds / 60),
    }
}

/// Each different stack, with the procs that have it. The one rank that differs then stands out.
fn like_stacks(procs: &[ProcStatus]) -> Vec<(&Stack, Vec<&ProcStatus>)> {
    let mut groups = Vec::new();
    let mut indices = HashMap::new();

    for proc in procs {
        for stack in &proc.stacks.stacks {
            let key = (&stack.thread, stack.tasks, &stack.frames);
            let index = *indices.entry(key).or_insert(groups.len());
            if index == groups.len() {
                groups.push((stack, Vec::new()));
            }
            groups[index].1.push(proc);
        }
    }
    groups
}

fn describe_stack(stack: &Stack, procs: &[&ProcStatus]) -> String {
    let thread = match &stack.actor {
        Some(actor) => format!("actor {actor:?}"),
        None => format!("thread {:?}", stack.thread),
    };
    let whose = match stack.tasks {
        0 => thread,
        1 => format!("a task of {thread}"),
        tasks => format!("{tasks} tasks of {thread}"),
    };

    let mut names = Vec::from_iter(procs.iter().take(NAMED_PROCS).map(|proc| name_of(proc)));
    if procs.len() > NAMED_PROCS {
        names.push(format!("and {} more", procs.len() - NAMED_PROCS));
    }

    let frames = String::from_iter(stack.frames.iter().map(describe_frame));
    format!("\n{whose} on {}:\n{frames}", names.join(", "))
}

/// As in a Python traceback, which editors and terminals link to the source.
fn describe_frame(frame: &Frame) -> String {
    let (file, function) = (escaped(&frame.file), escaped(&frame.function));
    let place = format!("  File \"{file}\", line {}, in {function}\n", frame.line);

    if frame.source.is_empty() {
        return place;
    }
    format!("{place}    {}\n", escaped(&frame.source))
}

fn name_of(proc: &ProcStatus) -> String {
    if proc.coordinates.is_empty() {
        return proc.id.address().to_string();
    }
    format!("{} [{}]", proc.id.address(), proc.coordinates)
}

fn coordinates_of(proc: &ProcStatus) -> String {
    or_dash(Some(&proc.coordinates).filter(|coordinates| !coordinates.is_empty()))
}

pub(crate) fn jobs(jobs: &[LocalProc]) -> String {
    let rows = jobs.iter().map(|job| {
        let command = escaped(&job.command_line().join(" "));
        let state = if job.is_suspended() {
            "suspended"
        } else {
            "up"
        };
        vec![
            job.pid().to_string(),
            job.id().address().to_string(),
            state.to_owned(),
            command.chars().take(COMMAND_WIDTH).collect(),
        ]
    });

    let none = "you have no jobs on this host; give the HOST:PORT of one that runs elsewhere";
    table(&["PID", "ADDRESS", "STATE", "COMMAND"], rows, none)
}
