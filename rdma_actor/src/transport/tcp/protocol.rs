//! The bytes on a transfer connection. Numbers are little-endian.
//!
//! The owner first sends the connection's `u64` id. Then, in turns:
//! - the peer sends a `u16` count, that many [`Ask`]s, and the bytes of each write;
//! - the owner sends a verdict for each ask, then the bytes of each read that it accepted, and then for each of those a
//!   second verdict, which says whether they held still. If not, the rest of them may be zeros;
//! - if any of those reads allowed lending, the second verdicts wait for the peer's [`RECEIPT`] of all the bytes.

use std::io;

use crate::table::Refusal;

pub(super) const RECEIPT: [u8; 1] = [1];
const NO_DEMAND: u64 = u64::MAX;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Ask {
    pub write: bool,
    /// The owner may lend the socket its pages rather than copy them.
    pub lend: bool,
    pub slot: u32,
    pub key: u64,
    pub offset: usize,
    pub len: usize,
    pub demand: Option<u64>,
}

pub(super) fn malformed() -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        "the other proc broke the transfer protocol",
    )
}

impl Ask {
    pub const SIZE: usize = 40;

    pub fn encode(&self) -> [u8; Self::SIZE] {
        let first = u64::from(self.slot) | u64::from(self.write) << 32 | u64::from(self.lend) << 33;
        let words = [
            first,
            self.key,
            self.offset as u64,
            self.len as u64,
            self.demand.unwrap_or(NO_DEMAND),
        ];
        words
            .map(u64::to_le_bytes)
            .as_flattened()
            .try_into()
            .expect("five words")
    }

    pub fn decode(bytes: &[u8; Self::SIZE]) -> io::Result<Self> {
        let [first, key, offset, len, demand] =
            std::array::from_fn(|index| u64::from_le_bytes(bytes.as_chunks().0[index]));
        if first >> 32 > 2 || len > 1 << 30 || offset > isize::MAX as u64 {
            return Err(malformed());
        }
        let demand = Some(demand).filter(|demand| *demand != NO_DEMAND);
        Ok(Self {
            write: first >> 32 == 1,
            lend: first >> 32 == 2,
            slot: first as u32,
            key,
            offset: offset as usize,
            len: len as usize,
            demand,
        })
    }
}

/// A version, or a refusal.
pub(super) type Verdict = Result<u64, Refusal>;

pub(super) fn encode_verdict(verdict: Verdict) -> [u8; 8] {
    verdict
        .map_or_else(|refusal| refusal as u64, |version| version << 8)
        .to_le_bytes()
}

pub(super) fn decode_verdict(bytes: [u8; 8]) -> io::Result<Verdict> {
    let refusals = [
        Refusal::Revoked,
        Refusal::Stale,
        Refusal::ReadOnly,
        Refusal::OutOfRange,
    ];
    match bytes[0] {
        0 => Ok(Ok(u64::from_le_bytes(bytes) >> 8)),
        code => refusals
            .into_iter()
            .find(|refusal| *refusal as u8 == code)
            .map(Err)
            .ok_or_else(malformed),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_format_is_pinned() {
        let ask = Ask {
            write: true,
            lend: false,
            slot: 2,
            key: 3,
            offset: 4,
            len: 5,
            demand: None,
        };
        let golden = b"\x02\0\0\0\x01\0\0\0\x03\0\0\0\0\0\0\0\x04\0\0\0\0\0\0\0\x05\0\0\0\0\0\0\0\xff\xff\xff\xff\xff\xff\xff\xff";
        assert_eq!((&ask.encode(), Ask::decode(golden).unwrap()), (golden, ask));
        assert_eq!(
            Ask {
                write: false,
                lend: true,
                ..ask
            }
            .encode()[4],
            2
        );
        for (verdict, golden) in [
            (Ok(7), *b"\0\x07\0\0\0\0\0\0"),
            (Err(Refusal::Stale), *b"\x02\0\0\0\0\0\0\0"),
        ] {
            assert_eq!(
                (encode_verdict(verdict), decode_verdict(golden).unwrap()),
                (golden, verdict)
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_ask_is_refused_or_round_trips(bytes in prop::collection::vec(prop_oneof![9 => Just(0), 1 => any::<u8>()], Ask::SIZE)) {
            let bytes = bytes.try_into().unwrap();
            if let Ok(ask) = Ask::decode(&bytes) {
                prop_assert!(ask.encode() == bytes && ask.offset.checked_add(ask.len).is_some());
            }
        }
    }
}
