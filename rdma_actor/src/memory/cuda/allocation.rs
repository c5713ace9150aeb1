//! Memory that the driver knows: recognising it, allocating it and pinning it.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use actix_mesh_runtime::blocking;
use cudarc::driver::sys::{self, CUmemorytype, CUpointer_attribute as Attribute};

use super::context::{Context, Gpu};
use super::driver::{Driver, Result, output};
use super::{CudaError, Stream};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Device,
    /// Migrates between host and device, so no NIC or other process may map it.
    Managed,
    /// Host memory that streams copy to and from in the background.
    Pinned,
}

/// What the driver knows of the allocation around some memory, and the stream that the user works on it with.
pub(crate) struct Allocation {
    pub(super) kind: Kind,
    pub(super) index: u32,
    /// The context that it was made in, which need not be the primary one.
    pub(super) context: Context,
    pub(super) extent: Range<usize>,
    pub(super) supports_ipc: bool,
    stream: AtomicUsize,
}

impl Allocation {
    /// Asks the driver about an address, and gives `None` for ordinary memory. It never loads or starts CUDA.
    pub fn recognise(address: usize) -> Result<Option<Self>> {
        let Some(driver) = Driver::resident() else {
            return Ok(None);
        };
        // The driver writes some of these as single bytes, so all start at zero.
        let (mut context, mut start, mut size) = (0_usize, 0_usize, 0_usize);
        let (mut place, mut managed, mut index, mut ipc) = (0_u32, 0_u32, 0_u32, 0_u32);
        let (mut names, mut values): (Vec<_>, Vec<*mut c_void>) = [
            (
                Attribute::CU_POINTER_ATTRIBUTE_CONTEXT,
                (&raw mut context).cast(),
            ),
            (
                Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                (&raw mut start).cast(),
            ),
            (
                Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
                (&raw mut size).cast(),
            ),
            (
                Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                (&raw mut place).cast(),
            ),
            (
                Attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED,
                (&raw mut managed).cast(),
            ),
            (
                Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                (&raw mut index).cast(),
            ),
            (
                Attribute::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                (&raw mut ipc).cast::<c_void>(),
            ),
        ]
        .into_iter()
        .unzip();
        // SAFETY: each output is as wide as its attribute.
        let asked = unsafe {
            driver.cuPointerGetAttributes(
                names.len() as u32,
                names.as_mut_ptr(),
                values.as_mut_ptr(),
                address as u64,
            )
        };
        match asked {
            Err(CudaError::Call { code, .. }) if NOT_CUDA_MEMORY.contains(&code) => {
                return Ok(None);
            }
            other => other?,
        }
        let kind = match place {
            0 => return Ok(None),
            _ if managed != 0 => Kind::Managed,
            _ if place == CUmemorytype::CU_MEMORYTYPE_HOST as u32 => Kind::Pinned,
            _ => Kind::Device,
        };
        // Stream-ordered and virtual allocations belong to no context.
        let context = if context == 0 {
            Gpu::open(index)?.context
        } else {
            Context {
                driver,
                raw: context,
            }
        };
        let stream = AtomicUsize::new(Stream::DEFAULT.0);
        Ok(Some(Self {
            kind,
            index,
            context,
            extent: start..start + size,
            supports_ipc: ipc != 0,
            stream,
        }))
    }

    /// The allocation that holds a range of at least one byte.
    pub(super) fn around(address: usize, len: usize) -> Result<Self> {
        Driver::load()?;
        let last = address.saturating_add(len - 1);
        match Self::recognise(address)? {
            Some(found) if found.extent.contains(&last) => Ok(found),
            // Virtual memory, such as torch's expandable segments, may be mapped in several parts.
            Some(found) if !found.supports_ipc && Self::recognise(last)?.is_some() => Ok(found),
            _ => Err(CudaError::NotDeviceMemory { address, len }),
        }
    }

    pub(super) fn gpu(&self) -> Result<&'static Gpu> {
        Gpu::open(self.index)
    }

    pub fn set_stream(&self, stream: Stream) {
        self.stream.store(stream.0, Relaxed);
    }

    pub fn stream(&self) -> Stream {
        Stream(self.stream.load(Relaxed))
    }
}

/// The driver's answers when it is not started, has shut down, is the toolkit's stub, sees no GPU, or doesn't know the
/// pointer.
const NOT_CUDA_MEMORY: [u32; 6] = [1, 3, 4, 34, 100, 201];

/// Device memory of our own. It is from `cuMemAlloc`, since stream-ordered memory can be neither shared nor exported.
pub(super) struct Owned {
    gpu: &'static Gpu,
    pub address: usize,
}

impl Owned {
    pub fn zeroed(index: u32, len: usize) -> Result<Self> {
        let gpu = Gpu::open(index)?;
        // The driver refuses an empty allocation.
        let len = len.max(1);
        // SAFETY: it writes one address.
        let address = gpu
            .context
            .run(|driver| output(0, |address| unsafe { driver.cuMemAlloc_v2(address, len) }))?;
        let owned = Self {
            gpu,
            address: address as usize,
        };
        // SAFETY: the range was just allocated.
        gpu.on_own_stream(|driver, stream| unsafe {
            driver.cuMemsetD8Async(address, 0, len, stream)
        })?;
        Ok(owned)
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        let free = || {
            self.gpu
                .context
                // SAFETY: the allocation is ours, and the last user has let go.
                .run(|driver| unsafe { driver.cuMemFree_v2(self.address as u64) })
        };
        // It waits for all of the device's work.
        if let Err(error) = blocking(free) {
            tracing::debug!(%error, "device memory was not freed");
        }
    }
}

/// Host memory, page-locked for every GPU while this lives.
pub(super) struct Pin {
    gpu: &'static Gpu,
    address: usize,
}

impl Pin {
    /// # Safety
    /// The range is host memory that outlives the result.
    pub unsafe fn new(gpu: &'static Gpu, address: usize, len: usize) -> Result<Self> {
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE;
        // SAFETY: the caller's promise.
        gpu.context.run(|driver| unsafe {
            driver.cuMemHostRegister_v2(address as *mut c_void, len, flags)
        })?;
        Ok(Self { gpu, address })
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let unpin = || {
            self.gpu
                .context
                // SAFETY: this range was registered in `new`, and every copy has been waited for.
                .run(|driver| unsafe { driver.cuMemHostUnregister(self.address as *mut c_void) })
        };
        blocking(unpin).ok();
    }
}
