//! The ways to and from device memory.

use serde::{Deserialize, Serialize};

/// How an op's bytes got to or from a GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Path {
    /// They didn't: both ends are host memory.
    Host,
    /// By a copy that the driver made within one proc.
    DeviceCopy,
    /// By a copy between GPUs, with the owner's memory mapped through CUDA IPC.
    Ipc,
    /// By the NIC itself, through a dmabuf or peer memory.
    GpuDirect,
    /// Through pinned host memory.
    Staged,
}

impl Path {
    /// Its name in reports: `host`, `device-copy`, `ipc`, `gpu-direct` or `staged`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::DeviceCopy => "device-copy",
            Self::Ipc => "ipc",
            Self::GpuDirect => "gpu-direct",
            Self::Staged => "staged",
        }
    }
}
