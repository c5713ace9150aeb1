//! The small value that stands for exposed memory.

use std::{fmt, ops::RangeBounds};

use actix_mesh::ProcId;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::{Error, memory::resolve};

const FORMAT: u8 = 1;

/// A range of some proc's exposed memory. Send it in messages; whoever holds it can pass it on.
///
/// It gives the exposure's rights over the whole exposure: a slice is a convenience, not a fence.
///
/// ```
/// # use actix_rdma::*;
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// # let proc = actix_mesh::Proc::builder().plugin(Rdma::default()).start().await?;
/// # let rdma = Rdma::of(&proc)?;
/// let text = rdma.expose(Buffer::from(b"actix-mesh".to_vec())).await?;
/// let tail = text.handle().slice(6..)?;
/// assert_eq!(&rdma.read(&tail, rdma.alloc(4)?).await?[..], b"mesh");
/// text.revoke().await?;
/// assert_eq!(rdma.read(&tail, rdma.alloc(4)?).await.unwrap_err().error.kind(), &ErrorKind::Revoked);
/// # Ok(()) }
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Handle {
    pub(crate) owner: ProcId,
    pub(crate) slot: u32,
    /// Random and never zero. It tells this exposure from all others that use the slot.
    pub(crate) key: u64,
    pub(crate) offset: usize,
    pub(crate) len: usize,
    pub(crate) writable: bool,
    pub(crate) on_device: bool,
}

impl Handle {
    /// The proc whose memory it is.
    pub fn owner(&self) -> ProcId {
        self.owner
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether its length is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether peers may write.
    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// Whether the memory is on one of its owner's GPUs.
    pub fn is_on_device(&self) -> bool {
        self.on_device
    }

    /// A handle to a range of this one's bytes.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self, Error> {
        let range = resolve(range, self.len)?;
        Ok(Self {
            offset: self.offset + range.start,
            len: range.len(),
            ..*self
        })
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            owner,
            slot,
            offset,
            len,
            ..
        } = self;
        let rights = if self.writable {
            "writable"
        } else {
            "read-only"
        };
        write!(
            f,
            "Handle({len} bytes at {offset} of {rights} exposure {slot} on {owner})"
        )
    }
}

impl Serialize for Handle {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (
            FORMAT,
            self.owner,
            self.slot,
            self.key,
            self.offset,
            self.len,
            self.writable,
            self.on_device,
        )
            .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Handle {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (format, owner, slot, key, offset, len, writable, on_device): (
            u8,
            _,
            _,
            _,
            usize,
            _,
            _,
            _,
        ) = Deserialize::deserialize(deserializer)?;
        match offset.checked_add(len) {
            _ if format != FORMAT => Err(de::Error::custom(format_args!(
                "a handle is in format {format}, not {FORMAT}"
            ))),
            Some(end) if key != 0 && isize::try_from(end).is_ok() => Ok(Self {
                owner,
                slot,
                key,
                offset,
                len,
                writable,
                on_device,
            }),
            _ => Err(de::Error::custom("a handle is damaged")),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const GOLDEN: &[u8] =
        b"\x01\0\0\0\0\x7f\0\0\x01\x02\x01\x07\0\0\0\0\0\0\0\x03\0\0\0\x04\0\0\0\0\0\0\0\x05\0\0\0\0\0\0\0\x06\0\0\0\0\0\0\0\x01\0";

    fn decode(bytes: &[u8]) -> Option<Handle> {
        bincode::serde::decode_from_slice(bytes, bincode::config::legacy())
            .ok()
            .map(|(handle, _)| handle)
    }

    #[test]
    fn the_serialized_form_is_pinned() {
        let owner = "127.0.0.1:258#7".parse().unwrap();
        let handle = Handle {
            owner,
            slot: 3,
            key: 4,
            offset: 5,
            len: 6,
            writable: true,
            on_device: false,
        };
        assert_eq!(
            bincode::serde::encode_to_vec(&handle, bincode::config::legacy()).unwrap(),
            GOLDEN
        );
        assert_eq!(decode(GOLDEN), Some(handle));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_damaged_handle_is_refused_or_safe_to_slice(edits in prop::collection::vec((0..GOLDEN.len(), any::<u8>()), 1..6)) {
            let mut bytes = GOLDEN.to_vec();
            edits.into_iter().for_each(|(at, byte)| bytes[at] = byte);
            if let Some(handle) = decode(&bytes) {
                prop_assert_eq!(handle.slice(handle.len..).unwrap().offset, handle.offset + handle.len);
            }
        }
    }
}
