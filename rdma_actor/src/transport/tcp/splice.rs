//! Hands a socket the memory's pages rather than a copy, which halves what a large read costs.
//!
//! The kernel reads those pages late, even after a close, so they must hold still until the peer has them.
#![allow(unsafe_code)]

use std::{
    io::{self, PipeReader, PipeWriter, Read},
    os::fd::BorrowedFd,
};

use rustix::pipe::{SpliceFlags, fcntl_setpipe_size, splice};
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::memory::Span;

/// Larger pipes are no faster, and each user has a quota of their pages.
const CAPACITY: usize = 256 << 10;
/// With this many pipes in the process, further reads are copied.
static PIPES: Semaphore = Semaphore::const_new(32);

/// A pipe of page references on their way to a socket.
pub(super) struct Pages {
    reader: PipeReader,
    writer: PipeWriter,
    queued: usize,
    _counted: SemaphorePermit<'static>,
}

/// `splice` has no flag against SIGPIPE. Only the engine's own threads get here.
fn block_sigpipe() {
    let mut signals = std::mem::MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initialises the set, and the mask is this thread's alone.
    unsafe {
        libc::sigemptyset(signals.as_mut_ptr());
        libc::sigaddset(signals.as_mut_ptr(), libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, signals.as_ptr(), std::ptr::null_mut());
    }
}

impl Pages {
    pub fn new() -> io::Result<Self> {
        let _counted = PIPES.try_acquire().map_err(io::Error::other)?;
        let (reader, writer) = io::pipe()?;
        fcntl_setpipe_size(&writer, CAPACITY)?;
        Ok(Self {
            reader,
            writer,
            queued: 0,
            _counted,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.queued == 0
    }

    /// Queues as much as fits.
    pub fn push(&mut self, span: Span<'_>) -> io::Result<usize> {
        span.lend_pages_to(&self.writer)
            .inspect(|count| self.queued += count)
    }

    /// Sends what fits now.
    pub fn send_to(&mut self, socket: BorrowedFd<'_>) -> io::Result<()> {
        thread_local!(static BLOCKED: () = block_sigpipe());
        BLOCKED.with(|()| ());
        self.queued -= splice(
            &self.reader,
            None,
            socket,
            None,
            self.queued,
            SpliceFlags::NONBLOCK,
        )?;
        Ok(())
    }

    /// Copies out what is queued, for a socket that won't take pages.
    pub fn into_bytes(mut self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.queued];
        self.reader.read_exact(&mut bytes).map(|()| bytes)
    }
}

#[cfg(test)]
mod tests {
    use std::os::{fd::AsFd, unix::net::UnixStream};

    use super::*;

    #[test]
    fn a_closed_socket_raises_no_signal_and_loses_no_bytes() {
        let bytes = Vec::from_iter((0..20_000).map(|_| fastrand::u8(..)));
        let (mut pages, (socket, _)) = (Pages::new().unwrap(), UnixStream::pair().unwrap());
        socket.shutdown(std::net::Shutdown::Write).unwrap();
        assert_eq!(pages.push(bytes[..].into()).unwrap(), bytes.len());
        assert_eq!(
            pages.send_to(socket.as_fd()).unwrap_err().kind(),
            io::ErrorKind::BrokenPipe
        );

        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        let blocked = status
            .lines()
            .find_map(|line| line.strip_prefix("SigBlk:"))
            .unwrap();
        assert_eq!(
            u64::from_str_radix(blocked.trim(), 16).unwrap() >> (libc::SIGPIPE - 1) & 1,
            1
        );
        assert!(pages.into_bytes().unwrap() == bytes);
    }
}
