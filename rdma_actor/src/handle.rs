//! The small value that stands for exposed memory.

use std::{fmt, ops::RangeBounds};

use actix_mesh::ProcId;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::{Error, memory::resolve};

/// The version of a handle's serialized form.
const FORMAT: u8 = 1;

/// That form: [`FORMAT`], and then the fields of [`Handle`] in their order.
type Serialized = (u8, ProcId, u32, u64, usize, usize, bool, bool);

/// A range of some proc's exposed memory. Send it in messages; whoever holds it can pass it on.
///
/// It gives the exposure's rights over the whole exposure. A slice is a convenience, and doesn't
/// keep its holder from the rest.
///
/// ```
/// # use actix_rdma::*;
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// # let proc = actix_mesh::Proc::builder().plugin(Rdma::default()).start().await?;
/// # let rdma = Rdma::of(&proc)?;
/// let text = rdma.expose(Buffer::from(b"actix-mesh".to_vec())).await?;
/// let tail = text.handle().slice(6..)?;
/// assert_eq!(&rdma.read(&tail, rdma.alloc(4)?).await?[..], b"mesh");
///
/// text.revoke().await?;
/// let failed = rdma.read(&tail, rdma.alloc(4)?).await.unwrap_err();
/// assert_eq!(failed.error.kind(), &ErrorKind::Revoked);
/// # Ok(()) }
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Handle {
    pub(crate) owner: ProcId,
    /// The exposure's place in its owner's table.
    pub(crate) slot: u32,
    /// Random and never zero. It tells this exposure from all others that use the slot.
    pub(crate) key: u64,
    /// Where the range starts in the exposure. Its end is at most `isize::MAX`.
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

        // The key is left out, since whoever knows it has those rights.
        write!(
            f,
            "Handle({len} bytes at {offset} of {rights} exposure {slot} on {owner})"
        )
    }
}

impl Serialize for Handle {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let fields: Serialized = (
            FORMAT,
            self.owner,
            self.slot,
            self.key,
            self.offset,
            self.len,
            self.writable,
            self.on_device,
        );
        fields.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Handle {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (format, owner, slot, key, offset, len, writable, on_device) =
            Serialized::deserialize(deserializer)?;
        if format != FORMAT {
            let reason = format!("a handle is in format {format}, not {FORMAT}");
            return Err(de::Error::custom(reason));
        }

        // A key of zero would match every revoked slot, and transports add to the offset unchecked.
        let end = offset.checked_add(len);
        let is_range_sound = end.is_some_and(|end| isize::try_from(end).is_ok());
        if key == 0 || !is_range_sound {
            return Err(de::Error::custom("a handle is damaged"));
        }

        Ok(Self {
            owner,
            slot,
            key,
            offset,
            len,
            writable,
            on_device,
        })
    }
}

#[cfg(test)]
mod tests {
    use bincode::{
        config::legacy,
        serde::{decode_from_slice, encode_to_vec},
    };
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    const GOLDEN: &[u8] = b"\x01\
        \0\0\0\0\x7f\0\0\x01\x02\x01\x07\0\0\0\0\0\0\0\
        \x03\0\0\0\
        \x04\0\0\0\0\0\0\0\
        \x05\0\0\0\0\0\0\0\
        \x06\0\0\0\0\0\0\0\
        \x01\0";

    fn decode(bytes: &[u8]) -> Option<Handle> {
        let (handle, _) = decode_from_slice(bytes, legacy()).ok()?;
        Some(handle)
    }

    #[test]
    fn the_serialized_form_is_pinned() {
        let handle = Handle {
            owner: "127.0.0.1:258#7".parse().unwrap(),
            slot: 3,
            key: 4,
            offset: 5,
            len: 6,
            writable: true,
            on_device: false,
        };

        assert_eq!(encode_to_vec(&handle, legacy()).unwrap(), GOLDEN);
        assert_eq!(decode(GOLDEN), Some(handle));
    }

    /// A few places in the golden bytes, each with a byte to put there.
    fn edits() -> impl Strategy<Value = Vec<(usize, u8)>> {
        prop::collection::vec((0..GOLDEN.len(), any::<u8>()), 1..6)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_damaged_handle_is_refused_or_safe_to_slice(edits in edits()) {
            let mut bytes = GOLDEN.to_vec();
            for (at, byte) in edits {
                bytes[at] = byte;
            }

            if let Some(handle) = decode(&bytes) {
                let end = handle.slice(handle.len..).unwrap();
                prop_assert_eq!(end.offset, handle.offset + handle.len);
            }
        }
    }
}
