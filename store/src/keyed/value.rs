//! What is put, and what a get asks for.

use std::ops::Range;

use crate::tensor::Tensor;

/// What a key holds.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Value {
    /// A tensor, or this rank's shard of one.
    Tensor(Tensor),
    /// Anything else, serialized as its owner likes.
    Bytes(Vec<u8>),
    /// Bytes in an encoding that varies among equal values, such as a pickle. Python puts all but
    /// tensors and `bytes` in this way.
    Encoded {
        /// The encoding.
        bytes: Vec<u8>,
        /// The same for equal values. The ranks of a put are compared by this.
        digest: u64,
    },
}

impl Value {
    /// The tensor, if it is one.
    pub fn into_tensor(self) -> Option<Tensor> {
        match self {
            Self::Tensor(tensor) => Some(tensor),
            Self::Bytes(_) | Self::Encoded { .. } => None,
        }
    }

    /// The bytes, if it is not a tensor.
    pub fn into_bytes(self) -> Option<Vec<u8>> {
        match self {
            Self::Tensor(_) => None,
            Self::Bytes(bytes) | Self::Encoded { bytes, .. } => Some(bytes),
        }
    }
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

impl From<&Tensor> for Value {
    fn from(tensor: &Tensor) -> Self {
        Self::Tensor(tensor.clone())
    }
}

impl From<Vec<u8>> for Value {
    fn from(bytes: Vec<u8>) -> Self {
        Self::Bytes(bytes)
    }
}

/// What [`Store::get_batch`](crate::Store::get_batch) does with one key.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Get {
    /// Returns all of it, in new memory.
    Whole,
    /// Returns part of a tensor, in new memory. Dimensions that are left out are taken whole, and
    /// an end of `usize::MAX` is the dimension's end.
    Slice(Vec<Range<usize>>),
    /// Fills this tensor, or this shard, and returns it.
    Into(Tensor),
}
