//! Authenticated connections between procs. What flows over them is the business of links and plugins.

mod address;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod handshake;
mod listener;
mod secret;
mod stream;
#[cfg(feature = "tls")]
mod tls;

pub(crate) use self::{
    address::{Endpoint, announced, is_own},
    handshake::{Caller, Credentials, DialError, Purpose},
    listener::{Door, Listener},
    secret::{Secret, random},
    stream::{Stream, local_address},
};
pub use stream::Socket;
