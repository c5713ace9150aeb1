//! CUDA IPC and dmabuf exports.

use std::fs::File;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use super::memory::{Block, Kind, Pages, memfd, page};
use super::{Code, Out, device, require};

const MAGIC: usize = 0x57A2_D141;

/// Only the first device does, so that tests meet both answers.
pub(super) fn supports_dmabuf(device: i32) -> bool {
    device == 0
}

/// The 64 bytes of a `CUipcMemHandle`.
#[derive(Clone, Copy)]
#[repr(C)]
struct IpcHandle {
    magic: usize,
    process: usize,
    arena: usize,
    offset: usize,
    len: usize,
    unused: [usize; 3],
}

/// The header page, which all processes share: whether the block was exported, then the processes that have it open.
impl Pages {
    fn header(&self) -> &[AtomicU32; 256] {
        // SAFETY: the mapping starts with a page that holds only these atomics.
        unsafe { &*(self.real.address as *const [AtomicU32; 256]) }
    }

    fn replace_importer(&self, old: u32, new: u32) -> bool {
        self.header()[1..]
            .iter()
            .any(|slot| slot.compare_exchange(old, new, SeqCst, SeqCst).is_ok())
    }

    pub fn remove_importer(&self) {
        self.replace_importer(std::process::id(), 0);
    }

    pub fn has_live_importer(&self) -> bool {
        // A dying process loses its mappings before it closes its sockets.
        let maps = |process| {
            std::fs::read_to_string(format!("/proc/{process}/maps"))
                .is_ok_and(|maps| !maps.is_empty())
        };
        self.header()[1..]
            .iter()
            .map(|slot| slot.load(SeqCst))
            .any(|process| process != 0 && maps(process))
    }
}

entry_points! {
    fn cuIpcGetMemHandle(driver, handle: Out<IpcHandle>, address: usize) needs Context, NoCapture => {
        let block = driver.memory.blocks.get(&address).filter(|block| block.kind == Kind::Device);
        let (Some(Block { pages: Some(pages), len, device, .. }), Some(arena)) = (block, &driver.memory.arena) else {
            return Err(Code::InvalidValue);
        };
        require(*device == device::current()?, Code::InvalidContext)?;
        pages.header()[0].store(1, SeqCst);
        let (process, arena) = (std::process::id() as usize, arena.as_raw_fd() as usize);
        handle.set(IpcHandle { magic: MAGIC, process, arena, offset: pages.offset, len: *len, unused: [0; 3] })?
    }
    fn cuIpcOpenMemHandle_v2(driver, address: Out<usize>, handle: IpcHandle, flags: u32) needs Context, NoCapture => {
        require(flags == 1 && handle.magic == MAGIC, Code::InvalidValue)?;
        let (owner, device) = (handle.process as u32, device::current()?);
        require(owner != std::process::id(), Code::InvalidContext)?;
        let same = |block: &Block| {
            (block.owner, block.device) == (owner, device) && block.pages.as_ref().is_some_and(|at| at.offset == handle.offset)
        };
        if let Some((&start, block)) = driver.memory.blocks.iter_mut().find(|(_, block)| same(block)) {
            block.opens += 1;
            return address.set(start);
        }
        let path = format!("/proc/{owner}/fd/{}", handle.arena);
        let arena = File::options().read(true).write(true).open(path).map_err(|_| Code::MapFailed)?;
        let (start, block) = Block::map(&arena, handle.offset, handle.len, Kind::Imported)?;
        let opened = |pages: &Pages| pages.header()[0].load(SeqCst) == 1 && pages.replace_importer(0, std::process::id());
        require(block.pages.as_ref().is_some_and(opened), Code::InvalidHandle)?;
        driver.memory.blocks.insert(start, Block { owner, ..block });
        address.set(start)?
    }
    fn cuIpcCloseMemHandle(driver, address: usize) needs Context, NoCapture => {
        let block = driver.memory.blocks.get_mut(&address).ok_or(Code::InvalidValue)?;
        require(block.device == device::current()?, Code::InvalidContext)?;
        match block.opens {
            1 => driver.release(address, &[Kind::Imported], Code::InvalidValue)?,
            _ => block.opens -= 1,
        }
    }

    // The descriptor is a memfd of the range's size, named after its address. No NIC accepts it.
    fn cuMemGetHandleForAddressRange(driver, fd: Out<i32>, address: usize, len: usize, kind: u32, flags: u64)
    needs Context, NoCapture => {
        let aligned = address.is_multiple_of(page()) && len.is_multiple_of(page());
        require(kind == 1 && flags == 0 && len > 0 && aligned, Code::InvalidValue)?;
        let (&start, block) = driver.memory.blocks.range(..address + len).next_back().ok_or(Code::InvalidValue)?;
        let inside = start - start % page() <= address && address + len <= (start + block.len).next_multiple_of(page());
        require(inside && block.kind == Kind::Device, Code::InvalidValue)?;
        require(block.device == device::current()?, Code::InvalidContext)?;
        require(supports_dmabuf(block.device), Code::NotSupported)?;
        fd.set(memfd(&format!("dmabuf-{address:x}"), len)?.into_raw_fd())?
    }
}
