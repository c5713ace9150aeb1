//! A connection's socket, plain or under TLS. Encryption runs on the thread that moves the bytes.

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

pub(super) fn would_block<T>(result: &io::Result<T>) -> bool {
    result.as_ref().is_err_and(|error| {
        matches!(
            error.kind(),
            io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
        )
    })
}

fn closed() -> io::Error {
    io::Error::new(
        io::ErrorKind::UnexpectedEof,
        "the other proc closed the connection",
    )
}

impl Stream {
    pub fn new(connection: Connection) -> io::Result<Self> {
        Ok(Self {
            socket: connection.socket.register()?,
            tls: connection.tls,
        })
    }

    pub fn socket(&self) -> &Socket {
        self.socket.get_ref()
    }

    pub fn is_plain(&self) -> bool {
        self.tls.is_none()
    }

    /// Repeats `attempt` while it would block. It is tried before the runtime is asked, so that a caller that polls for a
    /// reply needn't wait for another thread.
    pub async fn retry<T>(
        &mut self,
        interest: Interest,
        mut attempt: impl FnMut(&mut Self) -> io::Result<T>,
    ) -> io::Result<T> {
        poll_fn(|cx| {
            loop {
                let result = attempt(self);
                if !would_block(&result) {
                    return Poll::Ready(result);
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

    /// Takes what fits now. Some of that may wait for [`Self::flush`].
    pub fn try_send(&mut self, from: Span<'_>) -> io::Result<usize> {
        let socket = self.socket.get_ref();
        match &mut self.tls {
            None => from.send_to(socket.as_fd()),
            Some(tls) => tls.send(socket, from.len(), |offset, into| {
                let piece = from.slice(offset, into.len());
                Span::from(into).copy_from(piece);
            }),
        }
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        let attempt = |stream: &mut Self| match &mut stream.tls {
            Some(tls) => tls.flush(stream.socket.get_ref()),
            None => Ok(()),
        };
        self.retry(Interest::WRITABLE, attempt).await
    }

    /// Receives at least a byte. Under TLS, only bytes that have been authenticated land: past the cache if `is_bulk`.
    pub fn try_receive(&mut self, into: Span<'_>, is_bulk: bool) -> io::Result<usize> {
        let socket = self.socket.get_ref();
        let Some(tls) = &mut self.tls else {
            return match into.receive_from(socket.as_fd())? {
                0 => Err(closed()),
                count => Ok(count),
            };
        };
        loop {
            let count = tls.decrypt(into.len(), |offset, bytes| {
                let piece = into.slice(offset, bytes.len());
                if is_bulk {
                    piece.stream_from(bytes.into());
                } else {
                    piece.copy_from(bytes.into());
                }
            })?;
            if count > 0 {
                return Ok(count);
            }
            if tls.receive(socket)? == 0 {
                return Err(closed());
            }
        }
    }
}
