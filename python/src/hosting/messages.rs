//! What travels between the callers of Python actors and the procs that host them.

use std::{collections::BTreeMap, sync::Arc};

use actix::Message;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// Asks a proc to build an actor. The reply comes once the constructor has ended.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<(), Unbuilt>")]
pub(crate) struct StartActor {
    pub name: String,
    pub rank: usize,
    /// Pickled: the class, its arguments, and what the proc takes over from the spawner's script.
    pub recipe: Bytes,
}

/// Why there is no actor.
#[derive(Serialize, Deserialize)]
pub(crate) enum Unbuilt {
    Raised(Box<Raised>),
    /// The proc could not make room for it, for this reason.
    Refused(String),
}

/// Asks a proc to put torchrun's variables into `os.environ`. An error is why it didn't.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<(), String>")]
pub(crate) struct SetTorchrunEnv {
    pub variables: BTreeMap<String, String>,
}

/// A call of an endpoint. The reply is the pickled result.
#[derive(Clone, Message, Serialize, Deserialize)]
#[rtype(result = "Result<Bytes, Box<Raised>>")]
pub(crate) struct Call {
    pub endpoint: Arc<str>,
    /// The pickled pair of positional and keyword arguments.
    pub arguments: Bytes,
    pub wants_reply: bool,
}

/// An exception from an endpoint or a constructor.
#[derive(Serialize, Deserialize)]
pub(crate) struct Raised {
    /// The actor and the method.
    pub place: String,
    pub type_name: String,
    pub message: String,
    pub traceback: String,
    /// Empty if it couldn't be pickled.
    pub pickled: Bytes,
    pub actor: Option<String>,
    pub rank: Option<usize>,
}

/// What `actix_mesh._raised.describe` makes of an exception: the fields of [`Raised`], in order.
pub(super) type Description = (
    String,
    String,
    String,
    String,
    Vec<u8>,
    Option<String>,
    Option<usize>,
);

impl From<Description> for Box<Raised> {
    fn from((place, type_name, message, traceback, pickled, actor, rank): Description) -> Self {
        Box::new(Raised {
            place,
            type_name,
            message,
            traceback,
            pickled: pickled.into(),
            actor,
            rank,
        })
    }
}
