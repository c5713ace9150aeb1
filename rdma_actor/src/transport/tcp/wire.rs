//! A connection that gathers small things in buffers, and moves large ones straight between socket
//! and memory.
//!
//! Outgoing bytes take one of three ways: through the output buffer, straight into the socket, or
//! as lent pages through a pipe.
//!
//! # Invariants
//!
//! - Bytes leave in the order of the calls, whichever way they take. What is in the pipe comes
//!   before what is in the buffer, and both come before anything that is sent directly.
//! - Memory is accessed only through [`Revocable::with_span`], and never across a wait.
//! - A send or receive moves exactly its length, even if the memory is revoked midway. So the two
//!   ends stay in step.
//! - After an I/O error or a dropped future they are not in step, and the wire must be dropped.

use std::{
    convert::Infallible, future::poll_fn, io, ops::Range, os::fd::AsFd, pin::pin, time::Duration,
};

use actix_mesh::plugin::Connection;
use actix_mesh_runtime::spin::Conversation;
use tokio::io::Interest;

use super::{
    loans::Loan,
    splice::{PagePipe, Sequel},
    stream::{Stream, would_block},
};
use crate::memory::Span;

/// From this size, a system call of its own costs less than a copy through the buffer.
pub(super) const DIRECT_RECEIVE: usize = 16 << 10;
/// The same for a send, whose call also makes a packet of its own.
const DIRECT_SEND: usize = 128 << 10;
/// The size of the input buffer, and the most that a send gathers in the output buffer.
const BUFFER: usize = 256 << 10;
/// A piece of this size is part of a transfer that won't stay in the cache.
const BULK: usize = 2 << 20;
/// Read ahead only this much while large pieces are likely, since it must be copied again.
const SHORT_READ: usize = 8 << 10;

/// Memory that may be taken away between any two uses, so that a stalled connection never holds it.
pub(super) trait Revocable: Sync {
    /// Why it can't be used.
    type Refusal: Send;

