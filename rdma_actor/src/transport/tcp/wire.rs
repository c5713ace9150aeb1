//! A connection that gathers small things in buffers, and moves large ones straight between socket and memory.

use std::{future::poll_fn, io, os::fd::AsFd, pin::pin, time::Duration};

use actix_mesh::plugin::Connection;
use actix_mesh_runtime::spin::Conversation;
use tokio::io::Interest;

use super::{
    loans::Loan,
    splice::Pages,
    stream::{Stream, would_block},
};
use crate::memory::Span;

/// From this size, a system call of its own costs less than a copy through the buffer.
pub(super) const DIRECT: usize = 16 << 10;
/// The same for a call that also makes a packet of its own.
const DIRECT_SEND: usize = 64 << 10;
const BUFFER: usize = 256 << 10;
/// A piece of this size is part of a transfer that won't stay in the cache.
const BULK: usize = 2 << 20;
/// Read ahead only this much while large pieces are likely, since it must be copied again.
const SHORT_READ: usize = 8 << 10;

pub(super) struct Wire {
    stream: Stream,
    input: Box<[u8]>,
    unread: std::ops::Range<usize>,
    /// What is in here comes before `output`.
    pages: Option<Pages>,
    output: Vec<u8>,
    /// Set while lent pages may be on their way. Declared after the socket, so that it outlives what that has queued.
    pub loan: Option<Loan>,
}

impl Drop for Wire {
    fn drop(&mut self) {
        // An ordinary close would go on sending, from memory that may be put to another use.
        if self.loan.is_some() {
            let _ = self.stream.socket().set_linger(Some(Duration::ZERO));
        }
    }
}

/// Lends memory for one copy or system call at a time, so that a stalled connection never holds it.
pub(super) trait Lender: Sync {
    type Refusal: Send;

