//! The small value that stands for exposed memory.

use std::{fmt, ops::RangeBounds};

use actix_mesh::ProcId;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::{Error, memory::resolve};

/// The version of a handle's serialized form.
const FORMAT: u8 = 2;

/// That form: [`FORMAT`], and then the fields of [`Handle`] in their order.
type Serialized = (u8, ProcId, u32, u64, usize, usize, bool, bool);

/// What the bytes from [`Handle::to_bytes`] start with. Then come [`BYTES_FORMAT`], the flags, the
/// slot, key, offset and length in little-endian, and the owner's printed id after its length.
const MAGIC: &[u8] = b"AMBH";
const BYTES_FORMAT: u8 = 1;
const WRITABLE: u8 = 1;
const ON_DEVICE: u8 = 2;

/// Why bytes are no [`Handle`].
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ParseHandleError {
    /// They are something else.
    #[error("these bytes are not a buffer's handle; pass what to_bytes gave")]
    NotAHandle,
    /// They are in this format, which is another release's.
    #[error(
        "the handle is in format {0}, and this release reads format {BYTES_FORMAT}; \
         run one release on both ends"
    )]
    Format(u8),
    /// They end early.
    #[error("the handle is cut short; pass all that to_bytes gave")]
    Truncated,
    /// They go on after the handle, or hold values that no handle has.
    #[error("the handle is damaged; pass what to_bytes gave, unchanged")]
    Damaged,
}

/// Takes `N` bytes off the front.
fn take<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N], ParseHandleError> {
    let (taken, rest) = bytes
        .split_first_chunk()
        .ok_or(ParseHandleError::Truncated)?;
    *bytes = rest;
    Ok(*taken)
}

