//! Memory with one owner.
//!
//! A buffer wraps a region that has no clone outside this crate, and that no peer may write. That
//! is why it can lend its bytes as a slice.
#![allow(unsafe_code)]

use std::{
    fmt,
    ops::{Deref, DerefMut},
    sync::Arc,
};

use super::{
    heap::Heap,
    region::Region,
    sealed::{Key, Memory, Sealed},
};
use crate::Error;

/// Owned host memory, which derefs to `[u8]`. It moves into an op and comes back, so it can't be
/// borrowed meanwhile:
///
/// ```compile_fail,E0382
/// # async fn read(rdma: actix_rdma::RdmaClient, handle: actix_rdma::Handle) {
/// let buffer = rdma.alloc(8).unwrap();
/// let reading = rdma.read(&handle, buffer).start();
/// println!("{}", buffer[0]);
/// # }
/// ```
///
/// One from [`RdmaClient::alloc`](crate::RdmaClient::alloc) is the fastest to share on a host. One
/// from a `Vec` keeps that `Vec`'s memory. A forked child shares the first kind with its parent,
/// and must not use it.
///
/// ```
/// # use actix_rdma::*;
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// # let proc = actix_mesh::Proc::builder().plugin(Rdma::default()).start().await?;
/// # let rdma = Rdma::of(&proc)?;
/// let mut buffer = rdma.alloc(4)?;
/// buffer[..2].copy_from_slice(&[1, 2]);
/// assert_eq!(&buffer[..], [1, 2, 0, 0]);
/// # Ok(()) }
/// ```
pub struct Buffer(Region);

impl Buffer {
    pub(crate) fn alloc(heap: &Arc<Heap>, len: usize) -> Result<Self, Error> {
        Region::alloc(heap, len).map(Self)
    }

    pub(crate) fn alloc_private(len: usize) -> Result<Self, Error> {
        Region::alloc_private(len).map(Self)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are live and initialised. They are written only through `&mut self`, or
        // by an op, which holds the buffer until it has ended. Memory that peers may write is never
        // a buffer.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr(), self.0.len()) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`. An exposure lends this only once this process's copies from it
        // have ended.
        unsafe { std::slice::from_raw_parts_mut(self.0.as_ptr(), self.0.len()) }
    }
}

impl From<Vec<u8>> for Buffer {
    fn from(bytes: Vec<u8>) -> Self {
        Self(bytes.into())
    }
}

impl From<Buffer> for Region {
    fn from(buffer: Buffer) -> Self {
        buffer.0
    }
}

impl TryFrom<Region> for Buffer {
    type Error = Region;

    /// Succeeds if the region came from a buffer or a `Vec`, and no clone, batch, op or exposure
    /// has it any more.
    fn try_from(mut region: Region) -> Result<Self, Region> {
        if region.is_sole_owner() {
            Ok(Self(region))
        } else {
            Err(region)
        }
    }
}

impl Memory for Buffer {}

impl Sealed for Buffer {
    fn region(&self, _: Key) -> &Region {
        &self.0
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len())
    }
}
