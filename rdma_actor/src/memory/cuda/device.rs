//! CUDA's memory, as the rest of the crate sees device memory.
#![allow(unsafe_code)]

use super::{
    allocation::{Allocation, Kind},
    export::IpcMapping,
    gpu::Memcpy,
    owned::HostRegistration,
    probe::pci_address,
    stream::Mark,
};
use crate::{
    ErrorKind,
    memory::{
        device::{
            DeviceMemory, Dmabuf, Import, Importer, IpcHandle, Location, StreamId, StreamMark,
        },
        span::Span,
    },
};

type Result<T = ()> = std::result::Result<T, ErrorKind>;

fn memcpy(to: Span<'_>, from: Span<'_>) -> Memcpy {
    assert!(to.is_writable() && to.len() == from.len());
    Memcpy {
        to: to.address(),
        from: from.address(),
        len: to.len(),
    }
}

impl DeviceMemory for Allocation {
    fn location(&self) -> Location {
        match self.kind {
            Kind::Pinned => Location::Pinned,
            Kind::Device | Kind::Managed => Location::Cuda(self.index),
        }
    }

    fn index(&self) -> u32 {
        self.index
    }

    fn stream_id(&self) -> StreamId {
        StreamId {
            context: self.context.raw,
            stream: self.stream().0,
        }
    }

    fn mark(&self) -> Result<Option<Box<dyn StreamMark>>> {
        match self.stream().mark(self.context)? {
            Some(mark) => Ok(Some(Box::new(mark))),
            None => Ok(None),
        }
    }

    fn copy(&self, pairs: &[(Span<'_>, Span<'_>)]) -> Result {
        let copies = pairs.iter().map(|&(to, from)| memcpy(to, from));
        // SAFETY: a span's bytes are live, and free of references while it is used to write.
        Ok(unsafe { self.gpu()?.copy(copies) }?)
    }

    unsafe fn pin_host(&self, host: Span<'_>) -> Result<Box<dyn Send + Sync>> {
        // SAFETY: the caller's promise.
        let registration =
            unsafe { HostRegistration::new(self.gpu()?, host.address(), host.len()) }?;
        Ok(Box::new(registration))
    }

    fn pci_address(&self) -> Result<String> {
        let device = self.gpu()?.device;
        Ok(pci_address(self.context.driver, device)?)
    }

    fn prepare_for_nic(&self) -> Result {
        Ok(self.allow_nic()?)
    }

    fn export_dmabuf(&self, address: usize, len: usize) -> Result<Dmabuf> {
        Ok(self.dmabuf(address, len)?)
    }

    fn export_ipc(&self, address: usize) -> Result<(IpcHandle, usize)> {
        Ok(self.ipc_handle(address)?)
    }

    fn importer(&self) -> Importer {
        |gpu, handle| Ok(Box::new(IpcMapping::open(gpu, handle)?))
    }
}

impl StreamMark for Mark {
    fn is_reached(&self) -> Result<bool> {
        Ok(self.query()?)
    }

    fn wait(&self) -> Result {
        Ok(self.synchronize()?)
    }
}

impl Import for IpcMapping {
    unsafe fn copy(&self, offset: usize, local: Span<'_>, write: bool) -> Result {
        // SAFETY: the caller's promise. No reference can point into device memory.
        let remote = unsafe { Span::new((self.address + offset) as *mut u8, local.len(), write) };
        let copy = if write {
            memcpy(remote, local)
        } else {
            memcpy(local, remote)
        };

        // SAFETY: as for any two spans.
        Ok(unsafe { self.gpu.copy([copy]) }?)
    }
}
