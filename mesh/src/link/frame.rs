//! The frames of a link, as bytes.
//!
//! A frame is `length: u32, kind: u8, seq: u64, ack: u64`, little-endian, and then `length` bytes
//! that depend on the kind. Texts are a `u16` length and UTF-8.

use bytes::{BufMut, Bytes, BytesMut};
use serde::{Deserialize, Serialize};

use crate::{
    codec::{self, COPY_LIMIT, Payload, STAMP_SIZE},
    error::Failure,
    limits::MAX_MESSAGE_SIZE,
};

// The layout of a frame's header, which starts with the length.
const KIND_AT: usize = 4;
const SEQ_AT: usize = KIND_AT + 1;
const ACK_AT: usize = SEQ_AT + 8;
const HEADER: usize = ACK_AT + 8;

// The kinds of frame.
const ACK: u8 = 0;
const MAIL: u8 = 1;
const REPLY: u8 = 2;
const CONTROL: u8 = 3;

/// The size of a call's number.
const CALL: usize = size_of::<u64>();
/// The size of a text's length.
const TEXT_LENGTH: usize = size_of::<u16>();
const MAX_TEXT: usize = u16::MAX as usize;
/// The body of the largest mail.
const MAX_BODY: usize = MAX_MESSAGE_SIZE + STAMP_SIZE + CALL + 3 * (TEXT_LENGTH + MAX_TEXT);

/// A frame that is larger than this gets a buffer of its own.
const READ_BUFFER: usize = 64 << 10;
/// The most that a buffer grows by at once.
const MAX_GROWTH: usize = 1 << 20;

/// Whom a message is for, and what it is.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct MailHeader<'a> {
    /// Zero for a one-way message.
    pub call: u64,
    pub actor: &'a str,
    pub message: &'a str,
    /// Empty if the sender was in no span.
    pub trace: &'a str,
}

/// The rare frames, whose bodies go through the codec.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum Control {
    /// A call failed.
    Failed { call: u64, failure: Failure },
    /// A one-way message failed.
    Bounce {
        actor: String,
        message: String,
        failure: Failure,
    },
    /// So many bytes have left an actor's mailbox, with so many one-way messages among them.
    Credit {
        actor: String,
        bytes: u64,
        one_way: u64,
    },
    /// The caller no longer waits.
    Cancel { actor: String, call: u64 },
    /// The sender is shutting down.
    Goodbye,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Frame<'a> {
    /// Carries only its header's ack. It has no number, and doubles as the heartbeat.
    Ack,
    /// A message for an actor.
    Mail(MailHeader<'a>, Payload),
    /// The reply to the call that has this number.
    Reply(u64, Payload),
    Control(Control),
}

/// How the peer broke the protocol.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("it broke the protocol: {0}")]
pub(crate) struct Malformed(pub &'static str);

impl Frame<'_> {
    /// Appends the frame to `out`, but for a large payload, which is returned and must be sent
    /// next.
    pub fn write(self, seq: u64, ack: u64, out: &mut BytesMut) -> Option<Bytes> {
        let mut put_header = |kind: u8, length: usize| {
            let mut bytes = [0; HEADER];
            bytes[..KIND_AT].copy_from_slice(&(length as u32).to_le_bytes());
            bytes[KIND_AT] = kind;
            bytes[SEQ_AT..ACK_AT].copy_from_slice(&seq.to_le_bytes());
            bytes[ACK_AT..].copy_from_slice(&ack.to_le_bytes());
            out.put_slice(&bytes);
        };

        let payload = match self {
            Self::Ack => {
                put_header(ACK, 0);
                return None;
            }
            Self::Mail(header, payload) => {
                let texts = [header.actor, header.message, header.trace]
                    .map(|text| &text[..text.floor_char_boundary(MAX_TEXT)]);
                let texts_len: usize = texts.iter().map(|text| TEXT_LENGTH + text.len()).sum();

                put_header(MAIL, CALL + texts_len + payload.len());
                out.put_u64_le(header.call);
                for text in texts {
                    out.put_u16_le(text.len() as u16);
                    out.put_slice(text.as_bytes());
                }
                payload
            }
            Self::Reply(call, payload) => {
                put_header(REPLY, CALL + payload.len());
                out.put_u64_le(call);
                payload
            }
            Self::Control(control) => {
                let payload = codec::encode(&control).unwrap_or_default();
                put_header(CONTROL, payload.len());
                payload
            }
        };

        match payload {
            Payload::Shared(bytes) => Some(bytes),
            Payload::Copied(bytes) => {
                out.put_slice(&bytes);
                None
            }
        }
    }
}

