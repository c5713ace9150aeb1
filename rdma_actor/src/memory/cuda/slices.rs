//! cudarc's slices as regions.
#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::{CudaSlice, DevicePtr, DevicePtrMut};

use super::stream::Stream;
use crate::{Error, memory::region::Region};

impl Region {
    /// # Safety
    ///
    /// `address` is that of `slice`. If `writable`, nothing else can read the slice as `T`s.
    unsafe fn from_slice<T: 'static>(
        address: u64,
        slice: Arc<CudaSlice<T>>,
        writable: bool,
    ) -> Result<Self, Error> {
        let len = slice.num_bytes();
        let stream = slice.stream().cu_stream();

        // SAFETY: the slice keeps its memory and its stream alive, and no reference can point into
        // device memory.
        unsafe {
            let region = Self::from_cuda(address as *mut u8, len, writable, InContext(slice))?;
            region.set_stream(Stream::from_raw(stream.addr()));
            Ok(region)
        }
    }
}

/// Frees a slice with its context current, which cudarc leaves to the dropping thread.
struct InContext<T>(Arc<CudaSlice<T>>);

impl<T> Drop for InContext<T> {
    fn drop(&mut self) {
        if Arc::strong_count(&self.0) == 1 {
            let _ = self.0.context().bind_to_thread();
        }
    }
}

/// Takes the slice over, with its stream. Kernels go on reaching it through [`Region::as_ptr`].
impl<T: 'static> TryFrom<CudaSlice<T>> for Region {
    type Error = Error;

    fn try_from(mut slice: CudaSlice<T>) -> Result<Self, Error> {
        // This makes the slice's own stream wait for its uses on others.
        let stream = slice.stream().clone();
        let (address, _) = slice.device_ptr_mut(&stream);

        // SAFETY: the slice is never given back.
        unsafe { Self::from_slice(address, Arc::new(slice), true) }
    }
}

/// Shares the slice, with its stream. The region is read-only, since not every bit pattern need be
/// a `T`.
impl<T: 'static> TryFrom<Arc<CudaSlice<T>>> for Region {
    type Error = Error;

    fn try_from(slice: Arc<CudaSlice<T>>) -> Result<Self, Error> {
        let (address, _) = slice.device_ptr(slice.stream());
        // SAFETY: it is not writable.
        unsafe { Self::from_slice(address, slice, false) }
    }
}