fn take_size(bytes: &mut &[u8]) -> Result<usize, ParseHandleError> {
    let size = u64::from_le_bytes(take(bytes)?);
    size.try_into().map_err(|_| ParseHandleError::Damaged)
}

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

    /// The same bytes at a later incarnation of their owner, as
    /// [`Proc::reconnect`](actix_mesh::Proc::reconnect) gives it. `None` if `owner` is another
    /// proc.
    ///
    /// The owner may have taken this proc for dead and moved on. So renew a handle only where a
    /// later check, such as that of a version, shows that the bytes are still the ones you want.
    pub fn renewed(&self, owner: ProcId) -> Option<Self> {
        let is_same = self.owner.is_same_proc(owner);
        is_same.then_some(Self { owner, ..*self })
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

    /// Whether the two are ranges of one exposure.
    pub fn is_same_exposure(&self, other: &Self) -> bool {
        self.owner.is_same_proc(other.owner) && self.slot == other.slot && self.key == other.key
    }

    /// The handle as bytes that are the same in every build, and that Python's
    /// `RDMABuffer.from_bytes` reads too.
    ///
    /// They hold the exposure's key, so any proc of the mesh that gets them has its rights. Keep
    /// them out of logs.
    pub fn to_bytes(&self) -> Vec<u8> {
        let flags = u8::from(self.writable) * WRITABLE + u8::from(self.on_device) * ON_DEVICE;
        let owner = self.owner.to_string();
        let owner_len = u8::try_from(owner.len()).expect("a printed id is under 100 bytes");

        [
            MAGIC,
            &[BYTES_FORMAT, flags],
            &self.slot.to_le_bytes(),
            &self.key.to_le_bytes(),
            &(self.offset as u64).to_le_bytes(),
            &(self.len as u64).to_le_bytes(),
            &[owner_len],
            owner.as_bytes(),
        ]
        .concat()
    }

    /// Reads what [`to_bytes`](Self::to_bytes) or Python's `RDMABuffer.to_bytes` gave. Only an op
    /// shows whether the exposure still exists.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, ParseHandleError> {
        let mut rest = bytes
            .strip_prefix(MAGIC)
            .ok_or(ParseHandleError::NotAHandle)?;
        let [format] = take(&mut rest)?;
        if format != BYTES_FORMAT {
            return Err(ParseHandleError::Format(format));
        }

        let [flags] = take(&mut rest)?;
        let slot = u32::from_le_bytes(take(&mut rest)?);
        let key = u64::from_le_bytes(take(&mut rest)?);
        let offset = take_size(&mut rest)?;
        let len = take_size(&mut rest)?;

        let [owner_len] = take(&mut rest)?;
        let (owner, excess) = rest
            .split_at_checked(owner_len.into())
            .ok_or(ParseHandleError::Truncated)?;
        let owner = str::from_utf8(owner).ok().and_then(|id| id.parse().ok());

        let handle = Self {
            owner: owner.ok_or(ParseHandleError::Damaged)?,
            slot,
            key,
            offset,
            len,
            writable: flags & WRITABLE != 0,
            on_device: flags & ON_DEVICE != 0,
        };
        let has_unknown_flags = flags & !(WRITABLE | ON_DEVICE) != 0;
        if has_unknown_flags || !excess.is_empty() || !handle.is_sound() {
            return Err(ParseHandleError::Damaged);
        }
        Ok(handle)
    }

    /// A key of zero would match every revoked slot, and transports add to the offset unchecked.
    fn is_sound(&self) -> bool {
        let end = self.offset.checked_add(self.len);
        self.key != 0 && end.is_some_and(|end| isize::try_from(end).is_ok())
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

        let handle = Self {
            owner,
            slot,
            key,
            offset,
            len,
            writable,
            on_device,
        };
        if !handle.is_sound() {
            return Err(de::Error::custom("a handle is damaged"));
        }
        Ok(handle)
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

    const GOLDEN: &[u8] = b"\x02\
        \0\0\0\0\x7f\0\0\x01\x02\x01\x07\0\0\0\0\0\0\0\x08\0\0\0\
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
            owner: "127.0.0.1:258#7.8".parse().unwrap(),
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

    /// python/tests/test_buffers.py has the same.
    const GOLDEN_BYTES: &[u8] = b"AMBH\x01\x01\
        \x03\0\0\0\
        \x04\0\0\0\0\0\0\0\
        \x05\0\0\0\0\0\0\0\
        \x06\0\0\0\0\0\0\0\
        \x20127.0.0.1:258#0000000000000007.8";

    #[test]
    fn the_bytes_are_pinned() {
        let handle = decode(GOLDEN).unwrap();
        assert_eq!(handle.to_bytes(), GOLDEN_BYTES);
        assert_eq!(Handle::from_bytes(GOLDEN_BYTES).as_ref(), Ok(&handle));

        let other = Handle {
            owner: "[fe80::1%3]:4000#ffffffffffffffff".parse().unwrap(),
            key: fastrand::u64(1..),
            writable: false,
            on_device: true,
            ..handle
        };
        assert_eq!(Handle::from_bytes(&other.to_bytes()), Ok(other));
    }

    #[test]
    fn bad_bytes_are_refused_for_what_they_are() {
        use ParseHandleError::*;

        for len in MAGIC.len()..GOLDEN_BYTES.len() {
            assert_eq!(Handle::from_bytes(&GOLDEN_BYTES[..len]), Err(Truncated));
        }
        assert_eq!(Handle::from_bytes(b""), Err(NotAHandle));
        assert_eq!(
            Handle::from_bytes(&[GOLDEN_BYTES, b"0"].concat()),
            Err(Damaged)
        );

        // The magic, the format, the flags, the key, the length and the owner.
        for (at, byte, error) in [
            (0, b'x', NotAHandle),
            (4, 9, Format(9)),
            (5, 4, Damaged),
            (10, 0, Damaged),
            (33, 0x80, Damaged),
            (35, 0xff, Damaged),
        ] {
            let mut bytes = GOLDEN_BYTES.to_vec();
            bytes[at] = byte;
            assert_eq!(Handle::from_bytes(&bytes), Err(error));
        }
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
