//! Delivers frames once and in order over a series of connections. It has no I/O and no clock.
//!
//! Frames are numbered from 1, and kept until the peer acks them. A new connection starts again
//! from the oldest one kept, and the receiver drops what it has seen. So neither end needs to know
//! where the last connection broke.
//!
//! A frame's bytes move from `open` to `unsent` to `unacked`. It always holds that
//! `acked <= offered <= sent`.

use std::{collections::VecDeque, mem};

use bytes::{Bytes, BytesMut};
use smallvec::SmallVec;

use super::frame::{Frame, Malformed};

/// Small frames are gathered into chunks of about this size.
const SEAL_AT: usize = 64 << 10;
/// When the open chunk has less room than this, it grows by [`GROW_BY`].
const LOW_ROOM: usize = 256;
const GROW_BY: usize = 4096;

/// Whole frames, which are kept and dropped together.
struct Chunk {
    head: Bytes,
    /// The last frame's payload, if that was too large to copy into `head`.
    tail: Bytes,
    last_seq: u64,
}

impl Chunk {
    fn len(&self) -> usize {
        self.head.len() + self.tail.len()
    }
}

/// The pieces of one vectored write.
pub(super) type Output = SmallVec<[Bytes; 8]>;

#[derive(Default)]
pub(super) struct Session {
    /// Small frames gather here, to leave in one write.
    open: BytesMut,
    /// Chunks that this connection has not wholly taken.
    unsent: VecDeque<Chunk>,
    /// How much of the first unsent chunk it has taken.
    offset: usize,
    /// Chunks that it has taken, and that the next connection may need.
    unacked: VecDeque<Chunk>,

    /// The last frame that was queued.
    sent: u64,
    /// The last frame that was offered to a connection.
    offered: u64,
    /// The last frame that the peer has acked.
    acked: u64,

    /// The last of the peer's frames that has come.
    received: u64,
    /// The last of the peer's frames that a queued frame acks.
    announced: u64,
}

impl Session {
    /// Queues a frame and returns its number, which is zero for a bare ack.
    pub fn send(&mut self, frame: Frame<'_>) -> u64 {
        let seq = if matches!(frame, Frame::Ack) {
            0
        } else {
            self.sent += 1;
            self.sent
        };
        self.announced = self.received;

        if self.open.capacity() - self.open.len() < LOW_ROOM {
            self.open.reserve(GROW_BY);
        }
        match frame.write(seq, self.received, &mut self.open) {
            Some(large_payload) => self.seal(large_payload),
            None if self.open.len() >= SEAL_AT => self.seal(Bytes::new()),
            None => {}
        }
        seq
    }

    /// Makes a chunk of the open frames.
    fn seal(&mut self, tail: Bytes) {
        self.unsent.push_back(Chunk {
            head: self.open.split().freeze(),
            tail,
            last_seq: self.sent,
        });
    }

    pub fn has_output(&self) -> bool {
        !self.open.is_empty() || !self.unsent.is_empty()
    }

    /// The next bytes to write, at most `limit` of them. They stay queued until [`Self::wrote`].
    pub fn output(&mut self, mut limit: usize) -> Output {
        if !self.open.is_empty() {
            self.seal(Bytes::new());
        }

        let mut output = Output::new();
        let mut skip = self.offset;
        for chunk in &self.unsent {
            // A chunk adds up to two pieces, and the list must not spill onto the heap.
            if limit == 0 || output.len() + 2 > output.inline_size() {
                break;
            }
            self.offered = self.offered.max(chunk.last_seq);

            for part in [&chunk.head, &chunk.tail] {
                let start = skip.min(part.len());
                let count = (part.len() - start).min(limit);
                skip -= start;
                limit -= count;

                if count > 0 {
                    output.push(part.slice(start..start + count));
                }
            }
        }
        output
    }

    /// Notes that the connection has taken the first `count` bytes of the output.
    pub fn wrote(&mut self, count: usize) {
        self.offset += count;

        while let Some(chunk) = self.unsent.pop_front_if(|chunk| chunk.len() <= self.offset) {
            self.offset -= chunk.len();
            if chunk.last_seq > self.acked {
                self.unacked.push_back(chunk);
            }
        }
    }

    /// Starts over on a new connection.
    pub fn reconnect(&mut self) {
        // All that is not acked becomes unsent again, in its order.
        self.unacked.append(&mut self.unsent);
        mem::swap(&mut self.unacked, &mut self.unsent);
        self.offset = 0;

        // The last ack may have died with the old connection.
        self.send(Frame::Ack);
    }

    /// Takes in a frame's header. True if the frame is new, and so must be acted on.
    pub fn receive(&mut self, seq: u64, ack: u64) -> Result<bool, Malformed> {
        if ack > self.offered || seq > self.received + 1 {
            return Err(Malformed("a frame is out of sequence"));
        }

        self.acked = self.acked.max(ack);
        while let Some(oldest) = self.unacked.front()
            && oldest.last_seq <= self.acked
        {
            self.unacked.pop_front();
        }

        let is_new = seq > self.received;
        self.received = self.received.max(seq);
        Ok(is_new)
    }

    pub fn owes_ack(&self) -> bool {
        self.announced < self.received
    }

    /// No frame after this one can have reached the peer.
    pub fn offered(&self) -> u64 {
        self.offered
    }

