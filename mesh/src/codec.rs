//! The one place that knows the serialization format: bincode, little-endian, with fixed-size integers.

use std::ops::Deref;

use bincode::{
    config::{self, Config},
    de::read::Reader,
    enc::write::Writer,
    error::{DecodeError, EncodeError},
};
use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};
use smallvec::SmallVec;

use crate::{
    Fault,
    limits::{DECODE_STACK, MAX_MESSAGE_SIZE},
};

/// Up to this size, copying a payload is cheaper than sharing it.
pub(crate) const COPY_LIMIT: usize = 16 << 10;

type Inline = SmallVec<[u8; 48]>;

/// A serialized value.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Payload {
    Copied(Inline),
    Shared(Bytes),
}

impl Deref for Payload {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Copied(bytes) => bytes,
            Self::Shared(bytes) => bytes,
        }
    }
}

impl From<&[u8]> for Payload {
    fn from(bytes: &[u8]) -> Self {
        Self::Copied(Inline::from_slice(bytes))
    }
}

impl Default for Payload {
    fn default() -> Self {
        Self::Copied(Inline::new())
    }
}

fn format() -> impl Config {
    config::standard()
        .with_fixed_int_encoding()
        .with_limit::<MAX_MESSAGE_SIZE>()
}

struct Bounded(Inline);

impl Writer for Bounded {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> Result<(), EncodeError> {
        if self.0.len() + bytes.len() > MAX_MESSAGE_SIZE {
            return Err(EncodeError::UnexpectedEnd);
        }
        match bytes {
            [byte] => self.0.push(*byte),
            _ => self.0.extend_from_slice(bytes),
        }
        Ok(())
    }
}

pub(crate) fn encode<T: Serialize + ?Sized>(value: &T) -> Result<Payload, Fault> {
    let mut out = Bounded(Inline::new());
    match bincode::serde::encode_into_writer(value, &mut out, format()) {
        Ok(()) if out.0.len() <= COPY_LIMIT => Ok(Payload::Copied(out.0)),
        Ok(()) => Ok(Payload::Shared(out.0.into_vec().into())),
        Err(EncodeError::UnexpectedEnd) => Err(Fault::TooLarge),
        Err(error) => Err(Fault::Encoding(format!("can't serialize it ({error})"))),
    }
}

/// Every level of a recursive type reads at least a byte, so the reader is the place to see the stack grow.
struct Shallow<'a> {
    rest: &'a [u8],
    stack_start: usize,
}

#[inline(always)]
fn stack_position() -> usize {
    let marker = 0u8;
    (&raw const marker).addr()
}

impl Reader for Shallow<'_> {
    #[inline]
    fn read(&mut self, into: &mut [u8]) -> Result<(), DecodeError> {
        if stack_position().abs_diff(self.stack_start) > DECODE_STACK {
            return Err(DecodeError::Other("it is nested too deeply"));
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

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Fault> {
    let mut reader = Shallow {
        rest: bytes,
        stack_start: stack_position(),
    };
    let reason = match bincode::serde::decode_from_reader(&mut reader, format()) {
        Ok(value) if reader.rest.is_empty() => return Ok(value),
        Ok(_) => format!("{} bytes are left over", reader.rest.len()),
        Err(DecodeError::Other(reason)) => reason.to_owned(),
        Err(DecodeError::OtherString(reason)) => reason,
        Err(error) => error.to_string(),
    };
    Err(Fault::Encoding(format!("can't deserialize it ({reason})")))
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
