//! The bytes on a transfer connection. Numbers are little-endian.
//!
//! The owner first sends the connection's id, a `u64`. Each exchange then has these parts:
//!
//! 1. The peer sends a `u16` count, that many [`Request`]s, and the bytes of each write.
//! 2. The owner sends a [`Status`] for each request, and the bytes of each read that it accepted.
//! 3. If any of those reads allowed lending, the peer sends a [`RECEIPT`] for all the bytes.
//! 4. The owner sends a second status for each of those reads, which says whether its bytes held
//!    still. If they didn't, some of them may be zeros.

use std::io;

use crate::table::Refusal;

/// The service that a connection is opened to. Its number is the protocol's version.
pub(super) const SERVICE: &str = "rdma-tcp-1";

/// Jobs up to this size have connections of their own, so that they never wait behind bulk. While
/// they follow each other closely, the owner polls for the next.
pub(super) const SMALL_JOB: usize = 64 << 10;

/// Says that the peer has taken all of an exchange's bytes out of its socket.
pub(super) const RECEIPT: [u8; 1] = [1];

/// The flags of a request, of which at most one is set.
const WRITE: u64 = 1;
const LEND: u64 = 2;
/// The demanded version of a request that takes any.
const NO_DEMAND: u64 = u64::MAX;
/// The longest request, which is the largest chunk size that the settings allow.
const MAX_LEN: u64 = 1 << 30;

/// The error for bytes that don't follow the protocol.
pub(super) fn malformed() -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        "the other proc broke the transfer protocol",
    )
}

/// A read or write of one range of an exposure.
///
/// It is five `u64`s: the slot with the flags in its upper half, the key, the offset, the length
/// and the demanded version.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Request {
    pub write: bool,
    /// The owner may lend the socket its pages rather than copy them. Only a read can allow that.
    pub lend: bool,
    pub slot: u32,
    pub key: u64,
    /// Where the range starts in the exposure.
    pub offset: usize,
    pub len: usize,
    /// The only version that a read accepts.
    pub demand: Option<u64>,
}

impl Request {
    pub const SIZE: usize = 40;

    pub fn encode(&self) -> [u8; Self::SIZE] {
        let mut flags = 0;
        if self.write {
            flags |= WRITE;
        }
        if self.lend {
            flags |= LEND;
        }

        let words = [
            flags << 32 | u64::from(self.slot),
            self.key,
            self.offset as u64,
            self.len as u64,
            self.demand.unwrap_or(NO_DEMAND),
        ];
        let bytes = words.map(u64::to_le_bytes);
        bytes.as_flattened().try_into().expect("five words")
    }

    /// The end of a range that this accepts doesn't overflow.
    pub fn decode(bytes: &[u8; Self::SIZE]) -> io::Result<Self> {
        let (words, _) = bytes.as_chunks();
        let [flags_and_slot, key, offset, len, demand] =
            std::array::from_fn(|index| u64::from_le_bytes(words[index]));
        let flags = flags_and_slot >> 32;

        let has_known_flags = matches!(flags, 0 | WRITE | LEND);
        if !has_known_flags || len > MAX_LEN || offset > isize::MAX as u64 {
            return Err(malformed());
        }

        Ok(Self {
            write: flags == WRITE,
            lend: flags == LEND,
            slot: flags_and_slot as u32,
            key,
            offset: offset as usize,
            len: len as usize,
            demand: (demand != NO_DEMAND).then_some(demand),
        })
    }
}

/// The owner's answer to a request: the exposure's version, or a refusal.
///
/// It is one `u64`. The lowest byte is the refusal's code, or else zero with the version above it.
pub(super) type Status = Result<u64, Refusal>;

pub(super) fn encode_status(status: Status) -> [u8; 8] {
    let word = match status {
        Ok(version) => version << 8,
        Err(refusal) => refusal as u64,
    };
    word.to_le_bytes()
}

pub(super) fn decode_status(bytes: [u8; 8]) -> io::Result<Status> {
    /// The refusals that a read or write can get.
    const REFUSALS: [Refusal; 4] = [
        Refusal::Revoked,
        Refusal::Stale,
        Refusal::ReadOnly,
        Refusal::OutOfRange,
    ];

    let code = bytes[0];
    if code == 0 {
        let version = u64::from_le_bytes(bytes) >> 8;
        return Ok(Ok(version));
    }

    match REFUSALS.into_iter().find(|&refusal| refusal as u8 == code) {
        Some(refusal) => Ok(Err(refusal)),
        None => Err(malformed()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn the_format_is_pinned() {
        let write = Request {
            write: true,
            lend: false,
            slot: 2,
            key: 3,
            offset: 4,
            len: 5,
            demand: None,
        };
        let golden = b"\x02\0\0\0\x01\0\0\0\
                       \x03\0\0\0\0\0\0\0\
                       \x04\0\0\0\0\0\0\0\
                       \x05\0\0\0\0\0\0\0\
                       \xff\xff\xff\xff\xff\xff\xff\xff";
        assert_eq!(&write.encode(), golden);
        assert_eq!(Request::decode(golden).unwrap(), write);

        let lent_read = Request {
            write: false,
            lend: true,
            ..write
        };
        assert_eq!(lent_read.encode()[4], 2);

        for (status, golden) in [
            (Ok(7), *b"\0\x07\0\0\0\0\0\0"),
            (Err(Refusal::Stale), *b"\x02\0\0\0\0\0\0\0"),
        ] {
            assert_eq!(encode_status(status), golden);
            assert_eq!(decode_status(golden).unwrap(), status);
        }
    }

    /// Mostly zeros, or hardly any request would be accepted.
    fn sparse_bytes() -> impl Strategy<Value = Vec<u8>> {
        let byte = prop_oneof![9 => Just(0), 1 => any::<u8>()];
        prop::collection::vec(byte, Request::SIZE)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_request_is_refused_or_round_trips(bytes in sparse_bytes()) {
            let bytes = bytes.try_into().unwrap();
            if let Ok(request) = Request::decode(&bytes) {
                prop_assert_eq!(request.encode(), bytes);
                prop_assert!(request.offset.checked_add(request.len).is_some());
            }
        }
    }
}
