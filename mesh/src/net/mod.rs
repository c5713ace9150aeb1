//! Authenticated connections between procs. What flows over them is the business of links and plugins.

mod address;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod handshake;
mod listener;
mod secret;
mod stream;
#[cfg_attr(not(feature = "tls"), path = "no_tls.rs")]
pub(crate) mod tls;
mod tls_policy;

pub(crate) use self::{
    address::{Endpoint, announced, is_own},
    handshake::{Credentials, DialError, PeerStream, Purpose},
    listener::{Acceptor, Listener},
    secret::{Secret, random},
    stream::{Stream, local_address},
    tls_policy::TlsPolicy,
};
pub use self::{
    stream::{Connection, Socket},
    tls::Tls,
};

/// One end of a connection.
#[derive(Clone, Copy, PartialEq)]
enum Side {
    Dialling,
    Accepting,
}
