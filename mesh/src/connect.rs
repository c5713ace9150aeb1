//! Handshakes that a program asks for: to find the proc at an address, and to take up again with
//! one after either has declared the other dead.

use std::net::SocketAddr;

use socket2::SockAddr;
use tokio::{task::spawn_blocking, time::timeout};

use crate::{
    Error, Proc, ProcId, Rejection, SettingError,
    limits::HANDSHAKE_TIMEOUT,
    net::{Callee, DialError, Endpoint, PeerStream, Purpose, Terms, is_own},
};

/// Two handshakes settle an epoch, unless a link is made or lost meanwhile.
const RECONNECT_TRIES: usize = 4;

/// One attempt to connect to another proc.
pub(crate) struct Dial {
    pub address: SockAddr,
    /// How an error names the address.
    pub shown_as: String,
    /// The incarnation that is meant, or `None` for whichever proc listens.
    pub to: Option<ProcId>,
    pub purpose: Purpose,
}

impl Proc {
    /// Finds out which proc listens at `host:port`. That is all it takes to join a running mesh.
    ///
    /// If either proc has declared the other dead, this [reconnects](Self::reconnect) them.
    pub async fn connect(&self, address: impl ToString) -> Result<ProcId, Error> {
        let text = address.to_string();
        let endpoint = Endpoint::parse_with_port("the address", &text)?;
        self.node.check_running()?;

        let resolve = async { spawn_blocking(move || endpoint.resolve()).await? };
        let resolved = self.node.run(resolve).await;
        let address = resolved.map_err(Error::io(format!("resolve {text:?}")))?;
        self.check_reachable_from(address, &text)?;

        let dial = Dial {
            address: address.into(),
            shown_as: text,
            to: None,
            purpose: Purpose::Identify,
        };
        let peer = self.dial(dial, |peer| peer.id).await?;
        self.reconnect(peer).await
    }

    /// Gives an id by which this proc reaches the same running proc as `peer`.
    ///
    /// As a rule that is `peer` itself, at once. But if either has declared the other dead, as
    /// after a pause or a partition that outlasted the liveness limit, this makes one handshake,
    /// and both go on as new incarnations. They keep their actors and their memory, and their links
    /// with other procs. The old ids, and the addresses and handles that have them, stay dead
    /// between these two.
    ///
    /// # Errors
    ///
    /// [`Error::Io`] if nothing answers at the address, and [`Error::Rejected`] if another proc
    /// does.
    pub async fn reconnect(&self, peer: ProcId) -> Result<ProcId, Error> {
        self.node.check_not_forked()?;

        let mut tries = 0;
        loop {
            let terms = self.node.terms_with(peer);
            let alive = peer.at_least(terms.floor);
            if terms.epoch == 0 || self.node.any_link_with(alive).is_some() {
                return Ok(alive);
            }

            self.node.check_running()?;
            let dial = Dial {
                address: peer.address().into(),
                shown_as: peer.address().to_string(),
                to: Some(alive),
                purpose: Purpose::Identify,
            };
            let answered = self.dial(dial, |peer| peer.id).await;

            tries += 1;
            match answered {
                Ok(id) => {
                    self.node.rise_for(peer);
                    return Ok(id);
                }
                Err(Error::Rejected {
                    reason: Rejection::Expelled,
                    ..
                }) if tries < RECONNECT_TRIES => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Fails if this proc announces loopback and `peer` is on another host, which could never dial
    /// it back.
    fn check_reachable_from(&self, peer: SocketAddr, shown_as: &str) -> Result<(), SettingError> {
        let ours = self.id().address().ip();
        if !ours.is_loopback() || peer.ip().is_loopback() || is_own(peer.ip()) {
            return Ok(());
        }

        let expected = format!("an address that {shown_as} can reach, since procs dial each other");
        Err(SettingError::new(
            "ACTIX_MESH_BIND",
            ours.to_string(),
            expected,
        ))
    }

    /// One try at a handshake. `keep` takes what is wanted from it, still on the I/O thread.
    pub(crate) async fn dial<T: Send + 'static>(
        &self,
        dial: Dial,
        keep: fn(PeerStream) -> T,
    ) -> Result<T, Error> {
        self.node.check_not_forked()?;

        // A dead id is dialled in the last epoch, so that this revives nobody.
        let callee = dial.to.map(|peer| {
            let mut terms = self.node.terms_with(peer);
            if peer.generation < terms.floor {
                terms = Terms {
                    epoch: terms.epoch - 1,
                    floor: 0,
                };
            }
            Callee {
                run: peer.run,
                terms,
            }
        });

        // A handshake's future is large, and an unoptimised build copies it into every caller's frame.
        let node = self.node.clone();
        let attempt = Box::pin(async move {
            let credentials = &node.settings.credentials;
            let handshake = credentials.dial(&dial.address, callee, dial.purpose);

            let dialled = timeout(HANDSHAKE_TIMEOUT, handshake).await;
            let dialled = dialled.map_err(|elapsed| DialError::Io(elapsed.into()))?;

            // On any other thread, the next epoch's mail could be read before the last one's links
            // had ended.
            match (&dialled, dial.to) {
                (Ok(peer), None) => node.catch_up(peer.id, peer.terms),
                (Err(DialError::Expelled(terms)), Some(peer)) => node.catch_up(peer, *terms),
                _ => {}
            }
            dialled.map(keep)
        });

        let address = dial.shown_as;
        let reason = match self.node.run(attempt).await {
            Ok(kept) => return Ok(kept),
            Err(DialError::Io(error)) => {
                return Err(Error::io(format!("connect to {address}"))(error));
            }
            Err(DialError::Rejected(reason)) => reason,
            Err(DialError::Expelled(_)) => Rejection::Expelled,
        };
        Err(Error::Rejected { address, reason })
    }
}
