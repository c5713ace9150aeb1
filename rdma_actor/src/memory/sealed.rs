//! The sealed trait of the types that ops and exposures take.

use super::region::Region;

/// Memory that ops and exposures take: a [`Buffer`](crate::Buffer), a
/// [`DeviceBuffer`](crate::cuda::DeviceBuffer) or a [`Region`].
///
/// A borrow is not among them, since forgetting the op would end the borrow but not the op:
///
/// ```compile_fail,E0277
/// # fn read(rdma: actix_rdma::RdmaClient, handle: actix_rdma::Handle, mut buffer: actix_rdma::Buffer) {
/// rdma.read(&handle, &mut buffer);
/// # }
/// ```
pub trait Memory: Sealed + Send + Sync + Unpin + 'static {}

/// Only this crate can make one, so only it can get at a `Buffer`'s region.
pub struct Key(());

pub trait Sealed {
    fn region(&self, key: Key) -> &Region;
}

pub(crate) fn region_of(memory: &impl Memory) -> &Region {
    memory.region(Key(()))
}

impl Memory for Region {}

impl Sealed for Region {
    fn region(&self, _: Key) -> &Region {
        self
    }
}
