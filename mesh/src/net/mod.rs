//! Authenticated connections between procs. What flows over them is the business of links and
//! plugins.
//!
//! A proc dials with its [`Credentials`], or accepts on a [`Listener`]. Both ends then run the
//! [handshake], which starts [TLS](tls) if their [policies](tls_policy) call for it and proves that
//! both hold the [`Secret`]. No caller gets a stream before that has succeeded.

mod address;
mod congestion;
mod connection;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod handshake;
mod listener;
mod secret;
mod side;
mod stream;
#[cfg_attr(not(feature = "tls"), path = "no_tls.rs")]
pub(crate) mod tls;
mod tls_policy;

pub use self::{
    address::parse_address,
    connection::Connection,
    stream::{Socket, Stream},
    tls::Tls,
};
pub(crate) use self::{
    address::{Endpoint, announced, is_own, local_address, route_to},
    congestion::round_trip,
    handshake::{Callee, Credentials, DialError, PeerStream, Purpose, Terms},
    listener::{Acceptor, Listener},
    secret::{Secret, random},
    tls_policy::TlsPolicy,
};
