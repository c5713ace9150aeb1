//! The one trait behind which device memory stands.
//!
//! The engine and the transports know a GPU only through [`DeviceMemory`]. Another maker's devices
//! need a module beside `cuda` that implements it, and a line in `foreign.rs` that recognises their
//! pointers.
#![allow(unsafe_code)]

use std::{any::Any, fmt, os::fd::OwnedFd};

use serde::{Deserialize, Serialize};

use super::{span::Span, strided::Strided};
use crate::ErrorKind;

type Result<T = ()> = std::result::Result<T, ErrorKind>;

/// Where memory is. It prints as torch names devices: `cpu` or `cuda:0`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Location {
    /// Ordinary host memory.
    Host,
    /// Host memory that a GPU's driver has page-locked, and that streams may be copying to or from.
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

/// An allocation that a device's driver knows: memory on a device, or host memory that the driver
/// has pinned. A region holds one, and keeps the memory alive for as long as it is borrowed.
pub(crate) trait DeviceMemory: Any + Send + Sync {
    fn location(&self) -> Location;

    /// The number of its device within this process.
    fn index(&self) -> u32;

    /// Equal for any two allocations whose users queue their work on the same stream.
    fn stream_id(&self) -> StreamId;

    /// Marks the work that the user has queued on its stream so far, if any is left.
    fn mark(&self) -> Result<Option<Box<dyn StreamMark>>>;

    /// Has its device make the copies in order, with one wait for all, and none for a stream of the
    /// user's. Their ends may be anywhere. If those of one adjacent run overlap, it is a memmove.
    /// It makes none if an end has been unmapped.
    fn copy(&self, copies: &[SpanCopy<'_>]) -> Result;

    /// Whether its device can do the cast of such a copy. It can do any copy that has none.
    fn can_cast(&self, copy: &SpanCopy<'_>) -> bool;

    /// Does what `can_cast` or `copy` would otherwise do at their first need, and may take long.
    fn prepare_kernels(&self);

    /// A number that changes when other pages are mapped at these addresses of it. It fails while
    /// there are none.
    fn pages_id(&self, address: usize, len: usize) -> Result<u64>;

    /// A number that no other allocation of this process has had. `None` unless the allocation has
    /// the same pages until it is freed.
    fn allocation_id(&self) -> Option<u64>;

    /// Page-locks host memory for copies by its device, until the guard is dropped.
    ///
    /// # Safety
    ///
    /// The memory outlives the guard.
    unsafe fn pin_host(&self, host: Span<'_>) -> Result<Box<dyn Send + Sync>>;

    /// Its device's PCI address, as sysfs spells it.
    fn pci_address(&self) -> Result<String>;

    /// Readies the memory for a NIC, by dmabuf or as peer memory, or says why no NIC may have it.
    fn prepare_for_nic(&self) -> Result;

    /// Exports the pages around a range of it, for a NIC to register.
    fn export_dmabuf(&self, address: usize, len: usize) -> Result<Dmabuf>;

    /// Exports a range of it for other processes of this host.
    fn export_ipc(&self, address: usize, len: usize) -> Result<Export>;

    /// How its driver maps what another process has exported.
    fn importer(&self) -> Importer;
}

/// A copy between two spans, in which its offsets count.
#[derive(Clone, Copy)]
pub(crate) struct SpanCopy<'a> {
    pub to: End<'a>,
    pub from: End<'a>,
    pub shape: Strided,
}

/// Memory at one end of a device's copy. It is all within one allocation.
#[derive(Clone, Copy)]
pub(crate) struct End<'a> {
    pub span: Span<'a>,
    pub origin: Origin<'a>,
}

#[derive(Clone, Copy)]
pub(crate) enum Origin<'a> {
    Host,
    /// A device of this process.
    Device(&'a dyn DeviceMemory),
    /// An [`Import`] for the device that makes the copy.
    Import,
}

/// Tells one stream from all others of the process.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct StreamId {
    /// Each context has a default stream of its own.
    pub context: usize,
    pub stream: usize,
}

/// A point in a stream. It must not outlive the memory that it was made for.
pub(crate) trait StreamMark: Send + Sync {
    /// Whether the work before it has finished.
    fn is_reached(&self) -> Result<bool>;

    /// Blocks until it has.
    fn wait(&self) -> Result;
}

/// Device memory as a NIC's driver takes it. The descriptor covers whole pages, and the range is
/// `len` bytes at `offset`.
#[derive(Debug)]
pub(crate) struct Dmabuf {
    pub fd: OwnedFd,
    pub offset: u64,
    pub len: usize,
}

/// What another process of this host needs to map some memory.
pub(crate) struct Export {
    pub whole: Shared,
    /// Where the memory starts in that.
    pub offset: usize,
}

pub(crate) enum Shared {
    /// One allocation, by its name.
    Named([u8; 64]),
    /// Allocations that lie end to end, each with its length.
    Files(Vec<(OwnedFd, usize)>),
}

/// Maps another process's memory for the device of this number.
pub(crate) type Importer = fn(u32, Shared) -> Result<Box<dyn Import>>;

/// Another process's memory, mapped here. Its owner must not free it while this lives.
pub(crate) trait Import: Send + Sync {
    /// Where it starts.
    fn address(&self) -> usize;
}
