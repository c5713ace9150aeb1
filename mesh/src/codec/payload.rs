//! Serialized values, and the buffer that they are written into.

use std::ops::Deref;

use bytes::Bytes;
use smallvec::SmallVec;

use crate::{Fault, limits::MAX_MESSAGE_SIZE};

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

impl From<Full> for Fault {
    fn from(_: Full) -> Self {
        Self::TooLarge
    }
}

#[derive(Default)]
pub(super) struct Writer(Inline);

impl Writer {
    #[inline]
    pub fn put(&mut self, bytes: &[u8]) -> Result<(), Full> {
        if self.0.len() + bytes.len() > MAX_MESSAGE_SIZE {
            return Err(Full);
        }
        match bytes {
            [byte] => self.0.push(*byte),
            _ => self.0.extend_from_slice(bytes),
        }
        Ok(())
    }

    #[inline]
    pub fn finish(self) -> Payload {
        if self.0.len() <= COPY_LIMIT {
            Payload::Copied(self.0)
        } else {
            Payload::Shared(self.0.into_vec().into())
        }
    }
}
