//! Which connections are encrypted.
//!
//! Each end says in its preamble how it stands. An end that sees the connection leave its host
//! insists on TLS, whatever the other says, so nobody on the way can talk it out of that.

use std::io;

use serde::{Deserialize, Serialize};

use super::address::stays_on_host;
use crate::{Rejection, settings::parse_switch};

/// Which of its TCP connections a proc encrypts: the setting `ACTIX_MESH_TLS`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum TlsPolicy {
    Off,
    #[default]
    BetweenHosts,
    Always,
}

/// How one end stands to TLS on one connection. The numbers go into the preamble.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Stance {
    Refuses = 0,
    Insists = 1,
    Willing = 2,
}

impl From<bool> for TlsPolicy {
    fn from(on: bool) -> Self {
        if on { Self::Always } else { Self::Off }
    }
}

impl TlsPolicy {
    pub fn parse(text: &str) -> Option<Self> {
        if text.eq_ignore_ascii_case("auto") {
            return Some(Self::BetweenHosts);
        }
        parse_switch(text).map(Self::from)
    }

    /// How a proc with this policy stands to the connection on `socket`.
    pub(super) fn stance(self, socket: &socket2::Socket) -> io::Result<Stance> {
        let ours = socket.local_addr()?.as_socket();
        let theirs = socket.peer_addr()?.as_socket();
        let (Some(ours), Some(theirs)) = (ours, theirs) else {
            // A Unix socket, which may carry descriptors.
            return Ok(Stance::Refuses);
        };

        Ok(match self {
            Self::Off => Stance::Refuses,
            Self::BetweenHosts if stays_on_host(ours.ip(), theirs.ip()) => Stance::Willing,
            Self::BetweenHosts | Self::Always => Stance::Insists,
        })
    }
}

impl Stance {
    /// Whether to use TLS with a peer whose preamble has `theirs`.
    pub fn agree(self, theirs: u8) -> Result<bool, Rejection> {
        let either_end = |stance| self == stance || theirs == stance as u8;

        let is_wanted = either_end(Self::Insists);
        if is_wanted && either_end(Self::Refuses) {
            return Err(Rejection::Tls);
        }
        Ok(is_wanted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_end_that_insists_never_goes_in_the_clear() {
        assert!((0..=u8::MAX).all(|theirs| Stance::Insists.agree(theirs) != Ok(false)));
        assert_eq!(Stance::Willing.agree(Stance::Insists as u8), Ok(true));
        assert_eq!(Stance::Willing.agree(Stance::Refuses as u8), Ok(false));
    }
}
