//! Lets a NIC or another process reach device memory.

#![allow(unsafe_code)]

use std::ffi::c_char;
use std::os::fd::{FromRawFd, OwnedFd};

use cudarc::driver::sys::{
    self, CUdevice_attribute, CUipcMem_flags, CUmemRangeHandleType, CUpointer_attribute,
};

use super::CudaError;
use super::allocation::{Allocation, Kind};
use super::context::Gpu;
use super::driver::{Result, output};
use super::probe::has;
use crate::memory::device::{Dmabuf, IpcHandle};

impl Allocation {
    /// Readies the memory for a NIC, by dmabuf or as peer memory, or says why no NIC may have it.
    pub fn allow_nic(&self) -> Result {
        if self.kind != Kind::Device {
            return Err(CudaError::unsupported(
                "managed memory migrates, so a NIC cannot reach it",
            ));
        }
        // Without this a synchronous copy into the memory may return before a NIC can see it. Pools refuse it.
        let (on, name) = (1_u32, CUpointer_attribute::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS);
        // SAFETY: the attribute is one unsigned integer.
        self.context
            .run(|driver| unsafe {
                driver.cuPointerSetAttribute((&raw const on).cast(), name, self.extent.start as u64)
            })
            .ok();
        Ok(())
    }

    /// Exports the pages around a range of this allocation.
    pub fn dmabuf(&self, address: usize, len: usize) -> Result<Dmabuf> {
        self.allow_nic()?;
        if !has(
            self.context.driver,
            self.gpu()?.device,
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED,
        ) {
            return Err(CudaError::unsupported(
                "this GPU or driver cannot export dmabufs: that takes NVIDIA's open kernel modules and Linux 5.12",
            ));
        }
        let page = rustix::param::page_size();
        let offset = address % page;
        let (start, span) = (
            (address - offset) as u64,
            (offset + len).next_multiple_of(page),
        );
        let kind = CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        // SAFETY: for this kind it writes one descriptor, which is then ours.
        self.context.run(|driver| unsafe {
            match output(-1, |fd: *mut i32| {
                driver.cuMemGetHandleForAddressRange(fd.cast(), start, span, kind, 0)
            })? {
                ..0 => Err(CudaError::unsupported("the driver exported no dmabuf")),
                fd => Ok(Dmabuf {
                    fd: OwnedFd::from_raw_fd(fd),
                    offset: offset as u64,
                    len,
                }),
            }
        })
    }

    /// The allocation's handle, and the offset of `address` in it.
    pub fn ipc_handle(&self, address: usize) -> Result<(IpcHandle, usize)> {
        if !self.supports_ipc {
            return Err(CudaError::unsupported(
                "CUDA IPC cannot share managed, stream-ordered or virtual allocations",
            ));
        }
        let (empty, start) = (sys::CUipcMemHandle { reserved: [0; 64] }, self.extent.start);
        let raw = self.context.run(|driver| {
            // SAFETY: it writes one handle.
            output(empty, |raw| unsafe {
                driver.cuIpcGetMemHandle(raw, start as u64)
            })
        })?;
        Ok((
            raw.reserved.map(|byte| byte.to_ne_bytes()[0]),
            address - start,
        ))
    }
}

/// Another process's allocation, mapped here. Its owner must not free it while this lives.
pub(super) struct Mapping {
    pub(super) gpu: &'static Gpu,
    pub(super) address: usize,
}

impl Mapping {
    pub fn open(gpu: u32, handle: IpcHandle) -> Result<Self> {
        let gpu = Gpu::open(gpu)?;
        let raw = sys::CUipcMemHandle {
            reserved: handle.map(|byte| byte as c_char),
        };
        let flags = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        let address = gpu.context.run(|driver| {
            // SAFETY: it writes one address.
            output(0, |at| unsafe {
                driver.cuIpcOpenMemHandle_v2(at, raw, flags)
            })
        })?;
        Ok(Self {
            gpu,
            address: address as usize,
        })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and every copy has been waited for.
        self.gpu
            .context
            .run(|driver| unsafe { driver.cuIpcCloseMemHandle(self.address as u64) })
            .ok();
    }
}
