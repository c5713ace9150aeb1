//! A non-blocking stream socket that any thread may write to, and that forks don't inherit.

use std::{
    fmt,
    io::{self, IoSlice, Read},
    net::Shutdown,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use actix_mesh_runtime::CloseOnFork;
use parking_lot::Mutex;
use socket2::{SockAddr, TcpKeepalive, Type};
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf, unix::AsyncFd};

use super::{
    congestion,
    side::Side,
    tls::{ChannelBinding, Tls},
};

/// How often TCP keepalive probes a quiet connection.
const PROBE_EVERY: Duration = Duration::from_secs(5);
/// Ten minutes' worth: judging a silent peer is left to its link.
const UNANSWERED_PROBES: u32 = 120;

/// A non-blocking stream socket that belongs to no runtime, and that forked children don't keep.
pub type Socket = CloseOnFork<socket2::Socket>;

/// A new non-blocking socket of the kind that `address` needs.
pub(super) fn socket_for(address: &SockAddr) -> io::Result<Socket> {
    let socket = socket2::Socket::new(address.domain(), Type::STREAM.nonblocking(), None)?;
    Ok(CloseOnFork::new(socket))
}

/// Both ends probe, since one that only waits would never learn of a reset that it missed.
fn set_tcp_options(socket: &socket2::Socket) -> io::Result<()> {
    let probes = TcpKeepalive::new()
        .with_time(PROBE_EVERY)
        .with_interval(PROBE_EVERY)
        .with_retries(UNANSWERED_PROBES);

    socket.set_tcp_keepalive(&probes)?;
    socket.set_tcp_nodelay(true)
}

