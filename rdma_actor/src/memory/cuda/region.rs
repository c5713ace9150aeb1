//! What a region can do because the driver knows its memory.
#![allow(unsafe_code)]

use std::{fmt, sync::Arc};

use cudarc::driver::{CudaSlice, DevicePtr, DevicePtrMut};
use serde::{Deserialize, Serialize};

use super::{Allocation, Stream, allocation::Kind};
use crate::{Error, Region};

/// Where memory is. It prints as torch names devices: `cpu` or `cuda:0`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Location {
    /// Ordinary host memory.
    Host,
    /// Host memory that CUDA has page-locked, and that streams may be copying to or from.
    Pinned,
    /// Device or managed memory of the GPU with this number.
    Cuda(u32),
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host | Self::Pinned => f.write_str("cpu"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
        }
    }
}

impl Region {
    /// [`from_raw`](Self::from_raw) for a pointer that is meant to be CUDA's: device, managed or pinned memory, or any
    /// range of it. It fails unless the driver agrees.
    ///
    /// # Safety
    ///
    /// As for `from_raw`.
    pub unsafe fn from_cuda(
        start: *mut u8,
        len: usize,
        writable: bool,
        keep_alive: impl Send + Sync + 'static,
    ) -> Result<Self, Error> {
        // An empty tensor has no address.
        let cuda = if len == 0 { None } else { Some(Allocation::around(start.addr(), len)?) };
        Ok(Self::new(start, len, writable, false, Box::new(keep_alive)).known_to_cuda(cuda))
    }

    /// Where its memory is.
    pub fn location(&self) -> Location {
        match self.cuda() {
            None => Location::Host,
            Some(cuda) if cuda.kind == Kind::Pinned => Location::Pinned,
            Some(cuda) => Location::Cuda(cuda.index),
        }
    }

    /// Whether it is on a GPU, where the processor must not follow [`as_ptr`](Self::as_ptr).
    #[inline]
    pub fn is_on_device(&self) -> bool {
        self.device().is_some()
    }

    #[inline]
    pub(crate) fn device(&self) -> Option<&Allocation> {
        self.cuda().filter(|cuda| cuda.kind != Kind::Pinned)
    }

    /// Names the stream that the memory's owner works on it with, for this region and all its clones and slices.
    /// Ops, copies, `expose` and `commit` wait for what is queued there. Ordinary host memory ignores it.
    pub fn set_stream(&self, stream: Stream) {
        self.cuda().into_iter().for_each(|cuda| cuda.set_stream(stream));
    }

    /// Blocks until the work that is on its stream now has finished.
    #[inline]
    pub fn synchronize(&self) -> Result<(), Error> {
        match self.cuda() {
            Some(cuda) => Ok(cuda.mark()?.map_or(Ok(()), |mark| mark.wait())?),
            None => Ok(()),
        }
    }

    /// # Safety
    ///
    /// `address` is that of `slice`. If `writable`, nothing else can read the slice as `T`s.
    unsafe fn from_slice<T: 'static>(address: u64, slice: Arc<CudaSlice<T>>, writable: bool) -> Result<Self, Error> {
        let (len, stream) = (slice.num_bytes(), slice.stream().cu_stream());
        // SAFETY: the slice keeps its memory and its stream alive, and no reference can point into device memory.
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

/// Shares the slice, with its stream. The region is read-only, since not every bit pattern need be a `T`.
impl<T: 'static> TryFrom<Arc<CudaSlice<T>>> for Region {
    type Error = Error;

    fn try_from(slice: Arc<CudaSlice<T>>) -> Result<Self, Error> {
        let (address, _) = slice.device_ptr(slice.stream());
        // SAFETY: it is not writable.
        unsafe { Self::from_slice(address, slice, false) }
    }
}