    pub fn is_fully_acked(&self) -> bool {
        self.acked == self.sent
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{codec::Payload, link::frame::Deframer};

    #[derive(Default)]
    struct End {
        session: Session,
        sent: Vec<Payload>,
        got: Vec<Payload>,
        /// The connection that this end uses. The two ends learn of a new one at different times.
        connection: usize,
    }

    /// Bytes on their way to one end, and its reader.
    type Pipe = (VecDeque<u8>, Deframer);

    struct World {
        ends: [End; 2],
        connections: Vec<[Pipe; 2]>,
    }

    #[derive(Debug, Clone)]
    enum Step {
        Send(usize),
        Ack,
        Write(usize),
        Deliver(usize),
        /// Whatever is in flight is lost, and this end takes a new connection.
        Redial,
        /// This end moves to some connection that it has not used yet, perhaps not the newest.
        Accept(usize),
    }

    impl World {
        fn new() -> Self {
            let mut world = Self {
                ends: Default::default(),
                connections: Vec::new(),
            };
            world.step(0, Step::Redial);
            world
        }

        fn step(&mut self, side: usize, step: Step) {
            let end = &mut self.ends[side];
            match step {
                Step::Send(size) => {
                    let mut bytes = vec![0; size];
                    fastrand::Rng::with_seed(end.sent.len() as u64).fill(&mut bytes);
                    let payload = if size > 1000 {
                        Payload::Shared(bytes.into())
                    } else {
                        bytes[..].into()
                    };
                    end.sent.push(payload.clone());
                    end.session.send(Frame::Reply(0, payload));
                }
                Step::Ack => drop(end.session.send(Frame::Ack)),
                Step::Write(limit) => {
                    let bytes = end.session.output(limit * 2).concat();
                    let taken = &bytes[..bytes.len().min(limit)];
                    self.connections[end.connection][1 - side].0.extend(taken);
                    end.session.wrote(taken.len());
                }
                Step::Deliver(limit) => {
                    let (pipe, deframer) = &mut self.connections[end.connection][side];
                    let bytes: Vec<u8> = pipe.drain(..limit.min(pipe.len())).collect();
                    let fed = deframer.feed(&bytes, |numbered| {
                        let is_new = end.session.receive(numbered.seq, numbered.ack)?;
                        if is_new && let Frame::Reply(_, payload) = numbered.frame {
                            end.got.push(payload);
                        }
                        Ok(())
                    });
                    assert_eq!(fed, Ok(()));
                }
                Step::Redial => {
                    end.connection = self.connections.len();
                    self.connections
                        .push([(); 2].map(|()| (VecDeque::new(), Deframer::new())));
                    end.session.reconnect();
                }
                Step::Accept(skip) if end.connection + 1 < self.connections.len() => {
                    end.connection = (end.connection + 1)
                        .saturating_add(skip)
                        .min(self.connections.len() - 1);
                    end.session.reconnect();
                }
                Step::Accept(_) => {}
            }
        }

        fn arrived_in_order(&self, side: usize) -> bool {
            let sender = &self.ends[1 - side];
            let got = &self.ends[side].got;
            (sender.session.acked..=sender.session.offered()).contains(&(got.len() as u64))
                && got
                    .iter()
                    .zip(&sender.sent)
                    .all(|(got, sent)| **got == **sent)
        }
    }

    fn steps() -> impl Strategy<Value = Vec<(usize, Step)>> {
        let size = || prop_oneof![8 => 0..100usize, 1 => 0..150_000usize];
        let step = prop_oneof![
            6 => size().prop_map(Step::Send),
            1 => Just(Step::Ack),
            8 => size().prop_map(Step::Write),
            8 => size().prop_map(Step::Deliver),
            1 => Just(Step::Redial),
            4 => (0..2usize).prop_map(Step::Accept),
        ];
        prop::collection::vec((0..2usize, step), 0..200)
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(1),
            ..Default::default()
        })]

        #[test]
        fn nothing_is_lost_or_repeated(steps in steps()) {
            let mut world = World::new();
            for (side, step) in steps {
                world.step(side, step);
                prop_assert!(world.arrived_in_order(0) && world.arrived_in_order(1));
            }

            for side in [0, 1].repeat(50) {
                world.step(side, Step::Accept(usize::MAX));
                world.step(side, Step::Deliver(1 << 30));
                world.step(side, Step::Ack);
                world.step(side, Step::Write(1 << 30));
            }
            for (side, end) in world.ends.iter().enumerate() {
                prop_assert!(world.arrived_in_order(side));
                prop_assert!(end.session.is_fully_acked() && end.session.unacked.is_empty());
            }
        }

        #[test]
        fn a_restarted_end_never_takes_the_middle_of_a_session(before in 1..20usize) {
            let mut world = World::new();
            for _ in 0..before {
                world.step(0, Step::Send(8));
            }
            world.step(0, Step::Write(9999));
            world.step(1, Step::Deliver(9999));
            world.step(1, Step::Ack);
            world.step(1, Step::Write(9999));
            world.step(0, Step::Deliver(9999));

            let next = world.ends[0].session.send(Frame::Reply(0, Payload::default()));
            prop_assert!(Session::default().receive(next, 0).is_err());
        }
    }
}
