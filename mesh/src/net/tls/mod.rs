//! TLS 1.3 on a non-blocking socket, run by whichever thread uses that socket.
//!
//! rustls does the handshake and derives every key. It then hands the [records] over, as it would
//! to the kernel's TLS. They are encrypted and decrypted in the buffers that the socket uses, which
//! spares three copies of every byte.
//!
//! The certificate is a throwaway and nobody checks who it names. The peer is authenticated by the
//! mesh's handshake, which signs a hash of this session's keys with the secret. A man in the middle
//! has two sessions, and so two hashes.

mod config;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod handshake;
mod records;

use std::{
    fmt,
    io::{self, Read},
    ops::Range,
};

use socket2::Socket;
use tokio::io::{AsyncRead, AsyncWrite};

pub(super) use self::handshake::ChannelBinding;
use self::records::{FULL_RECORD, HEADER, MAX_CONTENT, Records};
use super::side::Side;

/// What one system call moves stays in the cache.
const SEND_BUFFER: usize = 8 * FULL_RECORD;
const RECEIVE_BUFFER: usize = 16 * FULL_RECORD;

/// The TLS session of one [`Connection`](crate::plugin::Connection), for plugins that drive a
/// socket themselves. Others use a [`Stream`](crate::plugin::Stream), which does this for them.
///
/// Always pass the socket that the session came with. No method waits: one that needs the socket
/// fails with [`WouldBlock`](io::ErrorKind::WouldBlock) if that isn't ready, and can be called
/// again once it is. After any other error, close the connection.
///
/// - To write, call [`send`](Self::send) until it has taken all, and then [`flush`](Self::flush).
/// - To read, call [`decrypt`](Self::decrypt). When that gives nothing, call
///   [`receive`](Self::receive) and try again.
pub struct Tls {
    records: Records,
    outgoing: Box<[u8]>,
    /// In `outgoing`: the sealed records that the socket has not taken yet.
    unsent: Range<usize>,
    incoming: Box<[u8]>,
    /// In `incoming`: what is left of the last record that was opened.
    opened: Range<usize>,
    /// In `incoming`: the records after that, of which the last may be incomplete.
    unopened: Range<usize>,
}

impl Tls {
    /// Runs the TLS handshake.
    pub(super) async fn start(
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
        side: Side,
    ) -> io::Result<(Self, ChannelBinding)> {
        let (records, binding) = handshake::run(stream, side).await?;

        let tls = Self {
            records,
            outgoing: vec![0; SEND_BUFFER].into(),
            unsent: 0..0,
            incoming: vec![0; RECEIVE_BUFFER].into(),
            opened: 0..0,
            unopened: 0..0,
        };
        Ok((tls, binding))
    }

    /// Encrypts up to `len` bytes, and says how many. `fill` supplies them in pieces: it gets each
    /// piece's offset, and must fill the slice.
    ///
    /// What the socket doesn't take at once waits for [`flush`](Self::flush).
    pub fn send(
        &mut self,
        socket: &Socket,
        len: usize,
        mut fill: impl FnMut(usize, &mut [u8]),
    ) -> io::Result<usize> {
        self.flush(socket)?;
        self.unsent = 0..self.records.update_key_if_due(&mut self.outgoing)?;

        let mut done = 0;
        while done < len && SEND_BUFFER - self.unsent.end >= FULL_RECORD {
            let record = &mut self.outgoing[self.unsent.end..];
            let count = (len - done).min(MAX_CONTENT);
            fill(done, &mut record[HEADER..][..count]);
            self.unsent.end += self.records.seal(record, count)?;
            done += count;
        }

        match self.flush(socket) {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
            _ => Ok(done),
        }
    }

    /// Whether all that was encrypted has left.
    pub fn is_flushed(&self) -> bool {
        self.unsent.is_empty()
    }

    /// Sends all that was encrypted.
    pub fn flush(&mut self, socket: &Socket) -> io::Result<()> {
        while !self.unsent.is_empty() {
            let unsent = &self.outgoing[self.unsent.clone()];
            self.unsent.start += socket.send_with_flags(unsent, libc::MSG_NOSIGNAL)?;
        }
        Ok(())
    }

    /// Reads the socket once, and says how many encrypted bytes came. Zero means that the
    /// connection has ended.
    ///
    /// # Panics
    ///
    /// If [`decrypt`](Self::decrypt) is still in the middle of a record. Call this only once that
    /// has given nothing.
    pub fn receive(&mut self, mut socket: &Socket) -> io::Result<usize> {
        assert!(self.opened.is_empty(), "there is more to decrypt");

        self.incoming.copy_within(self.unopened.clone(), 0);
        self.unopened = 0..self.unopened.len();

        let count = socket.read(&mut self.incoming[self.unopened.end..])?;
        self.unopened.end += count;
        Ok(count)
    }

    /// Whether the last [`Self::receive`] left nothing in the socket.
    pub(super) fn has_emptied_socket(&self) -> bool {
        self.unopened.end < RECEIVE_BUFFER
    }

    /// Hands up to `limit` authenticated bytes to `take`, in pieces, each with its offset, and says
    /// how many. It fails if a record was changed on its way.
    pub fn decrypt(
        &mut self,
        limit: usize,
        mut take: impl FnMut(usize, &[u8]),
    ) -> io::Result<usize> {
        let mut done = 0;
        while done < limit {
            if self.opened.is_empty() && !self.open_next()? {
                break;
            }

            let count = self.opened.len().min(limit - done);
            take(done, &self.incoming[self.opened.start..][..count]);
            self.opened.start += count;
            done += count;
        }
        Ok(done)
    }

    /// Decrypts the next record in place. False if no whole record has come.
    fn open_next(&mut self) -> io::Result<bool> {
        let unopened = &mut self.incoming[self.unopened.clone()];
        let Some(header) = unopened.first_chunk() else {
            return Ok(false);
        };

        let len = records::length(header)?;
        let Some(record) = unopened.get_mut(..len) else {
            return Ok(false);
        };

        let start = self.unopened.start + HEADER;
        self.opened = start..start + self.records.open(record)?;
        self.unopened.start += len;
        Ok(true)
    }
}

/// It shows no keys.
impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tls").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests;
