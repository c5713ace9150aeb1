//! What a status is made of.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Cause, ProcId, node::Coordinates};

/// One proc of a mesh. What only the proc itself can tell is missing unless it has answered.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ProcStatus {
    /// Its id.
    pub id: ProcId,
    /// The proc that spawned it, or its host's if that did so for another. It is in the list too.
    pub owner: Option<ProcId>,
    /// Its rank, if a launcher started it.
    pub rank: Option<usize>,
    /// Its place in the mesh that it was spawned in, or among the launcher's ranks.
    pub coordinates: Coordinates,
    /// Whether it runs.
    pub state: ProcState,
    /// The name of its host.
    pub host: Option<String>,
    /// The id of its process, on that host.
    pub pid: Option<u32>,
    /// How long it has been running.
    pub uptime: Option<Duration>,
    /// Its actors, by name. Those whose names start with `$` are the mesh's and its plugins'.
    pub actors: Vec<ActorStatus>,
    /// The stacks that were [asked for](super::GetStatus::all_stacks).
    pub stacks: Stacks,
}

impl ProcStatus {
    /// A proc of which nothing else is known.
    pub(super) fn new(id: ProcId, state: ProcState) -> Self {
        Self {
            id,
            owner: None,
            rank: None,
            coordinates: Coordinates::default(),
            state,
            host: None,
            pid: None,
            uptime: None,
            actors: Vec::new(),
            stacks: Stacks::default(),
        }
    }
}

/// Whether a proc runs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ProcState {
    /// It has answered.
    Up,
    /// It has answered, and is shutting down.
    Stopping,
    /// Its owner sees that a signal or a debugger has stopped its process.
    Suspended,
    /// It has given no answer, for this reason. It may be suspended, or out of reach.
    Silent(String),
    /// It is gone.
    Ended(Cause),
}

/// One actor and its mailbox.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ActorStatus {
    /// The name that it has on its proc.
    pub name: String,
    /// The name of its type on the wire.
    pub kind: String,
    /// The messages that have arrived and not started. Senders hold back what doesn't fit.
    pub waiting: usize,
    /// The async handlers of a Rust actor, or the endpoints of a Python actor, that have started
    /// and not ended.
    pub running: usize,
    /// The oldest of those, oldest first, if the proc has an [`Inspector`](super::Inspector).
    pub calls: Vec<Call>,
}

/// An endpoint or a constructor that is running.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Call {
    /// Its name.
    pub endpoint: String,
    /// How long ago it started.
    pub elapsed: Duration,
}

/// Where the interpreter of a proc's process is.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stacks {
    /// Those of threads and of tasks.
    pub stacks: Vec<Stack>,
    /// What is missing from them, and why.
    pub note: Option<String>,
}

/// The stack of a thread, or of a task that waits on one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stack {
    /// The thread's name.
    pub thread: String,
    /// The actor whose thread it is.
    pub actor: Option<String>,
    /// How many tasks wait with just this stack. It is 0 for the thread's own.
    pub tasks: usize,
    /// The most recent call is last.
    pub frames: Vec<Frame>,
}

/// One call in a stack.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Frame {
    /// The path of its source file.
    pub file: String,
    /// The line that it is at, or 0 if that is unknown.
    pub line: u32,
    /// Its function's name.
    pub function: String,
    /// The text of that line, or nothing if it could not be read.
    pub source: String,
}