    fn lend<T>(&self, act: impl FnOnce(Span<'_>) -> T) -> Result<T, Self::Refusal>;
}

impl Lender for Span<'_> {
    type Refusal = std::convert::Infallible;

    fn lend<T>(&self, act: impl FnOnce(Span<'_>) -> T) -> Result<T, Self::Refusal> {
        Ok(act(*self))
    }
}

fn transpose<R>(lent: Result<io::Result<usize>, R>) -> io::Result<Result<usize, R>> {
    lent.map_or_else(|refusal| Ok(Err(refusal)), |count| count.map(Ok))
}

impl Wire {
    pub fn new(connection: Connection) -> io::Result<Self> {
        Ok(Self {
            stream: Stream::new(connection)?,
            input: vec![0; BUFFER].into(),
            unread: 0..0,
            pages: None,
            output: Vec::new(),
            loan: None,
        })
    }

    /// Only then can pages be lent.
    pub fn is_plain(&self) -> bool {
        self.stream.is_plain()
    }

    pub fn put(&mut self, bytes: &[u8]) {
        self.output.extend_from_slice(bytes);
    }

    async fn drain_pages(&mut self) -> io::Result<()> {
        while let Some(pages) = self.pages.as_mut().filter(|pages| !pages.is_empty()) {
            let attempt = |stream: &mut Stream| pages.send_to(stream.socket().as_fd());
            // If the connection is what failed, sending the copy says so.
            if self
                .stream
                .retry(Interest::WRITABLE, attempt)
                .await
                .is_err()
                && let Some(pages) = self.pages.take()
            {
                self.output.splice(..0, pages.into_bytes()?);
            }
        }
        Ok(())
    }

    /// Sends all that is queued, and keeps no pipe.
    pub async fn finish(&mut self) -> io::Result<()> {
        self.flush().await?;
        self.pages = None;
        self.stream.flush().await
    }

    async fn flush(&mut self) -> io::Result<()> {
        self.drain_pages().await?;
        let mut rest = Span::from(&self.output[..]);
        while rest.len() > 0 {
            let attempt = |stream: &mut Stream| stream.try_send(rest);
            rest = rest.skip(self.stream.retry(Interest::WRITABLE, attempt).await?);
        }
        self.output.clear();
        Ok(())
    }

    /// Sends exactly `len` bytes. From the moment that the lender refuses, they are zeros.
    pub async fn send<L: Lender>(
        &mut self,
        len: usize,
        memory: &L,
    ) -> io::Result<Result<(), L::Refusal>> {
        self.send_from(0, len, memory).await
    }

    /// Like [`send`](Self::send), but the memory may be read at any later time.
    pub async fn send_pages<L: Lender>(
        &mut self,
        len: usize,
        memory: &L,
    ) -> io::Result<Result<(), L::Refusal>> {
        if self.is_plain() && self.pages.is_none() {
            self.pages = Pages::new().ok();
        }
        let mut done = 0;
        while done < len {
            if !self.output.is_empty() {
                self.flush().await?;
            }
            let Some(pages) = &mut self.pages else { break };
            match memory.lend(|span| pages.push(span.skip(done))) {
                Ok(Ok(count @ 1..)) => done += count,
                Ok(full) if would_block(&full) => {}
                // Refused, or memory or a sandbox that allows only copies.
                _ => break,
            }
            if done < len {
                self.drain_pages().await?;
            }
        }
        if done == len {
            Ok(Ok(()))
        } else {
            self.send_from(done, len, memory).await
        }
    }

    async fn send_from<L: Lender>(
        &mut self,
        mut done: usize,
        len: usize,
        memory: &L,
    ) -> io::Result<Result<(), L::Refusal>> {
        let rest = len - done;
        if rest >= DIRECT_SEND || self.output.len() + rest > BUFFER {
            self.flush().await?;
        }
        if rest < DIRECT_SEND {
            let start = self.output.len();
            self.output.resize(start + rest, 0);
            return Ok(memory
                .lend(|span| Span::from(&mut self.output[start..]).copy_from(span.skip(done))));
        }
        while done < len {
            let attempt = |stream: &mut Stream| {
                transpose(memory.lend(|span| stream.try_send(span.skip(done))))
            };
            match self.stream.retry(Interest::WRITABLE, attempt).await? {
                Ok(count) => done += count,
                Err(refusal) => {
                    for start in (done..len).step_by(BUFFER) {
                        self.output.resize((len - start).min(BUFFER), 0);
                        self.flush().await?;
                    }
                    return Ok(Err(refusal));
                }
            }
        }
        Ok(Ok(()))
    }

    async fn fill(&mut self, limit: usize) -> io::Result<()> {
        let into = Span::from(&mut self.input[..limit]);
        let attempt = |stream: &mut Stream| stream.try_receive(into, false);
        self.unread = 0..self.stream.retry(Interest::READABLE, attempt).await?;
        Ok(())
    }

    /// Waits until something can be taken. In a close conversation it polls for that, rather than sleep.
    pub async fn listen(&mut self, conversation: &mut Conversation) -> io::Result<()> {
        if self.unread.is_empty() {
            let mut filled = pin!(self.fill(SHORT_READ));
            poll_fn(|cx| conversation.poll(filled.as_mut().poll(cx), cx)).await?;
        }
        conversation.heard(self.unread.len());
        Ok(())
    }

    pub async fn take<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let (mut bytes, mut done) = ([0; N], 0);
        while done < N {
            if self.unread.is_empty() {
                self.fill(SHORT_READ).await?;
            }
            let count = self.unread.len().min(N - done);
            bytes[done..done + count].copy_from_slice(&self.input[self.unread.start..][..count]);
            (done, self.unread.start) = (done + count, self.unread.start + count);
        }
        Ok(bytes)
    }

    /// Receives exactly `len` bytes. From the moment that the lender refuses, they are thrown away.
    pub async fn receive<L: Lender>(
        &mut self,
        len: usize,
        memory: &L,
    ) -> io::Result<Result<(), L::Refusal>> {
        let (mut done, mut result) = (0, memory.lend(|_| ()));
        while done < len {
            if self.unread.is_empty() && len >= DIRECT && result.is_ok() {
                let attempt = |stream: &mut Stream| {
                    transpose(memory.lend(|span| stream.try_receive(span.skip(done), len >= BULK)))
                };
                result = self
                    .stream
                    .retry(Interest::READABLE, attempt)
                    .await?
                    .map(|count| done += count);
                continue;
            }
            if self.unread.is_empty() {
                self.fill(BUFFER).await?;
            }
            let count = self.unread.len().min(len - done);
            let bytes = Span::from(&self.input[self.unread.start..][..count]);
            result =
                result.and_then(|()| memory.lend(|span| span.slice(done, count).copy_from(bytes)));
            (done, self.unread.start) = (done + count, self.unread.start + count);
        }
        Ok(result)
    }
}

#[cfg(test)]
mod tests {
    use std::{
        net::{TcpListener, TcpStream},
        sync::atomic::{AtomicUsize, Ordering},
    };

    use actix_mesh::plugin::Socket;
    use rustix::fs::{OFlags, fcntl_setfl};

    use super::*;

    /// More than a pipe, a buffer or the sockets hold, so that it is lent many times.
    const LARGE: usize = (1 << 20) + 3;

    fn noise(len: usize) -> Vec<u8> {
        Vec::from_iter((0..len).map(|_| fastrand::u8(1..)))
    }

