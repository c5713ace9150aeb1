//! Which thread writes to a link's socket.
//!
//! On an idle link the sender writes by itself, which spares a thread hop. In a burst, or when the
//! socket is full, the I/O thread takes over and gathers many frames into each write.
//!
//! The link's lock is released during a write, so there must be only one [`Writer`] at a time. It
//! stays the writer until no output is left, and so also writes what others queue meanwhile.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use crate::net::Stream;

/// A burst is this many writes in a row that each follow another within [`BURST_GAP`], with nothing
/// received in between.
const BURST: u8 = 2;
const BURST_GAP: Duration = Duration::from_micros(20);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Writer {
    /// The thread that queued a frame.
    Sender,
    IoThread,
}

/// A link's current connection, and who is writing to it.
#[derive(Default)]
pub(super) struct WriteHalf {
    /// `None` between connections.
    pub stream: Option<Arc<Stream>>,
    /// `None` while all output has been written.
    pub writer: Option<Writer>,
    /// How many writes in a row have closely followed another.
    burst: u8,
    last_write: Option<Instant>,
}

impl WriteHalf {
    /// Picks the writer for new output, when there is none.
    #[inline]
    pub fn choose_writer(&mut self) -> Writer {
        let follows_closely = self.last_write.is_some_and(|at| at.elapsed() < BURST_GAP);
        self.burst = if follows_closely {
            self.burst.saturating_add(1)
        } else {
            0
        };

        let writer = if self.burst < BURST {
            Writer::Sender
        } else {
            Writer::IoThread
        };
        self.writer = Some(writer);
        writer
    }

    #[inline]
    pub fn note_write(&mut self) {
        self.last_write = Some(Instant::now());
    }

    /// Writes that are answered are a conversation and no burst, however quickly they come.
    #[inline]
    pub fn note_receipt(&mut self) {
        self.last_write = None;
    }

    /// Whether `stream` is still the link's connection.
    #[inline]
    pub fn is_current(&self, stream: &Arc<Stream>) -> bool {
        self.stream
            .as_ref()
            .is_some_and(|current| Arc::ptr_eq(current, stream))
    }
}
