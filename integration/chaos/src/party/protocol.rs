//! What the run tells a party, and what the party records.
//!
//! Both travel as lines of JSON on a Unix socket, which is the party's standard input. So the run
//! is no peer of the parties, and it reaches one that is cut off or has been declared dead.

use std::{
    io::{BufRead, BufReader, Write},
    net::SocketAddr,
    os::unix::net::UnixStream,
    time::Duration,
};

use actix_mesh::{ProcId, SendError};
use actix_tensor_store::Error;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// The variable that makes this program a party. It holds a [`Setup`].
pub const SETUP: &str = "CHAOS_PARTY";
/// How many ranks the trainer has.
pub const TRAINER_RANKS: usize = 2;

/// What a party does.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Role {
    Store,
    /// One rank of the trainer.
    Rank(usize),
    /// A generator that pulls, or fetches and applies.
    Puller,
    /// A generator that has a `Follower`.
    Follower,
}

impl Role {
    pub fn is_rank(self) -> bool {
        matches!(self, Self::Rank(_))
    }

    pub fn is_generator(self) -> bool {
        matches!(self, Self::Puller | Self::Follower)
    }
}

/// One version of one trainer's run. All its bytes follow from this.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
pub struct Step {
    pub run: u64,
    pub version: u64,
}

impl Step {
    pub fn next(self) -> Self {
        let version = self.version + 1;
        Self { version, ..self }
    }
}

/// All that a party knows when it starts.
#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub role: Role,
    pub store: SocketAddr,
    pub liveness: Duration,
    pub tls: bool,
    pub seed: u64,
    /// What a rank publishes first.
    pub first_step: Step,
}

/// The ids of a party's two procs.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Ids {
    pub sync: ProcId,
    pub mail: ProcId,
}

/// A party carries out its orders side by side. Each but `Commit` ends with [`Event::Done`].
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Order {
    /// For a rank: train and commit this step.
    Commit(Step),
    /// For a generator: wait until it holds this step or a later one.
    AwaitStep(Step),
    /// For the store: wait until it lists every party, and this version or a later one.
    AwaitMembers { version: u64 },
    /// Write to these mail procs from now on, and wait for a new answer from each.
    Meet(Vec<ProcId>),
    /// Wait until each of these procs that there is a link with has been declared dead.
    AwaitVerdicts(Ids),
    /// Put the key of this number.
    Put(u64),
    /// Get it. With a limit, try only once.
    Get { key: u64, limit: Option<Duration> },
}

/// A message's place among those of one mail proc to another.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Postmark {
    /// The sender's first id.
    pub from: ProcId,
    /// How many of the receiver's ids the sender has seen die before the one that this went to.
    pub session: u64,
    /// Its number in that session.
    pub number: u64,
    /// The sender knew that the id was dead.
    pub is_to_dead_id: bool,
}

/// One thing that a party saw. Waits are counted in the party's own ticks.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// It has taken up its role.
    Started,
    /// Its procs have these ids now.
    Named(Ids),
    /// An order has been carried out.
    Done,
    /// One of its tasks ended with an error or a panic.
    Crashed(String),

    /// A rank's commit ended.
    Committed {
        step: Step,
        outcome: Result<u64, Error>,
        ticks: u32,
    },
    /// A generator was given a version. The outcome is the step whose bytes it has, or what is
    /// wrong with them.
    Received {
        version: u64,
        is_from_peers: bool,
        outcome: Result<Step, String>,
    },
    /// A pull, a fetch, an apply or a follower failed.
    SyncFailed(Error),
    /// What an order waited for has come. Meanwhile the party's threads were `starved` of a core
    /// for this long in all.
    Resumed {
        order: Order,
        ticks: u32,
        starved: Duration,
    },
    /// A put ended.
    Put {
        key: u64,
        outcome: Result<(), Error>,
    },
    /// A get ended, with the right bytes or not.
    Got {
        key: u64,
        was_hasty: bool,
        outcome: Result<bool, Error>,
    },

    /// A message reached its handler.
    Handled(Postmark),
    /// A call failed. `is_dead` tells whether its proc had been declared dead by then.
    Unanswered {
        postmark: Postmark,
        error: SendError,
        is_dead: bool,
    },
    /// A peer was reached under a new id. A call and a read with an old one then ended so.
    Revived {
        old: ProcId,
        new: ProcId,
        old_call: Result<(), SendError>,
        old_read: Result<(), actix_rdma::Error>,
    },
}

/// The name of the key that has this number.
pub fn key_name(key: u64) -> String {
    format!("key-{key}-of-chaos")
}

/// Writes one line. If the other end has gone, its reader tells of that.
pub fn send(mut socket: &UnixStream, message: &impl Serialize) {
    let mut line = serde_json::to_vec(message).expect("it has only plain data");
    line.push(b'\n');
    let _ = socket.write_all(&line);
}

/// Blocks for each line in turn, until the other end has gone.
pub fn receive<T: DeserializeOwned>(socket: UnixStream) -> impl Iterator<Item = T> {
    let lines = BufReader::new(socket).lines().map_while(Result::ok);
    lines.map(|line| serde_json::from_str(&line).expect("both ends are this program"))
}
