//! Device memory with one owner.
#![allow(unsafe_code)]

use std::fmt;

use super::{owned::OwnedMemory, stream::Stream};
use crate::{
    Error,
    memory::{
        region::Region,
        sealed::{Key, Memory, Sealed},
    },
};

/// Owned GPU memory. Like a [`Buffer`](crate::Buffer) it moves into an op and comes back, but it
/// lends no bytes:
///
/// ```compile_fail,E0608
/// let buffer = actix_rdma::cuda::DeviceBuffer::zeroed(0, 8).unwrap();
/// println!("{}", buffer[0]);
/// ```
///
/// ```
/// use actix_rdma::{Rdma, cuda::DeviceBuffer};
///
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// # let proc = actix_mesh::Proc::builder().plugin(Rdma::default()).start().await?;
/// # let rdma = Rdma::of(&proc)?;
/// # let weights = rdma.expose(actix_rdma::Buffer::from(b"v1.0".to_vec())).await?;
/// match DeviceBuffer::zeroed(0, 4) {
///     Ok(local) => assert_eq!(rdma.read(&weights.handle(), local).await?.to_vec()?, b"v1.0"),
///     Err(why) => println!("no GPU: {why}"),
/// }
/// # Ok(()) }
/// ```
pub struct DeviceBuffer {
    region: Region,
    gpu: u32,
}

impl DeviceBuffer {
    /// Allocates on `cuda:gpu`, in its primary context. The memory can be shared by CUDA IPC and
    /// exported to a NIC.
    pub fn zeroed(gpu: u32, len: usize) -> Result<Self, Error> {
        let owned = OwnedMemory::zeroed(gpu, len)?;
        let start = owned.address as *mut u8;

        // An empty buffer is a slice of one byte, so that it too is known to be on its GPU.
        // SAFETY: `owned` keeps at least `len` bytes, and at least one, alive. No reference can
        // point into them.
        let whole = unsafe { Region::from_cuda(start, len.max(1), true, owned) }?;
        Ok(Self {
            region: whole.slice(..len)?,
            gpu,
        })
    }

    /// The number of its GPU.
    pub fn gpu(&self) -> u32 {
        self.gpu
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.region.len()
    }

    /// Whether its length is zero.
    pub fn is_empty(&self) -> bool {
        self.region.is_empty()
    }

    /// Its `CUdeviceptr`, for kernels.
    pub fn device_ptr(&self) -> u64 {
        self.region.as_ptr().addr() as u64
    }

    /// As [`Region::set_stream`].
    pub fn set_stream(&self, stream: Stream) {
        self.region.set_stream(stream);
    }

    /// Downloads the bytes at `offset`.
    pub fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<(), Error> {
        self.region.read_at(offset, into)
    }

    /// Uploads `bytes` to `offset`.
    pub fn write_at(&mut self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        self.region.write_at(offset, bytes)
    }

    /// Downloads all of it.
    pub fn to_vec(&self) -> Result<Vec<u8>, Error> {
        self.region.to_vec()
    }
}

impl From<DeviceBuffer> for Region {
    fn from(buffer: DeviceBuffer) -> Self {
        buffer.region
    }
}

impl Memory for DeviceBuffer {}

impl Sealed for DeviceBuffer {
    fn region(&self, _: Key) -> &Region {
        &self.region
    }
}

impl fmt::Debug for DeviceBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceBuffer({} bytes on cuda:{})", self.len(), self.gpu)
    }
}
