//! bincode, little-endian, with fixed-size integers.

use bincode::{
    config::{self, Config},
    error::{DecodeError, EncodeError},
};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    faults::{unreadable, unwritable},
    payload::{Payload, Writer},
    stack::{StackLimit, TOO_DEEP},
};
use crate::{Fault, limits::MAX_MESSAGE_SIZE};

fn format() -> impl Config {
    config::standard()
        .with_fixed_int_encoding()
        .with_limit::<MAX_MESSAGE_SIZE>()
}

impl bincode::enc::write::Writer for Writer {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> Result<(), EncodeError> {
        self.put(bytes).map_err(|_| EncodeError::UnexpectedEnd)
    }
}

#[inline]
pub(super) fn write<T: Serialize + ?Sized>(value: &T, out: &mut Writer) -> Result<(), Fault> {
    bincode::serde::encode_into_writer(value, out, format()).map_err(|error| match error {
        EncodeError::UnexpectedEnd => Fault::TooLarge,
        EncodeError::OtherString(reason) => unwritable(reason),
        error => unwritable(error),
    })
}

pub(crate) fn encode<T: Serialize + ?Sized>(value: &T) -> Result<Payload, Fault> {
    let mut out = Writer::default();
    write(value, &mut out)?;
    Ok(out.finish())
}

/// Feeds bincode from a slice, and bounds its nesting.
struct Reader<'a> {
    rest: &'a [u8],
    stack: StackLimit,
}

impl bincode::de::read::Reader for Reader<'_> {
    #[inline]
    fn read(&mut self, into: &mut [u8]) -> Result<(), DecodeError> {
        if self.stack.is_exceeded() {
            return Err(DecodeError::Other(TOO_DEEP));
        }

        let (bytes, rest) = self
            .rest
            .split_at_checked(into.len())
            .ok_or(DecodeError::Other("it ends early"))?;
        into.copy_from_slice(bytes);
        self.rest = rest;
        Ok(())
    }
}

/// Reads one value, which must take up all of the bytes.
pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Fault> {
    let mut reader = Reader {
        rest: bytes,
        stack: StackLimit::from_here(),
    };

    let reason = match bincode::serde::decode_from_reader(&mut reader, format()) {
        Ok(value) if reader.rest.is_empty() => return Ok(value),
        Ok(_) => format!("{} bytes are left over", reader.rest.len()),
        Err(DecodeError::Other(reason)) => reason.to_owned(),
        Err(DecodeError::OtherString(reason)) => reason,
        Err(error) => error.to_string(),
    };
    Err(unreadable(reason))
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    enum Tree {
        Leaf(u16, String),
        Branch(Box<Tree>),
    }

    #[test]
    fn the_format_is_pinned() {
        let value = (
            Tree::Branch(Box::new(Tree::Leaf(258, "hi".into()))),
            Some(-2i32),
            1.0f32,
        );
        let golden =
            b"\x01\0\0\0\0\0\0\0\x02\x01\x02\0\0\0\0\0\0\0hi\x01\xfe\xff\xff\xff\0\0\x80\x3f";
        assert_eq!(&*encode(&value).unwrap(), golden);
        assert_eq!(decode(golden), Ok(value));
    }

    #[test]
    fn a_huge_claimed_length_is_refused() {
        assert!(decode::<String>(&(1u64 << 44).to_le_bytes()).is_err());
        assert!(decode::<Vec<u64>>(&(1u64 << 44).to_le_bytes()).is_err());
    }

    #[test]
    fn nesting_is_bounded_far_above_real_use() {
        let nested = |depth| [[1, 0, 0, 0].repeat(depth), vec![0; 14]].concat();
        assert!(decode::<Tree>(&nested(128)).is_ok());
        assert!(
            decode::<Tree>(&nested(1 << 20))
                .unwrap_err()
                .to_string()
                .contains("nested too deeply")
        );
    }
}
