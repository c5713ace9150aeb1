//! Allocations, and what the driver knows of a pointer.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};

use super::{Code, Driver, Out, Result, device, require, undefined};

/// The memory of each device.
pub(super) const CAPACITY: usize = 8 << 30;
/// Smaller allocations start in the middle of a page, as they may on a GPU.
const SMALL: usize = 1 << 20;
const SKEW: usize = 512;

pub(super) fn page() -> usize {
    // SAFETY: it only reads a constant.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

pub(super) fn memfd(name: &str, len: usize) -> Result<File> {
    let name = format!("{name}\0");
    // SAFETY: the name ends in NUL.
    let fd = unsafe { libc::memfd_create(name.as_ptr().cast(), libc::MFD_CLOEXEC) };
    require(fd >= 0, Code::OutOfMemory)?;
    // SAFETY: the descriptor is new and ours.
    let file = unsafe { File::from_raw_fd(fd) };
    file.set_len(len as u64).map_err(|_| Code::OutOfMemory)?;
    Ok(file)
}

pub(super) struct Mapping {
    pub address: usize,
    pub len: usize,
}

impl Mapping {
    fn new(file: &File, offset: usize, len: usize, protection: i32) -> Result<Self> {
        // SAFETY: a fresh mapping disturbs no other.
        let address = unsafe {
            libc::mmap(
                std::ptr::null_mut(),
                len,
                protection,
                libc::MAP_SHARED,
                file.as_raw_fd(),
                offset as i64,
            )
        };
        require(address != libc::MAP_FAILED, Code::OutOfMemory)?;
        Ok(Self {
            address: address as usize,
            len,
        })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours.
        unsafe { libc::munmap(self.address as *mut c_void, self.len) };
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Device,
    /// From `cuMemAllocAsync`.
    Pooled,
    Managed,
    /// Another process's device memory.
    Imported,
    /// From `cuMemHostAlloc`.
    Pinned,
    /// From `cuMemHostRegister`.
    Registered,
}

impl Kind {
    pub fn on_host(self) -> bool {
        matches!(self, Self::Pinned | Self::Registered)
    }
}

/// A block's place in an arena: a header page, then its bytes.
pub(super) struct Pages {
    pub offset: usize,
    pub real: Mapping,
    /// The addresses that the user sees.
    visible: Mapping,
}

pub(super) struct Block {
    pub kind: Kind,
    pub device: i32,
    pub len: usize,
    /// Where the bytes really are.
    pub bytes: usize,
    pub pages: Option<Pages>,
    /// For an import: its owner's process, and how often it is open.
    pub owner: u32,
    pub opens: usize,
}

#[derive(Default)]
pub(super) struct Memory {
    /// One sparse file holds all allocations, so that other processes can map them. No offset is used twice.
    pub arena: Option<File>,
    used: usize,
    pub blocks: BTreeMap<usize, Block>,
}

impl Block {
    /// Maps the block at `offset` of an arena, and gives the address for the user.
    pub fn map(arena: &File, offset: usize, len: usize, kind: Kind) -> Result<(usize, Self)> {
        let skew = if len < SMALL { SKEW } else { 0 };
        let span = page() + (skew + len).next_multiple_of(page());
        let open = libc::PROT_READ | libc::PROT_WRITE;
        let protection = if matches!(kind, Kind::Managed | Kind::Pinned) {
            open
        } else {
            libc::PROT_NONE
        };
        let (real, visible) = (
            Mapping::new(arena, offset, span, open)?,
            Mapping::new(arena, offset, span, protection)?,
        );
        let (address, bytes) = (
            visible.address + page() + skew,
            real.address + page() + skew,
        );
        let pages = Some(Pages {
            offset,
            real,
            visible,
        });
        Ok((
            address,
            Self {
                kind,
                device: device::current()?,
                len,
                bytes,
                pages,
                owner: 0,
                opens: 1,
            },
        ))
    }
}

impl Memory {
    fn allocate(&mut self, len: usize, kind: Kind) -> Result<usize> {
        require(len > 0, Code::InvalidValue)?;
        let device = device::current()?;
        let taken: usize = self
            .blocks
            .values()
            .filter(|block| block.device == device)
            .map(|block| block.len)
            .sum();
        require(len <= CAPACITY.saturating_sub(taken), Code::OutOfMemory)?;
        let arena = match &mut self.arena {
            Some(arena) => arena,
            empty => empty.insert(memfd("cuda-stand-in", 1 << 44)?),
        };
        let (address, block) = Block::map(arena, self.used, len, kind)?;
        // Fresh memory is not zeroed. Spoiling its start shows that, and leaves the other pages untouched.
        // SAFETY: the block was just mapped with this length.
        unsafe { (block.bytes as *mut u8).write_bytes(0xCD, len.min(page())) };
        self.used += block.pages.as_ref().map_or(0, |pages| pages.real.len);
        self.blocks.insert(address, block);
        Ok(address)
    }

    /// The block that holds `address`, and its start.
    pub fn find(&self, address: usize) -> Option<(usize, &Block)> {
        let (&start, block) = self.blocks.range(..=address).next_back()?;
        (address < start + block.len).then_some((start, block))
    }

    /// Where the bytes of a range really are, or `None` for ordinary host memory.
    pub fn resolve(&self, address: usize, len: usize) -> Result<Option<usize>> {
        let Some((start, block)) = self.find(address) else {
            return Ok(None);
        };
        require(address + len <= start + block.len, Code::InvalidValue)?;
        Ok(Some(block.bytes + (address - start)))
    }
}

impl Driver {
    /// Forgets the block that starts at `address`, after the work that uses it.
    pub(super) fn release(&mut self, address: usize, kinds: &[Kind], otherwise: Code) -> Result {
        let block = self
            .memory
            .blocks
            .get(&address)
            .filter(|block| kinds.contains(&block.kind))
            .ok_or(otherwise)?;
        let (kind, bytes) = (block.kind, block.bytes..block.bytes + block.len);
        if matches!(kind, Kind::Registered | Kind::Imported) && self.work.touches(&bytes) {
            undefined("memory was unregistered or closed while a copy still used it");
        }
        self.work.finish_users_of(&bytes)?;
        let Some(pages) = self
            .memory
            .blocks
            .remove(&address)
            .and_then(|block| block.pages)
        else {
            return Ok(());
        };
        if kind == Kind::Imported {
            pages.remove_importer();
        } else if pages.has_live_importer() {
            undefined("memory was freed while another process had it mapped");
        } else {
            // SAFETY: the range is ours, and nothing uses it any more.
            unsafe {
                libc::madvise(
                    pages.real.address as *mut c_void,
                    pages.visible.len,
                    libc::MADV_REMOVE,
                )
            };
        }
        Ok(())
    }
}

fn pointer_attribute(found: Option<(usize, &Block)>, attribute: u32, value: *mut c_void) -> Result {
    let of = |get: fn(usize, &Block) -> usize| found.map_or(0, |(start, block)| get(start, block));
    let (wide, narrow) = (
        |v: usize| Out(value.cast()).set(v),
        |v: usize| Out(value.cast()).set(v as u32),
    );
    match attribute {
        // Stream-ordered allocations belong to no context.
        1 => wide(of(|_, block| {
            if block.kind == Kind::Pooled {
                0
            } else {
                device::context_of(block.device)
            }
        })),
        2 => narrow(of(|_, block| if block.kind.on_host() { 1 } else { 2 })),
        8 => narrow(of(|_, block| (block.kind == Kind::Managed).into())),
        9 => narrow(found.map_or(-2, |(_, block)| block.device) as usize),
        10 => narrow(of(|_, block| (block.kind == Kind::Device).into())),
        11 => wide(of(|start, _| start)),
        12 => wide(of(|_, block| block.len)),
        _ => Err(Code::InvalidValue),
    }
}

entry_points! {
    fn cuMemAlloc_v2(driver, address: Out<usize>, len: usize) needs Context, NoCapture => {
        address.set(driver.memory.allocate(len, Kind::Device)?)?
    }
    fn cuMemAllocAsync(driver, address: Out<usize>, len: usize, _stream: usize) needs Context => {
        address.set(if len == 0 { 0 } else { driver.memory.allocate(len, Kind::Pooled)? })?
    }
    fn cuMemAllocManaged(driver, address: Out<usize>, len: usize, _flags: u32) needs Context, NoCapture => {
        address.set(driver.memory.allocate(len, Kind::Managed)?)?
    }
    fn cuMemHostAlloc(driver, address: Out<usize>, len: usize, _flags: u32) needs Context, NoCapture => {
        address.set(driver.memory.allocate(len, Kind::Pinned)?)?
    }
    fn cuMemFree_v2(driver, address: usize) needs Context, NoCapture => {
        driver.release(address, &[Kind::Device, Kind::Pooled, Kind::Managed], Code::InvalidValue)?
    }
    fn cuMemFreeAsync(driver, address: usize, _stream: usize) needs Context => {
        if address != 0 {
            driver.release(address, &[Kind::Device, Kind::Pooled], Code::InvalidValue)?
        }
    }
    fn cuMemFreeHost(driver, address: usize) needs Context, NoCapture => {
        driver.release(address, &[Kind::Pinned], Code::InvalidValue)?
    }
    fn cuMemHostRegister_v2(driver, address: usize, len: usize, _flags: u32) needs Context, NoCapture => {
        require(address != 0 && len > 0, Code::InvalidValue)?;
        let before = driver.memory.blocks.range(..address + len).next_back();
        require(before.is_none_or(|(start, block)| start + block.len <= address), Code::AlreadyRegistered)?;
        let (kind, device) = (Kind::Registered, device::current()?);
        driver.memory.blocks.insert(address, Block { kind, device, len, bytes: address, pages: None, owner: 0, opens: 1 })
    }
    fn cuMemHostUnregister(driver, address: usize) needs Context, NoCapture => {
        driver.release(address, &[Kind::Registered], Code::NotRegistered)?
    }
    fn cuPointerGetAttributes(driver, count: u32, attributes: *const u32, values: *const *mut c_void, address: usize)
    needs Init => {
        for index in 0..count as usize {
            // SAFETY: the caller passes `count` of each.
            let (attribute, value) = unsafe { (*attributes.add(index), *values.add(index)) };
            pointer_attribute(driver.memory.find(address), attribute, value)?;
        }
    }
    fn cuPointerSetAttribute(driver, _value: *const c_void, attribute: u32, address: usize) needs Context => {
        let (_, block) = driver.memory.find(address).ok_or(Code::InvalidValue)?;
        require(attribute == 6, Code::InvalidValue)?;
        require(block.kind != Kind::Pooled, Code::NotSupported)?
    }
}
