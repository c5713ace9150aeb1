//! A connection's socket, plain or under TLS. Encryption runs on the thread that moves the bytes.
//!
//! The `try_` methods never block, so a caller may have memory pinned during one. All waiting is in
//! [`Stream::retry`], between two tries.

use std::{
    future::poll_fn,
    io,
    os::fd::AsFd,
    task::{Poll, ready},
};

use actix_mesh::plugin::{Connection, Socket, Tls};
use tokio::io::{Interest, unix::AsyncFd};

use crate::memory::Span;

pub(super) struct Stream {
    socket: AsyncFd<Socket>,
    tls: Option<Box<Tls>>,
}

impl Stream {
    /// Registers the socket with the current runtime.
    pub fn new(connection: Connection) -> io::Result<Self> {
        let (socket, tls) = connection.into_parts();
        Ok(Self {
            socket: socket.register()?,
            tls,
        })
    }

    pub fn socket(&self) -> &Socket {
        self.socket.get_ref()
    }

    /// Whether it has no TLS.
    pub fn is_plain(&self) -> bool {
        self.tls.is_none()
    }

    /// Repeats `attempt` while it would block, each time the socket is ready for `interest`.
    ///
    /// It is tried before the runtime is asked, so that a caller that polls for a reply needn't
    /// wait for another thread to notice it.
    pub async fn retry<T>(
        &mut self,
        interest: Interest,
        mut attempt: impl FnMut(&mut Self) -> io::Result<T>,
    ) -> io::Result<T> {
        poll_fn(|cx| {
            loop {
                match attempt(self) {
                    Err(error) if would_block(&error) => {}
                    result => return Poll::Ready(result),
                }

                let readiness = if interest.is_writable() {
                    self.socket.poll_write_ready(cx)
                } else {
                    self.socket.poll_read_ready(cx)
                };
                ready!(readiness)?.clear_ready();
            }
        })
        .await
    }

    /// Takes what fits now, and says how much that was. Some of it may wait for [`Self::flush`].
    pub fn try_send(&mut self, from: Span<'_>) -> io::Result<usize> {
        let socket = self.socket.get_ref();
        let Some(tls) = &mut self.tls else {
            return from.send_to(socket.as_fd());
        };

        tls.send(socket, from.len(), |offset, record| {
            let part = from.slice(offset, record.len());
            Span::from(record).copy_from(part);
        })
    }

    /// Sends what TLS has encrypted, but the socket has not taken yet.
    pub async fn flush(&mut self) -> io::Result<()> {
        let attempt = |stream: &mut Self| match &mut stream.tls {
            Some(tls) => tls.flush(stream.socket.get_ref()),
            None => Ok(()),
        };
        self.retry(Interest::WRITABLE, attempt).await
    }

    /// Receives at least a byte, and says how many. The end of the stream is an error.
    ///
    /// Under TLS, only bytes that have been authenticated land, and past the cache if `is_bulk`.
    pub fn try_receive(&mut self, into: Span<'_>, is_bulk: bool) -> io::Result<usize> {
        let socket = self.socket.get_ref();
        let Some(tls) = &mut self.tls else {
            return match into.receive_from(socket.as_fd())? {
                0 => Err(closed()),
                count => Ok(count),
            };
        };

        loop {
            let count = tls.decrypt(into.len(), |offset, plaintext| {
                let part = into.slice(offset, plaintext.len());
                if is_bulk {
                    part.stream_from(plaintext.into());
                } else {
                    part.copy_from(plaintext.into());
                }
            })?;
            if count > 0 {
                return Ok(count);
            }

            // No whole record has come yet.
            if tls.receive(socket)? == 0 {
                return Err(closed());
            }
        }
    }
}

/// Whether a call that failed like this should just be made again.
pub(super) fn would_block(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
    )
}

fn closed() -> io::Error {
    io::Error::new(
        io::ErrorKind::UnexpectedEof,
        "the other proc closed the connection",
    )
}
