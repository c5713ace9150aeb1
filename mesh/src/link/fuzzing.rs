//! Frames and sessions against any bytes. `integration/fuzz` picks them; the tests here take seeded
//! ones.

use std::{io::Read, sync::LazyLock};

use bytes::{Bytes, BytesMut};

use super::{
    frame::{Deframer, Frame, Malformed, Numbered},
    session::Session,
};
use crate::codec::{COPY_LIMIT, Payload};

const HEADER: usize = 21;
/// An input stands for up to this many bytes, so that a short one reaches the paths for large
/// frames.
const BUDGET: usize = 400_000;

static NOISE: LazyLock<Bytes> = LazyLock::new(|| {
    (0..BUDGET as u32)
        .map(|at| (at.wrapping_mul(at).wrapping_mul(0x9e37_79b1) >> 24) as u8)
        .collect()
});

/// Mostly small, and up to twice the read buffer.
fn size(byte: u8) -> usize {
    if byte < 240 {
        byte.into()
    } else {
        usize::from(byte - 239) * 8192 - HEADER
    }
}

fn bytes_of(Numbered { seq, ack, frame }: Numbered<'_>) -> Vec<u8> {
    let mut head = BytesMut::new();
    let tail = frame.write(seq, ack, &mut head).unwrap_or_default();
    [&head[..], &tail].concat()
}

/// Reads a stream in pieces of the given sizes. Gives each frame, written out again, and how it
/// ended.
fn deframe(
    stream: &[u8],
    mut pieces: impl Iterator<Item = usize>,
) -> (Vec<Vec<u8>>, Result<(), Malformed>) {
    let mut deframer = Deframer::new();
    let mut rest = stream;
    let mut frames = Vec::new();
    let mut end = Ok(());

    while end.is_ok() && !rest.is_empty() {
        let space = deframer.space();
        assert!((1..=(stream.len() - rest.len()).max(64 << 10)).contains(&space.len()));

        let piece = pieces.next().unwrap_or(usize::MAX).min(space.len());
        let count = rest.read(&mut space[..piece]).unwrap();
        end = deframer.advance(count, |frame| {
            frames.push(bytes_of(frame));
            Ok(())
        });
    }
    (frames, end)
}

/// Builds a stream from raw bytes, noise, and frames whose length is right.
fn stream_of(mut script: &[u8]) -> Vec<u8> {
    let mut stream = Vec::new();
    while let [step, literal, noise, rest @ ..] = script
        && stream.len() < BUDGET / 2
    {
        let (literal, rest) = rest.split_at(usize::from(*literal).min(rest.len()));
        let noise = &NOISE[..size(*noise)];

        if step % 8 < 5 {
            stream.extend(((literal.len() + noise.len()) as u32).to_le_bytes());
            stream.push(step % 8);
            stream.extend(&NOISE[usize::from(*step)..][..16]);
        }
        stream.extend_from_slice(literal);
        stream.extend_from_slice(noise);
        script = rest;
    }
    stream
}

/// Panics unless a stream gives the same frames however it is cut, and they are the ones that its
/// lengths mark.
pub fn frames(input: &[u8]) {
    let Some((cuts, script)) = input.split_first_chunk::<8>() else {
        return;
    };
    let stream = stream_of(script);
    let (frames, end) = deframe(&stream, std::iter::empty());
    let (cut_frames, cut_end) = deframe(
        &stream,
        cuts.iter().cycle().take(500).map(|cut| size(*cut).max(1)),
    );
    assert!(frames == cut_frames && end == cut_end);

    let claimed = |bytes: &[u8]| Some(HEADER + u32::from_le_bytes(*bytes.first_chunk()?) as usize);
    let mut rest = &stream[..];
    for frame in &frames {
        let original = rest.split_off(..claimed(rest).unwrap()).unwrap();
        assert_eq!(frame[4..HEADER], original[4..HEADER]);
        // An ack's body is ignored, and a duration in a control frame has several forms.
        assert!(frame == original || matches!(frame[4], 0 | 3));
    }
    assert!(
        end.is_err() || claimed(rest).is_none_or(|len| len > rest.len()),
        "a whole frame was held back"
    );
    assert!(deframe(&frames.concat(), std::iter::empty()) == (frames, Ok(())));
}

