//! Why a message failed, and whether its handler may have run.

use std::{borrow::Cow, fmt, time::Duration};

use serde::{Deserialize, Serialize};

use super::cause::{Cause, Panic};
use crate::{
    ActorId,
    limits::{MAX_MESSAGE_SIZE, MAX_NAME},
};

/// Why a message got no reply.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// No actor has that name on the proc.
    #[error("no actor has that name; export or spawn it first")]
    NoSuchActor,
    /// The actor doesn't take that message.
    #[error(
        "the actor takes no message of that name; list it in the actor's remote!, \
         under the sender's name for it"
    )]
    NoHandler,
    /// The actor is not of the type that its address has.
    #[error(
        "the actor is a {found}, and not {}; check its name, \
         or if the type was only moved or renamed, write remote!(Type as {found:?}: ...)",
        expected_type(.expected)
    )]
    #[non_exhaustive]
    WrongActor {
        /// The name of the actor's type.
        found: String,
        /// The name of the address's type, if that is known and is another.
        expected: Option<String>,
    },
    /// The actor or its proc is gone.
    #[error("{0}")]
    Ended(Cause),
    /// The handler of this very message panicked.
    #[error("its handler {0}")]
    Panicked(Panic),
    /// An async handler was dropped before it gave its result, or a port before it was closed.
    #[error("its handler, or its port, was dropped before it finished")]
    NoReply,
    /// The deadline passed.
    #[error("the deadline of {0:?} passed; the actor is busy or its proc is stalled")]
    Timeout(Duration),
    /// The actor is too far behind for a send that can't wait.
    #[error("the actor is too far behind; use post or send, which wait for room")]
    Full,
    /// The message or its reply is over [`MAX_MESSAGE_SIZE`].
    #[error(
        "it is over the limit of {} MiB; put large data in a buffer and send its handle",
        MAX_MESSAGE_SIZE >> 20
    )]
    TooLarge,
    /// The message or its reply could not be serialized or read back, as when two builds define its
    /// type differently.
    #[error("{0}")]
    Encoding(String),
}

impl Fault {
    pub(crate) fn wrong_actor(found: &str, expected: Option<&str>) -> Self {
        let expected = expected.filter(|expected| *expected != found);

        // That name may come from the peer, so its length is bounded.
        let expected = expected.map(|name| name[..name.floor_char_boundary(MAX_NAME)].to_owned());
        Self::WrongActor {
            found: found.to_owned(),
            expected,
        }
    }
}

fn expected_type(name: &Option<String>) -> String {
    match name {
        Some(name) => format!("a {name}"),
        None => "of its address's type".to_owned(),
    }
}

/// A fault, and whether the handler may have run.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub fault: Fault,
    pub may_have_run: bool,
    /// What the receiver can add, for people to read.
    pub note: Option<Box<str>>,
}

impl Failure {
    pub fn new(fault: Fault, may_have_run: bool) -> Self {
        Self {
            fault,
            may_have_run,
            note: None,
        }
    }

    /// The handler has not run, and never will.
    pub fn undelivered(fault: Fault) -> Self {
        Self::new(fault, false)
    }

    /// The message is undelivered, because its actor or its proc had ended.
    pub fn ended(cause: impl Into<Cause>) -> Self {
        Self::undelivered(Fault::Ended(cause.into()))
    }

    /// The handler may have run.
    pub fn unknown(fault: Fault) -> Self {
        Self::new(fault, true)
    }
}

/// A message that failed: to whom, why, and whether it may have been handled all the same.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SendError(Box<Parts>);

/// The actor, the message's name and the failure. They are boxed to keep small the result of every
/// send, and a tuple because that is the error's serialized form.
type Parts = (ActorId, Cow<'static, str>, Failure);

impl SendError {
    pub(crate) fn new(
        actor: ActorId,
        message: impl Into<Cow<'static, str>>,
        failure: Failure,
    ) -> Self {
        Self(Box::new((actor, message.into(), failure)))
    }

    fn failure(&self) -> &Failure {
        let (_, _, failure) = &*self.0;
        failure
    }

    /// The actor that the message was for.
    pub fn actor(&self) -> &ActorId {
        let (actor, _, _) = &*self.0;
        actor
    }

    /// What went wrong.
    pub fn fault(&self) -> &Fault {
        &self.failure().fault
    }

    /// True if the handler has not run and never will, so that sending again is safe. Otherwise the
    /// outcome is unknown.
    pub fn is_undelivered(&self) -> bool {
        !self.failure().may_have_run
    }
}

impl fmt::Display for SendError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (actor, message, failure) = &*self.0;
        let message = message.escape_debug();
        let outcome = if self.is_undelivered() {
            "not delivered"
        } else {
            "outcome unknown"
        };

        write!(f, "{message} to {actor}: {outcome}: {}", failure.fault)?;
        match &failure.note {
            Some(note) => write!(f, " ({note})"),
            None => Ok(()),
        }
    }
}

impl std::error::Error for SendError {}

/// A report of one-way messages that failed. See [`Proc::undelivered`](crate::Proc::undelivered).
#[derive(Debug, Clone, actix::Message)]
#[rtype(result = "()")]
#[non_exhaustive]
pub struct Undelivered {
    /// What they failed with.
    pub error: SendError,
    /// How many failed alike.
    pub count: u64,
}
