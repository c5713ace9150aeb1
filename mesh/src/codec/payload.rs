//! Serialized values, and the buffer that they are written into.

use std::ops::Deref;

use bytes::Bytes;
use smallvec::SmallVec;

use crate::limits::MAX_MESSAGE_SIZE;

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

impl From<Payload> for Bytes {
    fn from(payload: Payload) -> Self {
        match payload {
            Payload::Copied(bytes) => bytes.into_vec().into(),
            Payload::Shared(bytes) => bytes,
        }
    }
}

impl Default for Payload {
    fn default() -> Self {
        Self::Copied(Inline::new())
    }
}

/// The writer has reached the size limit of a message.
pub(super) struct Full;

/// Builds a [`Payload`]. A small one needs no allocation.
pub(super) struct Writer {
    bytes: Inline,
    limit: usize,
}

impl Default for Writer {
    #[inline]
    fn default() -> Self {
        Self::after(&[])
    }
}

impl Writer {
    /// The prefix doesn't count towards the limit.
    #[inline]
    pub fn after(prefix: &[u8]) -> Self {
        Self {
            bytes: Inline::from_slice(prefix),
            limit: prefix.len() + MAX_MESSAGE_SIZE,
        }
    }

    #[inline]
    pub fn put(&mut self, bytes: &[u8]) -> Result<(), Full> {
        if self.bytes.len() + bytes.len() > self.limit {
            return Err(Full);
        }

        match bytes {
            [byte] => self.bytes.push(*byte),
            _ => self.bytes.extend_from_slice(bytes),
        }
        Ok(())
    }

    #[inline]
    pub fn finish(self) -> Payload {
        if self.bytes.len() <= COPY_LIMIT {
            Payload::Copied(self.bytes)
        } else {
            Payload::Shared(self.bytes.into_vec().into())
        }
    }
}