/// A session, and what its peer knows.
struct Watched {
    session: Session,
    sent: Vec<Payload>,
    connection: Deframer,
    /// The last frame that has come on this connection.
    arrived: u64,
    acked: u64,
    received: u64,
}

impl Watched {
    fn send(&mut self, len: usize) {
        let bytes = NOISE.slice(self.sent.len()..self.sent.len() + len);
        self.sent.push(if len > COPY_LIMIT {
            Payload::Shared(bytes)
        } else {
            bytes[..].into()
        });
        let seq = self
            .session
            .send(Frame::Reply(0, self.sent[self.sent.len() - 1].clone()));
        assert_eq!(seq, self.sent.len() as u64);
    }

    /// The socket takes only part of what it is offered.
    fn write(&mut self, offer: usize, take: usize) {
        let output = self.session.output(offer).concat();
        assert!(
            output.len() <= offer
                && output.is_empty() == (offer == 0 || !self.session.has_output())
        );

        let mut taken = &output[..take.min(output.len())];
        self.session.wrote(taken.len());
        while !taken.is_empty() {
            let count = taken.read(self.connection.space()).unwrap();
            let check = |Numbered { seq, ack, frame }: Numbered<'_>| {
                assert!(ack <= self.received && seq <= self.session.offered());
                if let Frame::Reply(_, payload) = frame {
                    assert!(
                        seq > self.arrived && seq <= self.arrived.max(self.acked) + 1,
                        "a repeat, or a gap"
                    );
                    assert!(*payload == *self.sent[seq as usize - 1]);
                    self.arrived = seq;
                }
                Ok(())
            };
            self.connection.advance(count, check).unwrap();
        }
    }

    fn receive(&mut self, seq: u64, ack: u64) {
        let is_possible = seq <= self.received + 1 && ack <= self.session.offered();
        assert_eq!(
            self.session.receive(seq, ack).ok(),
            is_possible.then_some(seq > self.received)
        );
        if is_possible {
            self.received = self.received.max(seq);
            self.acked = self.acked.max(ack);
        }
        assert_eq!(
            self.session.is_fully_acked(),
            self.acked == self.sent.len() as u64
        );
    }
}

/// Panics unless a session, whatever numbers its peer claims and whenever it reconnects, refuses
/// the impossible ones, takes each frame once, and sends all that is not acked in order.
pub fn session(input: &[u8]) {
    let mut end = Watched {
        session: Session::default(),
        sent: Vec::new(),
        connection: Deframer::new(),
        arrived: 0,
        acked: 0,
        received: 0,
    };
    let mut budget = BUDGET / 2;
    let near = |number: u64, by: u8| number.wrapping_add_signed((by as i8 / 32).into());

    for &[step, first, second] in input.as_chunks().0 {
        match step % 8 {
            0 | 1 if size(first) < budget => {
                budget -= size(first) + 1;
                end.send(size(first));
            }
            2 => assert_eq!(end.session.send(Frame::Ack), 0),
            3 | 4 => end.write(size(first), size(second)),
            5 => end.receive(
                near(end.received, first),
                near(end.session.offered(), second),
            ),
            6 => end.receive(first.into(), second.into()),
            _ => {
                end.connection = Deframer::new();
                end.arrived = 0;
                end.session.reconnect();
            }
        }
    }

    while end.session.has_output() {
        end.write(usize::MAX, usize::MAX);
    }
    assert_eq!(end.arrived.max(end.acked), end.sent.len() as u64);
}

#[test]
fn seeded_streams_and_peers_break_no_promise() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let len = random.usize(..400);
        let input: Vec<u8> = (0..len)
            .map(|_| {
                if random.bool() {
                    random.u8(..4)
                } else {
                    random.u8(..)
                }
            })
            .collect();
        frames(&input);
        session(&input);
    }
}
