//! CUDA's memory, as the rest of the crate sees device memory.
#![allow(unsafe_code)]

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use super::{
    allocation::{Allocation, Kind},
    export::IpcMapping,
    gpu::Gpu,
    owned::HostRegistration,
    probe::pci_address,
    stream::Mark,
    virtual_memory::{Mapping, VirtualImport},
};
use crate::{
    ErrorKind,
    memory::{
        device::{
            DeviceMemory, Dmabuf, Export, Import, Importer, Location, Shared, SpanCopy, StreamId,
            StreamMark,
        },
        span::Span,
    },
};

type Result<T = ()> = std::result::Result<T, ErrorKind>;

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

    fn copy(&self, copies: &[SpanCopy<'_>]) -> Result {
        Ok(self.gpu()?.copy(copies)?)
    }

    fn can_cast(&self, copy: &SpanCopy<'_>) -> bool {
        let plan = |gpu: &Gpu| gpu.context.run(|_| Ok(gpu.launch_for(copy)));
        matches!(self.gpu().and_then(plan), Ok(Some(_)))
    }

    fn prepare_kernels(&self) {
        // A failure shows when a kernel is needed.
        let load = |gpu: &Gpu| gpu.context.run(|_| Ok(gpu.kernels().is_some()));
        let _ = self.gpu().and_then(load);
    }

    fn pages_id(&self, address: usize, len: usize) -> Result<u64> {
        if !self.may_be_unmapped() {
            return Ok(0);
        }

        let mappings = self
            .context
            .run(|driver| Mapping::all_of(driver, address, len))?;
        Ok(BuildHasherDefault::<DefaultHasher>::new().hash_one(mappings))
    }

    fn allocation_id(&self) -> Option<u64> {
        let stays_in_place = self.kind == Kind::Device && !self.may_be_unmapped();
        (stays_in_place && self.buffer_id != 0).then_some(self.buffer_id)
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

    fn export_ipc(&self, address: usize, len: usize) -> Result<Export> {
        Ok(self.share(address, len)?)
    }

    fn importer(&self) -> Importer {
        |index, shared| {
            let gpu = Gpu::open(index)?;
            Ok(match shared {
                Shared::Named(handle) => Box::new(IpcMapping::open(gpu, handle)?),
                Shared::Files(files) => Box::new(VirtualImport::open(gpu, files)?),
            })
        }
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
    fn address(&self) -> usize {
        self.address
    }
}

impl Import for VirtualImport {
    fn address(&self) -> usize {
        self.address
    }
}
