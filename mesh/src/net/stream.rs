//! A non-blocking stream socket that any thread may write to, and that forks don't inherit.

use std::{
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

use super::{Side, Tls};
use crate::ProcId;

const PROBE_EVERY: Duration = Duration::from_secs(5);
/// Ten minutes' worth: judging a silent peer is left to its link.
const UNANSWERED_PROBES: u32 = 120;

/// A connected, authenticated, non-blocking stream socket, bound to no runtime.
pub type Socket = CloseOnFork<socket2::Socket>;

/// A stream that a plugin has taken over.
#[non_exhaustive]
pub struct Connection {
    /// Its socket.
    pub socket: Socket,
    /// If there is one, all bytes must go through it. A Unix socket has none.
    pub tls: Option<Box<Tls>>,
}

impl From<Socket> for Connection {
    fn from(socket: Socket) -> Self {
        Self { socket, tls: None }
    }
}

/// A proc's abstract Unix socket. Only its own network namespace can reach it.
pub(crate) fn local_address(proc: ProcId) -> io::Result<SockAddr> {
    SockAddr::unix(format!(
        "\0actix-mesh/{}/{:016x}",
        proc.address().port(),
        proc.incarnation()
    ))
}

/// Both ends probe, since one that only waits would never learn of a reset that it missed.
fn tune(socket: &socket2::Socket) -> io::Result<()> {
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
        let (filled, rest) = into.split_at_mut(from.len().min(into.len()));
        filled.copy_from_slice(&from[..filled.len()]);
        into = rest;
    }
}

pub(crate) struct Stream {
    socket: AsyncFd<Socket>,
    tls: Option<Mutex<Box<Tls>>>,
}

impl Stream {
    pub fn new(socket: socket2::Socket) -> io::Result<Self> {
        let socket = CloseOnFork::new(socket);
        socket.set_nonblocking(true)?;
        if !socket.local_addr()?.is_unix() {
            tune(&socket)?;
        }
        Self::register(socket)
    }

    fn register(socket: Socket) -> io::Result<Self> {
        Ok(Self {
            socket: socket.register()?,
            tls: None,
        })
    }

    pub async fn connect(address: &SockAddr) -> io::Result<Self> {
        let socket = CloseOnFork::new(socket2::Socket::new(
            address.domain(),
            Type::STREAM.nonblocking(),
            None,
        )?);
        if !address.is_unix() {
            tune(&socket)?;
        }
        match socket.connect(address) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
            _ => {}
        }
        let stream = Self::register(socket)?;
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

    /// Encrypts all that follows. Gives a value that only the two ends of this session have.
    pub(super) async fn start_tls(&mut self, side: Side) -> io::Result<[u8; 32]> {
        let (tls, binding) = Tls::start(self, side).await?;
        self.tls = Some(Mutex::new(Box::new(tls)));
        Ok(binding)
    }

    pub fn socket(&self) -> &socket2::Socket {
        self.socket.get_ref()
    }

    pub fn into_connection(self) -> Connection {
        Connection {
            socket: self.socket.into_inner(),
            tls: self.tls.map(Mutex::into_inner),
        }
    }

    /// Takes what fits now, from any thread. Under TLS, call it again until [`Self::is_flushed`], if need be with nothing.
    pub fn try_write(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        match (&self.tls, slices) {
            (Some(tls), _) => {
                let len = slices.iter().map(|slice| slice.len()).sum();
                tls.lock().send(self.socket(), len, |offset, into| {
                    gather(slices, offset, into)
                })
            }
            (None, [only]) => self.socket().send_with_flags(only, libc::MSG_NOSIGNAL),
            (None, _) => self
                .socket()
                .send_vectored_with_flags(slices, libc::MSG_NOSIGNAL),
        }
    }

    /// Whether the kernel has all that was taken.
    pub fn is_flushed(&self) -> bool {
        self.tls.as_ref().is_none_or(|tls| tls.lock().is_flushed())
    }

    /// Runs `write` until it no longer would block.
    pub async fn write_with<T>(&self, mut write: impl FnMut() -> io::Result<T>) -> io::Result<T> {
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

    pub fn poll_recv(&self, cx: &mut Context<'_>, into: &mut [u8]) -> Poll<io::Result<usize>> {
        if let Some(tls) = &self.tls {
            return self.poll_decrypt(cx, &mut tls.lock(), into);
        }
        loop {
            let mut ready = ready!(self.socket.poll_read_ready(cx))?;
            if let Ok(result) = ready.try_io(|_| self.socket().read(into)) {
                // A short read emptied the socket: spare the call that would only say so.
                if result
                    .as_ref()
                    .is_ok_and(|count| (1..into.len()).contains(count))
                {
                    ready.clear_ready();
                }
                return Poll::Ready(result);
            }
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

            let mut ready = ready!(self.socket.poll_read_ready(cx))?;
            match ready.try_io(|_| tls.receive(self.socket())) {
                Ok(end @ (Ok(0) | Err(_))) => return Poll::Ready(end),
                Ok(Ok(_)) if tls.has_emptied_socket() => ready.clear_ready(),
                _ => {}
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
        self.poll_recv(cx, into.initialize_unfilled())
            .map_ok(|count| into.advance(count))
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

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.socket().shutdown(Shutdown::Write))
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