/// Fills `into` from `offset` bytes into the slices.
fn gather(slices: &[IoSlice<'_>], mut offset: usize, mut into: &mut [u8]) {
    for slice in slices {
        let from = slice.get(offset..).unwrap_or_default();
        offset = offset.saturating_sub(slice.len());

        let count = from.len().min(into.len());
        let (filled, rest) = into.split_at_mut(count);
        filled.copy_from_slice(&from[..count]);
        into = rest;
    }
}

/// A connection to another proc as a tokio stream. It encrypts if the connection has TLS.
///
/// Get one from [`Connection::into_stream`](crate::plugin::Connection::into_stream).
///
/// - **Flush it** before you wait for an answer, or drop it. Under TLS, a write may leave bytes in
///   a buffer. `shutdown` flushes too.
/// - **Mark the end of your data**, with a length for instance. TLS vouches for every byte that is
///   read, but not for the end of the stream, which looks the same if the connection was cut.
pub struct Stream {
    socket: AsyncFd<Socket>,
    /// It is behind a lock because any thread may write to a link's stream.
    tls: Option<Mutex<Box<Tls>>>,
}

impl Stream {
    /// Takes over a socket that is connected already.
    pub(crate) fn new(socket: socket2::Socket) -> io::Result<Self> {
        let socket = CloseOnFork::new(socket);
        socket.set_nonblocking(true)?;
        if !socket.local_addr()?.is_unix() {
            set_tcp_options(&socket)?;
        }

        Self::from_parts(socket, None)
    }

    pub(super) async fn connect(address: &SockAddr) -> io::Result<Self> {
        let socket = socket_for(address)?;
        if let Some(peer) = address.as_socket() {
            set_tcp_options(&socket)?;
            congestion::before_dialling(&socket, peer.ip());
        }

        if let Err(error) = socket.connect(address)
            && error.raw_os_error() != Some(libc::EINPROGRESS)
        {
            return Err(error);
        }

        // The socket becomes writable once the attempt has ended, well or badly.
        let stream = Self::from_parts(socket, None)?;
        stream.socket.writable().await?.retain_ready();
        if let Some(error) = stream.socket().take_error()? {
            return Err(error);
        }

        // Dialling a free local port can make TCP connect the socket to itself.
        if !address.is_unix() && stream.socket().local_addr()? == *address {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        Ok(stream)
    }

    /// Registers the socket with the current runtime.
    pub(super) fn from_parts(socket: Socket, tls: Option<Box<Tls>>) -> io::Result<Self> {
        Ok(Self {
            socket: socket.register()?,
            tls: tls.map(Mutex::new),
        })
    }

    /// Takes the socket away from its runtime.
    pub(super) fn into_parts(self) -> (Socket, Option<Box<Tls>>) {
        (self.socket.into_inner(), self.tls.map(Mutex::into_inner))
    }

    /// Encrypts all that follows.
    pub(super) async fn start_tls(&mut self, side: Side) -> io::Result<ChannelBinding> {
        let (tls, binding) = Tls::start(self, side).await?;
        self.tls = Some(Mutex::new(Box::new(tls)));
        Ok(binding)
    }

    pub(crate) fn socket(&self) -> &socket2::Socket {
        self.socket.get_ref()
    }

    /// Takes what fits now, from any thread. Under TLS, call it again until [`Self::is_flushed`],
    /// if need be with nothing.
    pub(crate) fn try_write(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let socket = self.socket();

        if let Some(tls) = &self.tls {
            let len = slices.iter().map(|slice| slice.len()).sum();
            let fill = |offset, into: &mut [u8]| gather(slices, offset, into);
            return tls.lock().send(socket, len, fill);
        }

        match slices {
            [only] => socket.send_with_flags(only, libc::MSG_NOSIGNAL),
            _ => socket.send_vectored_with_flags(slices, libc::MSG_NOSIGNAL),
        }
    }

    /// Whether the kernel has all that was taken.
    pub(crate) fn is_flushed(&self) -> bool {
        self.tls.as_ref().is_none_or(|tls| tls.lock().is_flushed())
    }

    /// Runs `write` until it no longer would block.
    pub(crate) async fn write_with<T>(
        &self,
        mut write: impl FnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        self.socket.async_io(Interest::WRITABLE, |_| write()).await
    }

    fn poll_write_with<T>(
        &self,
        cx: &mut Context<'_>,
        mut write: impl FnMut() -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        loop {
            let mut ready = ready!(self.socket.poll_write_ready(cx))?;
            if let Ok(result) = ready.try_io(|_| write()) {
                return Poll::Ready(result);
            }
        }
    }

    /// Reads what has come. Zero bytes mean the end of the stream.
    pub(crate) fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        into: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        if let Some(tls) = &self.tls {
            return self.poll_decrypt(cx, &mut tls.lock(), into);
        }

        loop {
            let mut ready = ready!(self.socket.poll_read_ready(cx))?;
            let Ok(result) = ready.try_io(|_| self.socket().read(into)) else {
                continue;
            };
            let count = result?;

            // A short read emptied the socket: spare the call that would only say so.
            if 0 < count && count < into.len() {
                ready.clear_ready();
            }
            return Poll::Ready(Ok(count));
        }
    }

    fn poll_decrypt(
        &self,
        cx: &mut Context<'_>,
        tls: &mut Tls,
        into: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        loop {
            let count = tls.decrypt(into.len(), |offset, bytes| {
                into[offset..][..bytes.len()].copy_from_slice(bytes);
            })?;
            if count > 0 || into.is_empty() {
                return Poll::Ready(Ok(count));
            }

            // No whole record is left, so more must come from the socket.
            let mut ready = ready!(self.socket.poll_read_ready(cx))?;
            let Ok(result) = ready.try_io(|_| tls.receive(self.socket())) else {
                continue;
            };
            if result? == 0 {
                return Poll::Ready(Ok(0));
            }
            if tls.has_emptied_socket() {
                ready.clear_ready();
            }
        }
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let count = ready!(self.poll_recv(cx, into.initialize_unfilled()))?;
        into.advance(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_with(cx, || self.try_write(&[IoSlice::new(bytes)]))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match &self.tls {
            Some(tls) => self.poll_write_with(cx, || tls.lock().flush(self.socket())),
            None => Poll::Ready(Ok(())),
        }
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.as_mut().poll_flush(cx))?;
        Poll::Ready(self.socket().shutdown(Shutdown::Write))
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream")
            .field("socket", self.socket())
            .field("is_encrypted", &self.tls.is_some())
            .finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn both_ends_probe_a_quiet_connection() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let dialled = Stream::connect(&listener.local_addr().unwrap().into())
            .await
            .unwrap();
        let accepted = Stream::new(listener.accept().unwrap().0.into()).unwrap();

        for socket in [dialled.socket(), accepted.socket()] {
            assert!(socket.keepalive().unwrap());
            assert_eq!(socket.tcp_keepalive_time().unwrap(), PROBE_EVERY);
        }
    }
}