    fn connected() -> [Wire; 2] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let dialled = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        [dialled, listener.accept().unwrap().0].map(|stream| {
            let socket = Socket::new(stream.into());
            socket.set_nonblocking(true).unwrap();
            socket.set_send_buffer_size(64 << 10).unwrap();
            socket.set_recv_buffer_size(64 << 10).unwrap();
            Wire::new(socket.into()).unwrap()
        })
    }

    /// Memory that is revoked once it has been lent so many times.
    struct Fleeting<'a>(Span<'a>, AtomicUsize);

    impl Lender for Fleeting<'_> {
        type Refusal = ();

        fn lend<T>(&self, act: impl FnOnce(Span<'_>) -> T) -> Result<T, ()> {
            self.1
                .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| {
                    left.checked_sub(1)
                })
                .map_err(drop)?;
            Ok(act(self.0))
        }
    }

    /// Moves `len` bytes between two marks, which must arrive in their places.
    async fn carry<S: Lender, R: Lender>(
        [sender, receiver]: &mut [Wire; 2],
        (len, as_pages): (usize, bool),
        from: &S,
        into: &R,
    ) -> (Result<(), S::Refusal>, Result<(), R::Refusal>) {
        let [before, after] = [(); 2].map(|()| fastrand::u64(..).to_le_bytes());
        let send = async {
            sender.put(&before);
            let sent = if as_pages {
                sender.send_pages(len, from).await
            } else {
                sender.send(len, from).await
            };
            sender.put(&after);
            sender.finish().await.and(sent).unwrap()
        };
        let receive = async {
            assert_eq!(receiver.take().await.unwrap(), before);
            let received = receiver.receive(len, into).await.unwrap();
            assert_eq!(receiver.take().await.unwrap(), after);
            received
        };
        tokio::join!(send, receive)
    }

    /// How many bytes of `source` lead `arrived`, if only `filler`'s follow them.
    fn prefix(arrived: &[u8], source: &[u8], filler: &[u8]) -> usize {
        let len = arrived
            .iter()
            .zip(source)
            .take_while(|(arrived, source)| arrived == source)
            .count();
        assert!(arrived[len..] == filler[len..]);
        len
    }

    #[tokio::test]
    async fn a_source_that_is_revoked_midway_is_made_up_with_zeros() {
        let mut wires = connected();
        for (len, loans) in [
            (100, 0),
            (DIRECT_SEND, 0),
            (LARGE, 0),
            (LARGE, 1),
            (LARGE, 2),
        ] {
            for as_pages in [false, true] {
                let (source, mut arrived) = (noise(len), noise(len));
                let (from, into) = (
                    Fleeting(source[..].into(), loans.into()),
                    Span::from(&mut arrived[..]),
                );
                assert_eq!(
                    carry(&mut wires, (len, as_pages), &from, &into).await,
                    (Err(()), Ok(()))
                );
                assert_eq!(prefix(&arrived, &source, &vec![0; len]) > 0, loans > 0);
            }
        }
    }

    #[tokio::test]
    async fn what_a_revoked_destination_would_have_got_is_thrown_away() {
        let mut wires = connected();
        for (len, loans) in [(100, 0), (100, 1), (LARGE, 0), (LARGE, 1), (LARGE, 3)] {
            let source = noise(len);
            let old = Vec::from_iter(source.iter().map(|byte| !byte));
            let mut arrived = old.clone();
            let (from, into) = (
                Span::from(&source[..]),
                Fleeting((&mut arrived[..]).into(), loans.into()),
            );
            assert_eq!(
                carry(&mut wires, (len, false), &from, &into).await,
                (Ok(()), Err(()))
            );
            assert!(prefix(&arrived, &source, &old) < if loans > 1 { len } else { 1 });
        }
    }

    #[tokio::test]
    async fn a_socket_that_takes_no_pages_gets_their_bytes_in_order() {
        let mut wires = connected();
        // `splice` refuses a descriptor that appends, as it would in a sandbox.
        fcntl_setfl(wires[0].stream.socket(), OFlags::APPEND | OFlags::NONBLOCK).unwrap();
        let mut pages = Pages::new().unwrap();
        pages.push(noise(1)[..].into()).unwrap();
        assert_eq!(
            pages
                .send_to(wires[0].stream.socket().as_fd())
                .unwrap_err()
                .kind(),
            io::ErrorKind::InvalidInput
        );

        for len in [DIRECT, LARGE] {
            let (source, mut arrived) = (noise(len), noise(len));
            let (from, into) = (Span::from(&source[..]), Span::from(&mut arrived[..]));
            assert_eq!(
                carry(&mut wires, (len, true), &from, &into).await,
                (Ok(()), Ok(()))
            );
            assert!(arrived == source);
        }
    }
}