/// A frame with its header's numbers.
#[derive(Debug, PartialEq)]
pub(crate) struct Numbered<'a> {
    pub seq: u64,
    pub ack: u64,
    pub frame: Frame<'a>,
}

/// What is left to parse of a frame.
struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (first, rest) = self
            .0
            .split_first_chunk()
            .ok_or(Malformed("a frame ends early"))?;
        self.0 = rest;
        Ok(*first)
    }

    fn number(&mut self) -> Result<u64, Malformed> {
        self.array().map(u64::from_le_bytes)
    }

    fn text(&mut self) -> Result<&'a str, Malformed> {
        let length = u16::from_le_bytes(self.array()?).into();
        let (text, rest) = self
            .0
            .split_at_checked(length)
            .ok_or(Malformed("a name ends early"))?;
        self.0 = rest;

        // Most messages have no trace.
        if text.is_empty() {
            return Ok("");
        }
        str::from_utf8(text).map_err(|_| Malformed("a name is not UTF-8"))
    }
}

/// Parses one whole frame. If `owner` holds it, a large payload is shared rather than copied.
fn parse<'a>(bytes: &'a [u8], owner: Option<&Bytes>) -> Result<Numbered<'a>, Malformed> {
    let payload = |rest: &[u8]| match owner {
        Some(owner) if rest.len() > COPY_LIMIT => Payload::Shared(owner.slice_ref(rest)),
        _ => rest.into(),
    };

    let mut cursor = Cursor(bytes);
    let [_length @ .., kind] = cursor.array::<SEQ_AT>()?;
    let seq = cursor.number()?;
    let ack = cursor.number()?;

    let frame = match kind {
        ACK => Frame::Ack,
        MAIL => {
            let header = MailHeader {
                call: cursor.number()?,
                actor: cursor.text()?,
                message: cursor.text()?,
                trace: cursor.text()?,
            };
            Frame::Mail(header, payload(cursor.0))
        }
        REPLY => {
            let call = cursor.number()?;
            Frame::Reply(call, payload(cursor.0))
        }
        CONTROL => match codec::decode(cursor.0) {
            Ok(control) => Frame::Control(control),
            Err(_) => return Err(Malformed("a control frame is unreadable")),
        },
        _ => return Err(Malformed("a frame is of no known kind")),
    };
    Ok(Numbered { seq, ack, frame })
}

/// Cuts one connection's bytes into frames. It holds at most twice what has arrived, whatever a
/// header claims.
pub(crate) struct Deframer {
    buffer: Vec<u8>,
    /// How much of the buffer holds bytes that have come.
    filled: usize,
    /// The size of the frame at the front, once its header has come.
    wanted: usize,
}

impl Deframer {
    pub fn new() -> Self {
        Self {
            buffer: vec![0; READ_BUFFER],
            filled: 0,
            wanted: 0,
        }
    }

    /// Where the next bytes go. Never empty.
    pub fn space(&mut self) -> &mut [u8] {
        if self.filled == self.buffer.len() {
            // Zeroing in small steps keeps the thread free for heartbeats.
            let grown = self.filled + self.filled.min(MAX_GROWTH);
            self.buffer.resize(grown.min(self.wanted), 0);
        }
        &mut self.buffer[self.filled..]
    }

