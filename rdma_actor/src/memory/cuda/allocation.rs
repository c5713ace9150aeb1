//! Recognises memory that the driver knows, whoever has allocated it.
#![allow(unsafe_code)]

use std::{
    any::Any,
    ffi::c_void,
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use cudarc::driver::sys::{CUmemorytype, CUpointer_attribute};

use super::{
    context::Context,
    driver::{Driver, Result, output},
    error::CudaError,
    gpu::Gpu,
    stream::Stream,
};
use crate::memory::device::{End, Origin};

/// The driver's answers when it doesn't know the pointer (1), is not started (3), has shut down
/// (4), is the toolkit's stub (34), sees no GPU (100), or has no context (201).
const NOT_CUDA_MEMORY: [u32; 6] = [1, 3, 4, 34, 100, 201];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Device,
    /// Migrates between host and device, so no NIC or other process may map it.
    Managed,
    /// Host memory that streams copy to and from in the background.
    Pinned,
}

/// What the driver says of a pointer. It writes some of these as single bytes, so all start at
/// zero.
#[derive(Default)]
struct Attributes {
    context: usize,
    start: usize,
    size: usize,
    memory_type: u32,
    is_managed: u32,
    device_index: u32,
    supports_ipc: u32,
    buffer_id: u64,
}

impl Attributes {
    fn of(driver: &Driver, address: usize) -> Result<Self> {
        let mut found = Self::default();

        // The two lists are in the same order.
        let mut names = [
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_CONTEXT,
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED,
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID,
        ];
        let mut outputs: [*mut c_void; 8] = [
            (&raw mut found.context).cast(),
            (&raw mut found.start).cast(),
            (&raw mut found.size).cast(),
            (&raw mut found.memory_type).cast(),
            (&raw mut found.is_managed).cast(),
            (&raw mut found.device_index).cast(),
            (&raw mut found.supports_ipc).cast(),
            (&raw mut found.buffer_id).cast(),
        ];

        // SAFETY: each output is as wide as its attribute.
        unsafe {
            driver.cuPointerGetAttributes(
                names.len() as u32,
                names.as_mut_ptr(),
                outputs.as_mut_ptr(),
                address as u64,
            )
        }?;
        Ok(found)
    }

    /// `None` for ordinary memory.
    fn kind(&self) -> Option<Kind> {
        if self.memory_type == 0 {
            None
        } else if self.is_managed != 0 {
            Some(Kind::Managed)
        } else if self.memory_type == CUmemorytype::CU_MEMORYTYPE_HOST as u32 {
            Some(Kind::Pinned)
        } else {
            Some(Kind::Device)
        }
    }
}

/// The address by which a GPU's kernels reach a range of `end` that is not empty, if they do. The
/// GPU's context must be current.
pub(super) fn address_for_kernels(gpu: &Gpu, end: End<'_>, range: Range<usize>) -> Option<usize> {
    let driver = gpu.context.driver;
    let address = end.span.address() + range.start;
    if matches!(end.origin, Origin::Import) {
        return Some(address);
    }

    let found = Attributes::of(driver, address).ok()?;
    match found.kind()? {
        Kind::Managed => Some(address),
        // Peer access is the user's to enable, and another context's memory needs it too.
        Kind::Device => {
            let is_ours = found.context == 0 || found.context == gpu.context.raw;
            (is_ours && found.device_index == gpu.index).then_some(address)
        }
        Kind::Pinned => {
            // SAFETY: it writes one address.
            let on_device = output(0, |on_device| unsafe {
                driver.cuMemHostGetDevicePointer_v2(on_device, address as *mut c_void, 0)
            });

            // It may be that only the start of the range is pinned.
            let is_inside = address + range.len() <= found.start + found.size;
            is_inside.then_some(on_device.ok()? as usize)
        }
    }
}

/// What the driver knows of the allocation around some memory, and the stream that the user works
/// on it with.
pub(crate) struct Allocation {
    pub(super) kind: Kind,
    /// The number of its device.
    pub(super) index: u32,
    /// The context that it was made in, which need not be the primary one.
    pub(super) context: Context,
    /// The addresses of all of it.
    pub(super) extent: Range<usize>,
    pub(super) supports_ipc: bool,
    /// The driver never gives it to another allocation, even at the same address.
    pub(super) buffer_id: u64,
    stream: AtomicUsize,
}

impl Allocation {
    /// Asks the driver about an address, and gives `None` for ordinary memory. It never loads or
    /// starts CUDA.
    pub fn recognise(address: usize) -> Result<Option<Self>> {
        let Some(driver) = Driver::resident() else {
            return Ok(None);
        };

        let found = match Attributes::of(driver, address) {
            Ok(found) => found,
            Err(CudaError::Call { code, .. }) if NOT_CUDA_MEMORY.contains(&code) => {
                return Ok(None);
            }
            Err(error) => return Err(error),
        };
        let Some(kind) = found.kind() else {
            return Ok(None);
        };

        let context = match found.context {
            // Stream-ordered and virtual allocations belong to no context.
            0 => Gpu::open(found.device_index)?.context,
            raw => Context { driver, raw },
        };
        Ok(Some(Self {
            kind,
            index: found.device_index,
            context,
            extent: found.start..found.start + found.size,
            supports_ipc: found.supports_ipc != 0,
            buffer_id: found.buffer_id,
            stream: AtomicUsize::new(Stream::DEFAULT.0),
        }))
    }

    /// The allocation that holds a range of at least one byte.
    pub(super) fn around(address: usize, len: usize) -> Result<Self> {
        // With no driver, the error should say that, and not blame the pointer.
        Driver::load()?;

        let last = address.saturating_add(len - 1);
        match Self::recognise(address)? {
            Some(found) if found.extent.contains(&last) => Ok(found),
            // Virtual memory, such as torch's expandable segments, may be mapped in several parts.
            Some(found) if !found.supports_ipc && Self::recognise(last)?.is_some() => Ok(found),
            _ => Err(CudaError::NotDeviceMemory { address, len }),
        }
    }

    /// That of an end which is on one of this process's GPUs.
    pub(super) fn of_end<'a>(end: &End<'a>) -> Option<&'a Self> {
        match end.origin {
            Origin::Device(memory) => (memory as &dyn Any).downcast_ref(),
            Origin::Host | Origin::Import => None,
        }
    }

    /// What `cuMemAlloc` has given stays where it is until it is freed.
    pub(super) fn may_be_unmapped(&self) -> bool {
        self.kind == Kind::Device && !self.supports_ipc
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
