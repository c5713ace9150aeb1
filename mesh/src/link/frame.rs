//! The frames of a link, as bytes.
//!
//! A frame is `length: u32, kind: u8, seq: u64, ack: u64`, little-endian, and then `length` bytes that depend on the
//! kind. Texts are a `u16` length and UTF-8.

use bytes::{BufMut, Bytes, BytesMut};
use serde::{Deserialize, Serialize};

use crate::{
    codec::{self, COPY_LIMIT, Payload, STAMP_SIZE},
    error::Failure,
    limits::MAX_MESSAGE_SIZE,
};

const HEADER: usize = 4 + 1 + 8 + 8;
const MAX_BODY: usize = MAX_MESSAGE_SIZE + STAMP_SIZE + 8 + 3 * (2 + u16::MAX as usize);
const READ_BUFFER: usize = 64 << 10;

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
    Failed {
        call: u64,
        failure: Failure,
    },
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
    Cancel {
        actor: String,
        call: u64,
    },
    Goodbye,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Frame<'a> {
    /// Carries only its header's ack. It has no number, and doubles as the heartbeat.
    Ack,
    Mail(MailHeader<'a>, Payload),
    Reply(u64, Payload),
    Control(Control),
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("it broke the protocol: {0}")]
pub(crate) struct Malformed(pub &'static str);

impl Frame<'_> {
    /// Appends the frame to `out`, but for a large payload, which is returned and must be sent next.
    pub fn write(self, seq: u64, ack: u64, out: &mut BytesMut) -> Option<Bytes> {
        let mut header = |kind: u8, length: usize| {
            let mut bytes = [kind; HEADER];
            bytes[..4].copy_from_slice(&(length as u32).to_le_bytes());
            bytes[5..13].copy_from_slice(&seq.to_le_bytes());
            bytes[13..].copy_from_slice(&ack.to_le_bytes());
            out.put_slice(&bytes);
        };
        let payload = match self {
            Self::Ack => {
                header(0, 0);
                return None;
            }
            Self::Mail(
                MailHeader {
                    call,
                    actor,
                    message,
                    trace,
                },
                payload,
            ) => {
                let texts = [actor, message, trace]
                    .map(|text| &text[..text.floor_char_boundary(u16::MAX.into())]);
                header(
                    1,
                    8 + texts.iter().map(|text| 2 + text.len()).sum::<usize>() + payload.len(),
                );
                out.put_u64_le(call);
                for text in texts {
                    out.put_u16_le(text.len() as u16);
                    out.put_slice(text.as_bytes());
                }
                payload
            }
            Self::Reply(call, payload) => {
                header(2, 8 + payload.len());
                out.put_u64_le(call);
                payload
            }
            Self::Control(control) => {
                let payload = codec::encode(&control).unwrap_or_default();
                header(3, payload.len());
                payload
            }
        };
        match payload {
            Payload::Shared(bytes) => return Some(bytes),
            Payload::Copied(bytes) => out.put_slice(&bytes),
        }
        None
    }
}

/// A frame with its header's numbers.
#[derive(Debug, PartialEq)]
pub(crate) struct Numbered<'a> {
    pub seq: u64,
    pub ack: u64,
    pub frame: Frame<'a>,
}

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
        if text.is_empty() {
            Ok("")
        } else {
            str::from_utf8(text).map_err(|_| Malformed("a name is not UTF-8"))
        }
    }
}

/// Parses one whole frame. If `owner` holds it, a large payload is shared rather than copied.
fn parse<'a>(bytes: &'a [u8], owner: Option<&Bytes>) -> Result<Numbered<'a>, Malformed> {
    let payload = |rest: &[u8]| match owner {
        Some(owner) if rest.len() > COPY_LIMIT => Payload::Shared(owner.slice_ref(rest)),
        _ => rest.into(),
    };
    let mut cursor = Cursor(bytes);
    let [.., kind] = cursor.array::<5>()?;
    let (seq, ack) = (cursor.number()?, cursor.number()?);
    let frame = match kind {
        0 => Frame::Ack,
        1 => {
            let label = MailHeader {
                call: cursor.number()?,
                actor: cursor.text()?,
                message: cursor.text()?,
                trace: cursor.text()?,
            };
            Frame::Mail(label, payload(cursor.0))
        }
        2 => Frame::Reply(cursor.number()?, payload(cursor.0)),
        3 => Frame::Control(
            codec::decode(cursor.0).map_err(|_| Malformed("a control frame is unreadable"))?,
        ),
        _ => return Err(Malformed("a frame is of no known kind")),
    };
    Ok(Numbered { seq, ack, frame })
}

/// Cuts one connection's bytes into frames. It holds at most twice what has arrived, whatever a header claims.
pub(crate) struct Deframer {
    buffer: Vec<u8>,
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
            self.buffer
                .resize(self.wanted.min(self.filled + self.filled.min(1 << 20)), 0);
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
        let label = MailHeader {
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
                Frame::Mail(label, b"!"[..].into()),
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
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_frame_of_garbage_is_taken_or_refused(kind in 0u8..5, body in prop::collection::vec(0u8..4, 0..60)) {
            let bytes = [&(body.len() as u32).to_le_bytes()[..], &[kind], &[0; 16], &body].concat();
            let mut taken = 0;
            let result = Deframer::new().feed(&bytes, |_| {
                taken += 1;
                Ok(())
            });
            prop_assert_eq!(taken, usize::from(result.is_ok()));
        }
    }
}
