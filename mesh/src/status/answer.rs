//! A proc's account of itself, and of the procs that an asker should go on to.

use std::{io, sync::Arc, time::Duration};

use tokio::time::timeout;

use super::{
    inspector::{Inspector, Installed},
    process,
    protocol::{self, Answer, Question, SERVICE},
    types::{ActorStatus, ProcState, ProcStatus, Stacks},
};
use crate::{limits::HANDSHAKE_TIMEOUT, mail::Inbox, net::Connection, node::Node};

/// An actor that has been in one call for so long has its stacks shown unasked.
const LONG_CALL: Duration = Duration::from_secs(1);
/// The longest wait for an interpreter's help with its stacks.
const STACKS_PATIENCE: Duration = Duration::from_secs(1);

/// Has the proc answer those who ask, until it has stopped.
pub(crate) fn serve(node: &Arc<Node>) {
    let serving = node.clone();

    let accept = move |_, connection| {
        let exchange = timeout(HANDSHAKE_TIMEOUT, exchange(serving.clone(), connection));
        serving.spawn(async {
            let _asker_is_gone = exchange.await;
        });
    };
    node.plugins.insert_service(SERVICE, Arc::new(accept));
}

async fn exchange(node: Arc<Node>, connection: Connection) -> io::Result<()> {
    let mut stream = connection.into_stream()?;
    let question = protocol::receive(&mut stream).await?;
    protocol::send(&mut stream, &answer(&node, question).await).await
}

pub(super) async fn answer(node: &Node, question: Question) -> Answer {
    let mut own = describe_self(node);

    if let Some(installed) = node.plugins.extension::<Installed>() {
        let inspector = &*installed.0;
        for actor in &mut own.actors {
            inspector.describe(actor);
        }
        own.stacks = wanted_stacks(inspector, &own.actors, question).await;
    }

    let children = describe_children(node, &own);
    let ranks = if question.wants_ranks {
        describe_ranks(node)
    } else {
        Vec::new()
    };
    Answer {
        own,
        children,
        ranks,
    }
}

fn describe_self(node: &Node) -> ProcStatus {
    let state = if node.stopping.is_cancelled() {
        ProcState::Stopping
    } else {
        ProcState::Up
    };

    let inboxes = node.mailboxes.all();
    let mut actors = Vec::from_iter(inboxes.iter().map(|inbox| describe_actor(inbox)));
    actors.sort_by(|first, second| first.name.cmp(&second.name));

    let (rank, coordinates) = node.place();
    ProcStatus {
        rank,
        coordinates,
        host: Some(process::host_name()),
        pid: Some(std::process::id()),
        uptime: Some(node.started.elapsed()),
        actors,
        ..ProcStatus::new(node.id(), state)
    }
}

fn describe_actor(inbox: &Inbox) -> ActorStatus {
    let load = inbox.load();
    ActorStatus {
        name: inbox.id.name().to_owned(),
        kind: inbox.kind().to_owned(),
        waiting: load.waiting,
        running: load.running,
        calls: Vec::new(),
    }
}

/// The interpreter is left alone unless something is wanted of it.
async fn wanted_stacks(
    inspector: &dyn Inspector,
    actors: &[ActorStatus],
    question: Question,
) -> Stacks {
    let is_slow = |actor: &&ActorStatus| actor.calls.iter().any(|call| call.elapsed >= LONG_CALL);
    let slow = Vec::from_iter(actors.iter().filter(is_slow).map(|actor| &actor.name));
    if slow.is_empty() && !question.wants_all_stacks {
        return Stacks::default();
    }

    let patience = STACKS_PATIENCE.min(question.timeout / 3);
    let mut found = inspector.stacks(patience).await;

    if !question.wants_all_stacks {
        let is_wanted = |actor: &String| slow.contains(&actor);
        found
            .stacks
            .retain(|stack| stack.actor.as_ref().is_some_and(is_wanted));
    }
    found
}

/// Those that run, in the order of their start, and then those that have died.
fn describe_children(node: &Node, own: &ProcStatus) -> Vec<ProcStatus> {
    let describe = |id, pid: Option<u32>, coordinates, state| ProcStatus {
        owner: Some(own.id),
        host: pid.and(own.host.clone()),
        pid,
        coordinates,
        ..ProcStatus::new(id, state)
    };

    let running = node.children.iter();
    let mut running = Vec::from_iter(running.map(|entry| (*entry.key(), entry.value().clone())));
    running.sort_by_key(|(_, child)| child.pid);

    let mut children = Vec::new();
    for (id, child) in running {
        let exit = child.exit.borrow().clone();
        let state = match exit {
            Some(cause) => ProcState::Ended(cause),
            None if child.pid.is_some_and(process::is_suspended) => ProcState::Suspended,
            None => ProcState::Up,
        };
        children.push(describe(id, child.pid, child.coordinates, state));
    }

    for dead in node.roster.lock().dead_children().cloned() {
        let state = ProcState::Ended(dead.cause);
        children.push(describe(dead.id, dead.pid, dead.coordinates, state));
    }
    children
}

fn describe_ranks(node: &Node) -> Vec<ProcStatus> {
    let roster = node.roster.lock();
    let mut ranks = Vec::from_iter(roster.ranks().map(|(rank, id)| ProcStatus {
        rank: Some(rank),
        coordinates: roster.coordinates_of(rank),
        ..ProcStatus::new(id, ProcState::Up)
    }));
    drop(roster);

    for rank in &mut ranks {
        if let Some(cause) = node.cause_of_death(rank.id) {
            rank.state = ProcState::Ended(cause);
        }
    }
    ranks
}
