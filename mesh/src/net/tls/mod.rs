//! TLS 1.3 on a non-blocking socket, run by whichever thread uses that socket.
//!
//! The certificate is a throwaway and nobody checks who it names. The peer is authenticated by the mesh's handshake,
//! which signs this session's exported key with the secret (channel binding, as in RFC 9266).

mod config;

use std::{
    io::{self, BufRead, IoSlice, Read, Write},
    ops::Range,
};

use socket2::Socket;

use super::Side;

const EXPORT_LABEL: &[u8] = b"EXPORTER-Channel-Binding";
/// The most that one system call moves. It is many records, and stays in the cache.
const BATCH: usize = 256 << 10;

/// One connection's session. Every method returns at once, with `WouldBlock` if the socket isn't ready.
pub struct Tls {
    session: rustls::Connection,
    /// rustls would read a socket 4 KiB at a time.
    received: Box<[u8]>,
    unread: Range<usize>,
}

/// Writes to a socket without raising SIGPIPE.
struct Quietly<'a>(&'a Socket);

impl Write for Quietly<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.send_with_flags(bytes, libc::MSG_NOSIGNAL)
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.send_vectored_with_flags(slices, libc::MSG_NOSIGNAL)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Tls {
    pub(super) fn new(side: Side) -> io::Result<Self> {
        let mut session = config::connection(side)?;
        session.set_buffer_limit(Some(BATCH));
        Ok(Self {
            session,
            received: vec![0; BATCH].into(),
            unread: 0..0,
        })
    }

    /// The key that only this session's two ends have, once they have agreed on it.
    pub(super) fn exported_key(&self) -> io::Result<Option<[u8; 32]>> {
        if self.session.is_handshaking() {
            return Ok(None);
        }
        let key = self
            .session
            .export_keying_material([0; 32], EXPORT_LABEL, None);
        key.map(Some).map_err(io::Error::other)
    }

    /// Encrypts some of `slices`, and says how much. What the socket doesn't take at once waits for [`Self::flush`].
    pub fn send(&mut self, socket: &Socket, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.flush(socket)?;
        let count = self.session.writer().write_vectored(slices)?;
        match self.flush(socket) {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
            _ => Ok(count),
        }
    }

    /// Whether all that was encrypted has left.
    pub fn is_flushed(&self) -> bool {
        !self.session.wants_write()
    }

    /// Sends all that was encrypted.
    pub fn flush(&mut self, socket: &Socket) -> io::Result<()> {
        while self.session.wants_write() {
            self.session.write_tls(&mut Quietly(socket))?;
        }
        Ok(())
    }

    /// Reads the socket once. To be called when [`Self::decrypt`] has no more. Zero is the connection's end.
    pub fn receive(&mut self, mut socket: &Socket) -> io::Result<usize> {
        debug_assert!(self.unread.is_empty());
        self.unread = 0..socket.read(&mut self.received)?;
        Ok(self.unread.len())
    }

    /// Whether the last [`Self::receive`] left nothing in the socket.
    pub(super) fn has_emptied_socket(&self) -> bool {
        (1..BATCH).contains(&self.unread.end)
    }

    /// Hands up to `limit` bytes of what has been received to `take`, in pieces, each with its offset. Says how many.
    pub fn decrypt(
        &mut self,
        limit: usize,
        mut take: impl FnMut(usize, &[u8]),
    ) -> io::Result<usize> {
        let mut done = 0;
        while done < limit {
            let mut reader = self.session.reader();
            match reader.fill_buf() {
                Ok([]) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(bytes) => {
                    let count = bytes.len().min(limit - done);
                    take(done, &bytes[..count]);
                    reader.consume(count);
                    done += count;
                }
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
                Err(_) if self.unread.is_empty() => break,
                Err(_) => self.open_next()?,
            }
        }
        Ok(done)
    }

    /// Gives rustls the next received bytes. False if there are none.
    pub(super) fn advance_handshake(&mut self) -> io::Result<bool> {
        if self.unread.is_empty() {
            return Ok(false);
        }
        self.open_next().map(|()| true)
    }

    fn open_next(&mut self) -> io::Result<()> {
        let mut unread = &self.received[self.unread.clone()];
        self.unread.start += self.session.read_tls(&mut unread)?;
        match self.session.process_new_packets() {
            Ok(state) if state.peer_has_closed() => Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(_) => Ok(()),
            Err(error) => Err(io::Error::new(io::ErrorKind::InvalidData, error)),
        }
    }
}
