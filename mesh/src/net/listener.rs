//! Accepts connections, and bounds those that have not proved themselves.
//!
//! Anybody can connect, so a connection costs little until its handshake has ended: there are at
//! most [`MAX_HANDSHAKES`] such at a time, each for at most [`HANDSHAKE_TIMEOUT`].

use std::{collections::VecDeque, io, net::SocketAddr, sync::Arc, time::Duration};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::SockAddr;
use tokio::{
    io::{Interest, unix::AsyncFd},
    task::AbortHandle,
    time::{sleep, timeout},
};

use super::{
    congestion::{HostDefault, stop_pacing},
    handshake::{Credentials, PeerStream, Purpose, Terms},
    stream::{Socket, Stream, socket_for},
};
use crate::{
    ProcId, Rejection,
    limits::{HANDSHAKE_TIMEOUT, MAX_HANDSHAKES},
};

/// After a failed accept: time for members to finish their handshakes, before one is ended to
/// make room.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(50);

/// Decides who gets in, and takes over their connections.
pub(crate) trait Acceptor: Send + Sync + 'static {
    fn credentials(&self) -> &Credentials;

    /// Decides on a peer that has proved the secret. The peer is told of a rejection.
    ///
    /// `terms` are the peer's, if it knows whom it has dialled. The result is this end's. `None`
    /// hangs up with no answer.
    fn admit(
        &self,
        peer: ProcId,
        terms: Option<Terms>,
        purpose: &Purpose,
    ) -> Option<Result<Terms, Rejection>>;

    /// Takes the connection of a peer that was admitted.
    fn take_over(self: Arc<Self>, peer: PeerStream, purpose: Purpose);
}

/// A listening TCP or Unix socket.
pub(crate) struct Listener {
    socket: AsyncFd<Socket>,
    /// Set if the socket has another congestion control than this.
    host_default: Option<HostDefault>,
}

impl Listener {
    /// Must be called within a tokio runtime.
    pub fn bind(address: &SockAddr) -> io::Result<Self> {
        let socket = socket_for(address)?;
        let mut host_default = None;
        if !address.is_unix() {
            socket.set_reuse_address(true)?;
            host_default = stop_pacing(&socket);
        }

        socket.bind(address)?;
        socket.listen(i32::MAX)?;
        Ok(Self {
            socket: socket.register()?,
            host_default,
        })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        let address = self.socket.get_ref().local_addr()?;
        address
            .as_socket()
            .ok_or_else(|| io::Error::other("not an IP socket"))
    }

    /// Serves until it is dropped.
    pub async fn serve(self, acceptor: Arc<impl Acceptor>) {
        let mut handshakes = VecDeque::<AbortHandle>::new();

        loop {
            let accepted = self.socket.async_io(Interest::READABLE, accept).await;
            if let Err(error) = &accepted {
                tracing::warn!(
                    %error,
                    "can't accept a connection; if descriptors ran out, raise ulimit -n"
                );
                sleep(PAUSE_AFTER_FAILURE).await;
            }

            // A member's handshake takes a moment, so the oldest is the likeliest stranger.
            handshakes.retain(|handshake| !handshake.is_finished());
            let needs_room = handshakes.len() >= MAX_HANDSHAKES || accepted.is_err();
            if needs_room && let Some(oldest) = handshakes.pop_front() {
                oldest.abort();
            }

            if let Ok((stream, from)) = accepted {
                if let (Some(default), Some(peer)) = (&self.host_default, from.as_socket()) {
                    default.restore_if_remote(stream.socket(), peer.ip());
                }

                let handshake = tokio::spawn(shake_hands(acceptor.clone(), stream, from));
                handshakes.push_back(handshake.abort_handle());
            }
            tokio::task::yield_now().await;
        }
    }
}

fn accept(listener: &Socket) -> io::Result<(Stream, SockAddr)> {
    match listener.accept() {
        Ok((socket, from)) => Ok((Stream::new(socket)?, from)),
        // With no descriptor to spare, it fails even when nobody is waiting for one.
        Err(error) if error.kind() != io::ErrorKind::WouldBlock && is_idle(listener) => {
            Err(io::ErrorKind::WouldBlock.into())
        }
        Err(error) => Err(error),
    }
}

/// Whether no connection is waiting to be accepted.
fn is_idle(listener: &Socket) -> bool {
    let mut watched = [PollFd::new(listener, PollFlags::IN)];
    let at_once = Timespec::default();
    poll(&mut watched, Some(&at_once)) == Ok(0)
}

async fn shake_hands(acceptor: Arc<impl Acceptor>, stream: Stream, from: SockAddr) {
    let admit = |peer, terms, purpose: &Purpose| acceptor.admit(peer, terms, purpose);
    let handshake = acceptor.credentials().accept(stream, admit);

    let from = from.as_socket();
    match timeout(HANDSHAKE_TIMEOUT, handshake).await {
        Ok(Ok((peer, purpose))) => acceptor.take_over(peer, purpose),
        Ok(Err(error)) => tracing::debug!(?from, %error, "turned a connection away"),
        Err(_) => tracing::debug!(?from, "closed a silent connection"),
    }
}
