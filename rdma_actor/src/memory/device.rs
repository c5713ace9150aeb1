//! The one trait behind which device memory stands.
//!
//! The engine and the transports know a GPU only through [`DeviceMemory`]. Another maker's devices
//! need a module beside `cuda` that implements it, and a line in `foreign.rs` that recognises their
//! pointers.
#![allow(unsafe_code)]

use std::{any::Any, fmt, os::fd::OwnedFd};

use serde::{Deserialize, Serialize};

use super::span::Span;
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

    /// Has its device copy, in order, to the first span of each pair from the second. The two are
    /// of one length, may be anywhere and may overlap. It waits for the copies, and for no stream
    /// of the user's.
    fn copy(&self, pairs: &[(Span<'_>, Span<'_>)]) -> Result;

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

    /// Its name for other processes of this host, and the offset of `address` in it.
    fn export_ipc(&self, address: usize) -> Result<(IpcHandle, usize)>;

    /// How its driver maps what another process has exported.
    fn importer(&self) -> Importer;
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

/// Names a whole allocation to other processes of this host.
pub(crate) type IpcHandle = [u8; 64];

/// Maps another process's allocation for the device of this number.
pub(crate) type Importer = fn(u32, IpcHandle) -> Result<Box<dyn Import>>;

/// Another process's allocation, mapped here. Its owner must not free it while this lives.
pub(crate) trait Import: Send + Sync {
    /// Copies between `local` and the place `offset` bytes into the import.
    ///
    /// # Safety
    ///
    /// That range is within the import, and if `write`, its owner has exposed it for writing.
    unsafe fn copy(&self, offset: usize, local: Span<'_>, write: bool) -> Result;
}
