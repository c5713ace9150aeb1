//! What a region can do because the driver knows its memory.
#![allow(unsafe_code)]

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Allocation, Stream, allocation::Kind};
use crate::{Error, Region};

/// Where memory is. It prints as torch names devices: `cpu` or `cuda:0`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Location {
    /// Ordinary host memory.
    Host,
    /// Host memory that CUDA has page-locked, and that streams may be copying to or from.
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

impl Region {
    /// [`from_raw`](Self::from_raw) for a pointer that is meant to be CUDA's: device, managed or pinned memory, or any
    /// range of it. It fails unless the driver agrees.
    ///
    /// # Safety
    ///
    /// Until `keep_alive` is dropped, which may be on any thread and after every clone is gone, the `len` bytes at
    /// `start` must stay allocated, and their CUDA context alive. If the host can reach them, `from_raw`'s rule on
    /// references holds too.
    pub unsafe fn from_cuda(
        start: *mut u8,
        len: usize,
        writable: bool,
        keep_alive: impl Send + Sync + 'static,
    ) -> Result<Self, Error> {
        // An empty tensor has no address.
        let cuda = if len == 0 {
            None
        } else {
            Some(Allocation::around(start.addr(), len)?)
        };
        Ok(Self::new(start, len, writable, false, Box::new(keep_alive)).known_to_cuda(cuda))
    }

    /// Where its memory is.
    pub fn location(&self) -> Location {
        match self.cuda() {
            None => Location::Host,
            Some(cuda) if cuda.kind == Kind::Pinned => Location::Pinned,
            Some(cuda) => Location::Cuda(cuda.index),
        }
    }

    /// Whether it is on a GPU, where the processor must not follow [`as_ptr`](Self::as_ptr).
    #[inline]
    pub fn is_on_device(&self) -> bool {
        self.device().is_some()
    }

    #[inline]
    pub(crate) fn device(&self) -> Option<&Allocation> {
        self.cuda().filter(|cuda| cuda.kind != Kind::Pinned)
    }

    /// Names the stream that the memory's owner works on it with, for this region and all its clones and slices.
    /// Ops, copies, `expose` and `commit` wait for what is queued there. Ordinary host memory ignores it.
    pub fn set_stream(&self, stream: Stream) {
        self.cuda()
            .into_iter()
            .for_each(|cuda| cuda.set_stream(stream));
    }

    /// Blocks until the work that is on its stream now has finished.
    #[inline]
    pub fn synchronize(&self) -> Result<(), Error> {
        match self.cuda() {
            Some(cuda) => Ok(cuda.mark()?.map_or(Ok(()), |mark| mark.wait())?),
            None => Ok(()),
        }
    }
}
