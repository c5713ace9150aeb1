//! Accepts connections, and bounds those that have not proved themselves.

use std::{collections::VecDeque, io, net::SocketAddr, sync::Arc, time::Duration};

use actix_mesh_runtime::CloseOnFork;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{SockAddr, Type};
use tokio::{
    io::{Interest, unix::AsyncFd},
    task::AbortHandle,
};

use super::{Credentials, PeerStream, Purpose, Socket, Stream};
use crate::{
    ProcId, Rejection,
    limits::{HANDSHAKE_TIMEOUT, MAX_HANDSHAKES},
};

/// Decides who gets in, and takes over their connections.
pub(crate) trait Acceptor: Send + Sync + 'static {
    fn credentials(&self) -> &Credentials;
    fn admit(&self, caller: ProcId, purpose: &Purpose) -> Result<(), Rejection>;
    fn enter(self: Arc<Self>, caller: PeerStream, purpose: Purpose);
}

pub(crate) struct Listener(AsyncFd<Socket>);

impl Listener {
    pub fn bind(address: &SockAddr) -> io::Result<Self> {
        let socket = CloseOnFork::new(socket2::Socket::new(
            address.domain(),
            Type::STREAM.nonblocking(),
            None,
        )?);
        if !address.is_unix() {
            socket.set_reuse_address(true)?;
        }
        socket.bind(address)?;
        socket.listen(i32::MAX)?;
        socket.register().map(Self)
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.0
            .get_ref()
            .local_addr()?
            .as_socket()
            .ok_or_else(|| io::Error::other("not an IP socket"))
    }

    /// Serves until it is dropped.
    pub async fn serve(self, acceptor: Arc<impl Acceptor>) {
        let mut pending = VecDeque::<AbortHandle>::new();
        loop {
            let accepted = self.0.async_io(Interest::READABLE, accept).await;
            if let Err(error) = &accepted {
                tracing::warn!(%error, "can't accept a connection; if descriptors ran out, raise ulimit -n");
                // Time for members to finish their handshakes, before one is ended to make room.
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
            pending.retain(|handshake| !handshake.is_finished());
            // A member's handshake takes a moment, so the oldest is the likeliest stranger.
            if (pending.len() >= MAX_HANDSHAKES || accepted.is_err())
                && let Some(oldest) = pending.pop_front()
            {
                oldest.abort();
            }
            if let Ok((stream, from)) = accepted {
                pending
                    .push_back(tokio::spawn(greet(acceptor.clone(), stream, from)).abort_handle());
            }
            tokio::task::yield_now().await;
        }
    }
}

fn accept(listener: &Socket) -> io::Result<(Stream, SockAddr)> {
    let is_idle = || {
        poll(
            &mut [PollFd::new(listener, PollFlags::IN)],
            Some(&Timespec::default()),
        ) == Ok(0)
    };
    match listener.accept() {
        Ok((socket, from)) => Ok((Stream::new(socket)?, from)),
        // With no descriptor to spare, it fails even when nobody is waiting for one.
        Err(error) if error.kind() != io::ErrorKind::WouldBlock && is_idle() => {
            Err(io::ErrorKind::WouldBlock.into())
        }
        Err(error) => Err(error),
    }
}

async fn greet(acceptor: Arc<impl Acceptor>, stream: Stream, from: SockAddr) {
    let handshake = acceptor
        .credentials()
        .accept(stream, |caller, purpose| acceptor.admit(caller, purpose));
    match tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake).await {
        Ok(Ok((caller, purpose))) => acceptor.enter(caller, purpose),
        Ok(Err(error)) => {
            tracing::debug!(from = ?from.as_socket(), %error, "turned a connection away")
        }
        Err(_) => tracing::debug!(from = ?from.as_socket(), "closed a silent connection"),
    }
}
