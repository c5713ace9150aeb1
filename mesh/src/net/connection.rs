//! A connection as a plugin gets it.

use std::{fmt, io};

use tokio::runtime::Handle;

use super::{
    stream::{Socket, Stream},
    tls::Tls,
};

/// A connection to another proc, which has proved that it holds the mesh's secret.
///
/// It comes from [`open_stream`](crate::plugin::ProcExt::open_stream) or
/// [`serve_streams`](crate::plugin::ProcExt::serve_streams), and belongs to no runtime yet. Turn it
/// into what you need:
///
/// | To | Call |
/// |---|---|
/// | read and write bytes, encrypted as the proc's settings require | [`into_stream`](Self::into_stream) |
/// | pass descriptors to a proc on this host | [`into_unix_socket`](Self::into_unix_socket) |
/// | drive the socket and its encryption yourself | [`into_parts`](Self::into_parts) |
pub struct Connection {
    socket: Socket,
    /// If there is a session, all bytes must go through it. A Unix socket has none.
    tls: Option<Box<Tls>>,
}

impl Connection {
    pub(crate) fn from_stream(stream: Stream) -> Self {
        let (socket, tls) = stream.into_parts();
        Self { socket, tls }
    }

    /// Whether it runs under TLS. By default it does exactly if it leaves the host.
    pub fn is_encrypted(&self) -> bool {
        self.tls.is_some()
    }

    /// Makes a tokio stream of it, which applies its TLS if it has any.
    ///
    /// The stream belongs to the tokio runtime that this is called in. Outside of one, this fails.
    pub fn into_stream(self) -> io::Result<Stream> {
        Handle::try_current().map_err(io::Error::other)?;
        Stream::from_parts(self.socket, self.tls)
    }

    /// Its bare socket, if that is a Unix socket, whose bytes can't leave the host.
    ///
    /// For any other connection this fails with [`io::ErrorKind::InvalidInput`]. The peer chooses
    /// how it connects, so a service that is meant for one host should start with this.
    pub fn into_unix_socket(self) -> io::Result<Socket> {
        if !self.socket.local_addr()?.is_unix() {
            let reason = "the connection is not on a Unix socket; open it with Reach::SameHost";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, reason));
        }
        Ok(self.socket)
    }

    /// Its socket and its TLS session, for a plugin that moves bytes without a buffer in between.
    ///
    /// If there is a session, **every byte must go through it**. What is written straight to the
    /// socket crosses the network in the clear, and breaks the peer's session.
    pub fn into_parts(self) -> (Socket, Option<Box<Tls>>) {
        (self.socket, self.tls)
    }
}

/// A connection with no TLS and no handshake, as a plugin's own tests need.
impl From<Socket> for Connection {
    fn from(socket: Socket) -> Self {
        Self { socket, tls: None }
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("socket", &*self.socket)
            .field("is_encrypted", &self.is_encrypted())
            .finish()
    }
}