    /// Holds the memory while `act` makes one copy, or one system call that doesn't block.
    fn with_span<T>(&self, act: impl FnOnce(Span<'_>) -> T) -> Result<T, Self::Refusal>;
}

/// A requester's own memory is never taken away.
impl Revocable for Span<'_> {
    type Refusal = Infallible;

    fn with_span<T>(&self, act: impl FnOnce(Span<'_>) -> T) -> Result<T, Infallible> {
        Ok(act(*self))
    }
}

/// How a send or receive went. The outer error is the connection's, and ends it. The inner one is
/// the memory's refusal, after which the connection goes on.
type Moved<M, T = ()> = io::Result<Result<T, <M as Revocable>::Refusal>>;

/// Makes one system call on the memory.
fn io_on<M: Revocable>(
    memory: &M,
    call: impl FnOnce(Span<'_>) -> io::Result<usize>,
) -> Moved<M, usize> {
    match memory.with_span(call) {
        Ok(count) => Ok(Ok(count?)),
        Err(refusal) => Ok(Err(refusal)),
    }
}

pub(super) struct Wire {
    stream: Stream,
    input: Box<[u8]>,
    /// The part of `input` that has come, and has not been taken.
    unread: Range<usize>,
    /// There is one only from the first lent page until the next flush.
    pipe: Option<PagePipe>,
    output: Vec<u8>,
    /// Set while lent pages may be on their way. It is declared after the socket and the pipe, so
    /// that it outlives what those have queued.
    pub loan: Option<Loan>,
}

impl Wire {
    pub fn new(connection: Connection) -> io::Result<Self> {
        Ok(Self {
            stream: Stream::new(connection)?,
            input: vec![0; BUFFER].into(),
            unread: 0..0,
            pipe: None,
            output: Vec::new(),
            loan: None,
        })
    }

    /// Whether it has no TLS. Only then can pages be lent.
    pub fn is_plain(&self) -> bool {
        self.stream.is_plain()
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        // An ordinary close would go on sending, from memory that may be put to another use. This
        // makes it a reset, which throws away what is queued.
        if self.loan.is_some() {
            let _ = self.stream.socket().set_linger(Some(Duration::ZERO));
        }
    }
}

/// Sending. Anything may stay queued until [`flush`](Self::flush).
impl Wire {
    /// Adds a few bytes to the output buffer.
    pub fn queue(&mut self, bytes: &[u8]) {
        self.output.extend_from_slice(bytes);
    }

    /// Sends exactly `len` bytes. From the moment that the memory is refused, they are zeros.
    pub async fn send<M: Revocable>(&mut self, len: usize, memory: &M) -> Moved<M> {
        self.send_rest(0, len, memory).await
    }

    /// Like [`send`](Self::send), but lends the pages if it can. So the memory may be read at any
    /// later time.
    pub async fn send_pages<M: Revocable>(&mut self, len: usize, memory: &M) -> Moved<M> {
        if self.is_plain() && self.pipe.is_none() {
            self.pipe = PagePipe::new().ok();
        }

        let mut done = 0;
        while done < len {
            // The pipe is emptied before the buffer, so no page may go in while that has bytes.
            if !self.output.is_empty() {
                self.drain().await?;
            }
            let Some(pipe) = &mut self.pipe else {
                break;
            };

            match memory.with_span(|span| pipe.push(span.skip(done))) {
                Ok(Ok(count @ 1..)) => done += count,
                // The pipe is full.
                Ok(Err(error)) if would_block(&error) => {}
                // The memory was refused, or it or a sandbox allows only copies.
                _ => break,
            }
            if done < len {
                self.drain_pipe(Sequel::Follows).await?;
            }
        }

        if done == len {
            return Ok(Ok(()));
        }
        self.send_rest(done, len, memory).await
    }

    /// Sends the bytes from `done` to `len` by copying them.
    async fn send_rest<M: Revocable>(
        &mut self,
        mut done: usize,
        len: usize,
        memory: &M,
    ) -> Moved<M> {
        let rest = len - done;
        let is_direct = rest >= DIRECT_SEND;
        if is_direct || self.output.len() + rest > BUFFER {
            self.drain().await?;
        }

        if !is_direct {
            let end = self.output.len() + rest;
            let copied =
                memory.with_span(|span| span.slice(done, rest).append_to(&mut self.output));

            // If the memory was refused, these zeros are what is sent.
            self.output.resize(end, 0);
            return Ok(copied);
        }

        while done < len {
            let attempt =
                |stream: &mut Stream| io_on(memory, |span| stream.try_send(span.skip(done)));

            match self.stream.retry(Interest::WRITABLE, attempt).await? {
                Ok(count) => done += count,
                Err(refusal) => {
                    self.send_zeros(len - done).await?;
                    return Ok(Err(refusal));
                }
            }
        }
        Ok(Ok(()))
    }

    /// The output buffer must be empty.
    async fn send_zeros(&mut self, len: usize) -> io::Result<()> {
        for done in (0..len).step_by(BUFFER) {
            self.output.resize((len - done).min(BUFFER), 0);
            self.drain().await?;
        }
        Ok(())
    }

    /// Sends all that is queued. It gives up the pipe, since a process may have only a few.
    pub async fn flush(&mut self) -> io::Result<()> {
        self.drain().await?;
        self.pipe = None;
        self.stream.flush().await
    }

    /// Empties the pipe, and then the output buffer, into the stream.
    async fn drain(&mut self) -> io::Result<()> {
        self.drain_pipe(Sequel::Unknown).await?;

        let mut rest = Span::from(&self.output[..]);
        while rest.len() > 0 {
            let attempt = |stream: &mut Stream| stream.try_send(rest);
            let count = self.stream.retry(Interest::WRITABLE, attempt).await?;
            rest = rest.skip(count);
        }

        self.output.clear();
        Ok(())
    }

    /// Empties the pipe into the socket. If that takes no pages, their bytes go to the front of the
    /// output buffer instead, and the pipe is given up.
    async fn drain_pipe(&mut self, sequel: Sequel) -> io::Result<()> {
        while let Some(pipe) = &mut self.pipe
            && !pipe.is_empty()
        {
            let attempt = |stream: &mut Stream| pipe.send_to(stream.socket().as_fd(), sequel);
            let sent = self.stream.retry(Interest::WRITABLE, attempt).await;

            // If the connection is what failed, sending the copy says so.
            if sent.is_err()
                && let Some(pipe) = self.pipe.take()
            {
                self.output.splice(..0, pipe.into_bytes()?);
            }
        }
        Ok(())
    }
}

/// Receiving.
impl Wire {
    /// Waits until something has come. In a close conversation it polls for that, and doesn't
    /// sleep.
    pub async fn wait_for_input(&mut self, conversation: &Conversation) -> io::Result<()> {
        if self.unread.is_empty() {
            let mut filled = pin!(self.fill(SHORT_READ));
            poll_fn(|cx| conversation.poll(filled.as_mut().poll(cx), cx)).await?;
        }
        Ok(())
    }

    /// Receives a few bytes, through the input buffer.
    pub async fn receive_array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut array = [0; N];
        let mut done = 0;

        while done < N {
            if self.unread.is_empty() {
                self.fill(SHORT_READ).await?;
            }

            let bytes = self.take_unread(N - done);
            array[done..][..bytes.len()].copy_from_slice(bytes);
            done += bytes.len();
        }
        Ok(array)
    }

    /// Receives exactly `len` bytes. From the moment that the memory is refused, they are thrown
    /// away.
    pub async fn receive<M: Revocable>(&mut self, len: usize, memory: &M) -> Moved<M> {
        // Even with no bytes to come, a refusal is reported.
        let mut landed = memory.with_span(|_| ());
        let mut done = 0;

        while done < len {
            // Once the buffer is used up, a large piece goes straight into the memory.
            if self.unread.is_empty() && len >= DIRECT_RECEIVE && landed.is_ok() {
                let is_bulk = len >= BULK;
                let attempt = |stream: &mut Stream| {
                    io_on(memory, |span| stream.try_receive(span.skip(done), is_bulk))
                };
                match self.stream.retry(Interest::READABLE, attempt).await? {
                    Ok(count) => done += count,
                    Err(refusal) => landed = Err(refusal),
                }
                continue;
            }

            if self.unread.is_empty() {
                self.fill(BUFFER).await?;
            }
            let bytes = Span::from(self.take_unread(len - done));
            if landed.is_ok() {
                landed = memory.with_span(|span| span.slice(done, bytes.len()).copy_from(bytes));
            }
            done += bytes.len();
        }
        Ok(landed)
    }

    /// Receives up to `limit` bytes into the input buffer, which must have none unread.
    async fn fill(&mut self, limit: usize) -> io::Result<()> {
        let into = Span::from(&mut self.input[..limit]);
        let attempt = |stream: &mut Stream| stream.try_receive(into, false);

        let count = self.stream.retry(Interest::READABLE, attempt).await?;
        self.unread = 0..count;
        Ok(())
    }

    /// Takes up to `limit` bytes out of the input buffer.
    #[inline]
    fn take_unread(&mut self, limit: usize) -> &[u8] {
        let start = self.unread.start;
        self.unread.start += self.unread.len().min(limit);
        &self.input[start..self.unread.start]
    }
}

#[cfg(test)]
mod tests {
    use std::{
        net::{TcpListener, TcpStream},
        sync::atomic::{AtomicUsize, Ordering::Relaxed},
    };

    use actix_mesh::plugin::Socket;
    use rustix::fs::{OFlags, fcntl_setfl};

    use super::*;

    /// More than a pipe, a buffer or the sockets hold, so that the memory is used many times.
    const LARGE: usize = (1 << 20) + 3;

    /// Random bytes, of which none is zero.
    fn noise(len: usize) -> Vec<u8> {
        Vec::from_iter((0..len).map(|_| fastrand::u8(1..)))
    }

    /// Memory that is revoked once it has been used so many times.
    struct Expiring<'a> {
        span: Span<'a>,
        uses_left: AtomicUsize,
    }

    impl<'a> Expiring<'a> {
        fn new(span: impl Into<Span<'a>>, uses: usize) -> Self {
            Self {
                span: span.into(),
                uses_left: uses.into(),
            }
        }
    }

    impl Revocable for Expiring<'_> {
        type Refusal = ();

        fn with_span<T>(&self, act: impl FnOnce(Span<'_>) -> T) -> Result<T, ()> {
            let use_one = |left: usize| left.checked_sub(1);
            match self.uses_left.fetch_update(Relaxed, Relaxed, use_one) {
                Ok(_) => Ok(act(self.span)),
                Err(_) => Err(()),
            }
        }
    }

    struct Pair {
        sender: Wire,
        receiver: Wire,
    }

    impl Pair {
        fn connect() -> Self {
            let wire = |stream: TcpStream| {
                let socket = Socket::new(stream.into());
                socket.set_nonblocking(true).unwrap();
                socket.set_send_buffer_size(64 << 10).unwrap();
                socket.set_recv_buffer_size(64 << 10).unwrap();
                Wire::new(socket.into()).unwrap()
            };

            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let dialled = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let (accepted, _) = listener.accept().unwrap();
            Self {
                sender: wire(dialled),
                receiver: wire(accepted),
            }
        }

        /// Moves `len` bytes between two marks, which must arrive in their places. It gives how
        /// that went for the source, and for the destination.
        async fn transfer<S: Revocable, D: Revocable>(
            &mut self,
            len: usize,
            as_pages: bool,
            from: &S,
            into: &D,
        ) -> (Result<(), S::Refusal>, Result<(), D::Refusal>) {
            let Self { sender, receiver } = self;
            let before = fastrand::u64(..).to_le_bytes();
            let after = fastrand::u64(..).to_le_bytes();

            let send = async {
                sender.queue(&before);
                let sent = if as_pages {
                    sender.send_pages(len, from).await
                } else {
                    sender.send(len, from).await
                };
                sender.queue(&after);
                sender.flush().await.unwrap();
                sent.unwrap()
            };
            let receive = async {
                assert_eq!(receiver.receive_array().await.unwrap(), before);
                let received = receiver.receive(len, into).await.unwrap();
                assert_eq!(receiver.receive_array().await.unwrap(), after);
                received
            };
            tokio::join!(send, receive)
        }
    }

    /// How many bytes of `source` lead `arrived`. Only `filler`'s may follow them.
    fn prefix(arrived: &[u8], source: &[u8], filler: &[u8]) -> usize {
        let pairs = arrived.iter().zip(source);
        let len = pairs.take_while(|(got, sent)| got == sent).count();

        assert!(arrived[len..] == filler[len..]);
        len
    }

    #[tokio::test]
    async fn a_source_that_is_revoked_midway_is_made_up_with_zeros() {
        let mut pair = Pair::connect();

        for (len, uses) in [
            (100, 0),
            (DIRECT_SEND, 0),
            (LARGE, 0),
            (LARGE, 1),
            (LARGE, 2),
        ] {
            for as_pages in [false, true] {
                let source = noise(len);
                let mut arrived = noise(len);
                let from = Expiring::new(&source[..], uses);
                let into = Span::from(&mut arrived[..]);

                let moved = pair.transfer(len, as_pages, &from, &into).await;
                assert_eq!(moved, (Err(()), Ok(())));
                assert_eq!(prefix(&arrived, &source, &vec![0; len]) > 0, uses > 0);
            }
        }
    }

    #[tokio::test]
    async fn what_a_revoked_destination_would_have_got_is_thrown_away() {
        let mut pair = Pair::connect();

        for (len, uses) in [(100, 0), (100, 1), (LARGE, 0), (LARGE, 1), (LARGE, 3)] {
            let source = noise(len);
            let old = Vec::from_iter(source.iter().map(|byte| !byte));
            let mut arrived = old.clone();
            let from = Span::from(&source[..]);
            let into = Expiring::new(&mut arrived[..], uses);

            let moved = pair.transfer(len, false, &from, &into).await;
            assert_eq!(moved, (Ok(()), Err(())));

            // The first use only looks whether the memory is there.
            let most_landed = if uses > 1 { len - 1 } else { 0 };
            assert!(prefix(&arrived, &source, &old) <= most_landed);
        }
    }

    #[tokio::test]
    async fn a_socket_that_takes_no_pages_gets_their_bytes_in_order() {
        let mut pair = Pair::connect();

        // `splice` refuses a descriptor that appends, as it would in a sandbox.
        let socket = pair.sender.stream.socket();
        fcntl_setfl(socket, OFlags::APPEND | OFlags::NONBLOCK).unwrap();
        let mut pipe = PagePipe::new().unwrap();
        pipe.push(noise(1)[..].into()).unwrap();
        let error = pipe.send_to(socket.as_fd(), Sequel::Unknown).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::InvalidInput);

        for len in [DIRECT_RECEIVE, LARGE] {
            let source = noise(len);
            let mut arrived = noise(len);
            let from = Span::from(&source[..]);
            let into = Span::from(&mut arrived[..]);

            let moved = pair.transfer(len, true, &from, &into).await;
            assert_eq!(moved, (Ok(()), Ok(())));
            assert!(arrived == source);
        }
    }
}
