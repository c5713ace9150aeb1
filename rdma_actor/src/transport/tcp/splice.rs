//! Hands a socket the memory's pages rather than a copy, which halves what a large read costs.
//!
//! Linux does that only by way of a pipe: `vmsplice` puts references to the pages into it, and
//! `splice` moves them on to the socket. The kernel reads those pages late, even after a close, so
//! they must hold still until the peer has the bytes.
#![allow(unsafe_code)]

use std::{
    io::{self, PipeReader, PipeWriter, Read},
    mem::MaybeUninit,
    os::fd::BorrowedFd,
};

use rustix::pipe::{SpliceFlags, fcntl_setpipe_size, splice};
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::memory::Span;

/// Larger pipes are no faster, and each user has a quota of their pages.
const CAPACITY: usize = 256 << 10;
/// With this many pipes in the process, further reads are copied.
static PIPES: Semaphore = Semaphore::const_new(32);

/// Whether more bytes come after those that are being sent.
#[derive(Clone, Copy)]
pub(super) enum Sequel {
    /// They do at once, so the socket may keep a short packet back to fill it.
    Follows,
    Unknown,
}

/// A pipe of page references on their way to a socket.
pub(super) struct PagePipe {
    reader: PipeReader,
    writer: PipeWriter,
    /// The bytes that are in the pipe.
    queued: usize,
    _permit: SemaphorePermit<'static>,
}

impl PagePipe {
    /// Fails if the process, or its user, has too many pipes.
    pub fn new() -> io::Result<Self> {
        let permit = PIPES.try_acquire().map_err(io::Error::other)?;
        let (reader, writer) = io::pipe()?;
        fcntl_setpipe_size(&writer, CAPACITY)?;

        Ok(Self {
            reader,
            writer,
            queued: 0,
            _permit: permit,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.queued == 0
    }

    /// Queues as much of `span` as fits now, and says how much that was.
    pub fn push(&mut self, span: Span<'_>) -> io::Result<usize> {
        let count = span.lend_pages_to(&self.writer)?;
        self.queued += count;
        Ok(count)
    }

    /// Sends as much as the socket takes now.
    pub fn send_to(&mut self, socket: BorrowedFd<'_>, sequel: Sequel) -> io::Result<()> {
        // This runs the initialiser, once on each thread.
        thread_local!(static SIGPIPE_BLOCKED: () = block_sigpipe());
        SIGPIPE_BLOCKED.with(|()| ());

        let flags = match sequel {
            Sequel::Follows => SpliceFlags::NONBLOCK | SpliceFlags::MORE,
            Sequel::Unknown => SpliceFlags::NONBLOCK,
        };
        let sent = splice(&self.reader, None, socket, None, self.queued, flags)?;
        self.queued -= sent;
        Ok(())
    }

    /// Copies out what is queued, for a socket that won't take pages.
    pub fn into_bytes(mut self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.queued];
        self.reader.read_exact(&mut bytes)?;
        Ok(bytes)
    }
}

/// `splice` has no flag against SIGPIPE, so the thread blocks that signal for good. Only the
/// engine's own threads get here.
fn block_sigpipe() {
    let mut signals = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initialises the set, and the mask is this thread's alone.
    unsafe {
        libc::sigemptyset(signals.as_mut_ptr());
        libc::sigaddset(signals.as_mut_ptr(), libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, signals.as_ptr(), std::ptr::null_mut());
    }
}

#[cfg(test)]
mod tests {
    use std::os::{fd::AsFd, unix::net::UnixStream};

    use super::*;

    fn is_sigpipe_blocked() -> bool {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:"));
        let mask = u64::from_str_radix(mask.unwrap().trim(), 16).unwrap();
        mask & 1 << (libc::SIGPIPE - 1) != 0
    }

    #[test]
    fn a_closed_socket_raises_no_signal_and_loses_no_bytes() {
        let bytes = Vec::from_iter((0..20_000).map(|_| fastrand::u8(..)));
        let mut pipe = PagePipe::new().unwrap();
        assert_eq!(pipe.push(bytes[..].into()).unwrap(), bytes.len());

        let (socket, _) = UnixStream::pair().unwrap();
        socket.shutdown(std::net::Shutdown::Write).unwrap();
        let error = pipe.send_to(socket.as_fd(), Sequel::Unknown).unwrap_err();

        assert_eq!(error.kind(), io::ErrorKind::BrokenPipe);
        assert!(is_sigpipe_blocked());
        assert!(pipe.into_bytes().unwrap() == bytes);
    }
}