    /// Takes note of `count` new bytes, and hands over each frame that they complete.
    pub fn advance(
        &mut self,
        count: usize,
        mut take: impl FnMut(Numbered<'_>) -> Result<(), Malformed>,
    ) -> Result<(), Malformed> {
        self.filled += count;

        // A large frame fills the buffer exactly, so its payload can keep that buffer.
        if self.wanted > READ_BUFFER {
            if self.filled < self.wanted {
                return Ok(());
            }
            let whole = Bytes::from(std::mem::replace(self, Self::new()).buffer);
            return take(parse(&whole, Some(&whole))?);
        }

        let mut start = 0;
        while let Some(length) = self.buffer[start..self.filled].first_chunk() {
            let length = u32::from_le_bytes(*length) as usize;
            if length > MAX_BODY {
                return Err(Malformed("a frame is over the size limit"));
            }

            self.wanted = HEADER + length;
            if start + self.wanted > self.filled {
                break;
            }

            take(parse(&self.buffer[start..start + self.wanted], None)?)?;
            start += self.wanted;
        }

        // The start of an incomplete frame moves to the front.
        self.buffer.copy_within(start..self.filled, 0);
        self.filled -= start;
        Ok(())
    }

    #[cfg(test)]
    pub fn feed(
        &mut self,
        mut bytes: &[u8],
        mut take: impl FnMut(Numbered<'_>) -> Result<(), Malformed>,
    ) -> Result<(), Malformed> {
        while !bytes.is_empty() {
            let count = std::io::Read::read(&mut bytes, self.space()).unwrap();
            self.advance(count, &mut take)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn frames_are_pinned() {
        let header = MailHeader {
            call: 3,
            actor: "a",
            message: "Hi",
            trace: "",
        };
        let credit = Control::Credit {
            actor: "a".into(),
            bytes: 9,
            one_way: 1,
        };
        for (frame, start, body) in [
            (Frame::Ack, b"\0\0\0\0\0", &b""[..]),
            (
                Frame::Mail(header, b"!"[..].into()),
                b"\x12\0\0\0\x01",
                b"\x03\0\0\0\0\0\0\0\x01\0a\x02\0Hi\0\0!",
            ),
            (
                Frame::Reply(3, b"!"[..].into()),
                b"\x09\0\0\0\x02",
                b"\x03\0\0\0\0\0\0\0!",
            ),
            (
                Frame::Control(credit),
                b"\x1d\0\0\0\x03",
                b"\x02\0\0\0\x01\0\0\0\0\0\0\0a\x09\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0",
            ),
        ] {
            let golden = [start, &b"\x01\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0"[..], body].concat();
            let mut out = BytesMut::new();
            frame.clone().write(1, 2, &mut out);
            assert_eq!(out, golden);
            assert_eq!(
                parse(&golden, None),
                Ok(Numbered {
                    seq: 1,
                    ack: 2,
                    frame
                })
            );
        }
    }

    #[test]
    fn a_header_alone_allocates_nothing() {
        let mut deframer = Deframer::new();
        deframer
            .feed(
                &[&(MAX_BODY as u32).to_le_bytes()[..], &[1; 100_000]].concat(),
                |_| unreachable!(),
            )
            .unwrap();
        assert!(deframer.buffer.capacity() <= 2 * 100_004);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(1),
            ..Default::default()
        })]

        #[test]
        fn a_frame_of_garbage_is_taken_or_refused(
            kind in 0u8..5,
            body in prop::collection::vec(0u8..4, 0..60),
        ) {
            let length = (body.len() as u32).to_le_bytes();
            let bytes = [&length[..], &[kind], &[0; 16], &body].concat();

            let mut taken = 0;
            let result = Deframer::new().feed(&bytes, |_| {
                taken += 1;
                Ok(())
            });
            prop_assert_eq!(taken, usize::from(result.is_ok()));
        }
    }
}
