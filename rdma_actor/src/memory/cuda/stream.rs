//! The user's streams, and waiting for the work queued on them.

#![allow(unsafe_code)]

use std::ptr::null_mut;

use cudarc::driver::sys::{CUevent, CUevent_flags, CUresult, CUstream, CUstreamCaptureStatus};

use super::CudaError;
use super::context::Context;
use super::driver::{Result, is_ready, output};

/// The CUDA stream on which the user's own work on some memory is queued.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stream(pub(super) usize);

impl Stream {
    /// The legacy default stream of the memory's device. It is torch's and cudarc's default, and this crate's.
    pub const DEFAULT: Self = Self(0);
    /// No stream: the user makes sure that the memory is quiet before each op.
    pub const NONE: Self = Self(usize::MAX);

    /// A `CUstream` or `cudaStream_t`, such as torch's `Stream.cuda_stream`.
    ///
    /// # Safety
    /// The stream outlives its use by any region.
    pub const unsafe fn from_raw(stream: usize) -> Self {
        Self(stream)
    }

    /// Marks the work queued so far, or gives `None` if there is none. `home` is the context of the default streams.
    pub(super) fn mark(self, home: Context) -> Result<Option<Mark>> {
        const PER_THREAD: usize = 2;
        let (driver, stream) = (home.driver, self.0 as CUstream);
        let context = match self {
            Self::NONE => return Ok(None),
            Self(..=PER_THREAD) => home,
            _ => Context {
                driver,
                // SAFETY: the stream is alive, and so its context is.
                raw: output(null_mut(), |raw| unsafe {
                    driver.cuStreamGetCtx(stream, raw)
                })? as usize,
            },
        };
        // SAFETY: the stream is alive, its context is current, and each output is a local.
        context.run(|driver| unsafe {
            // Any other call on a stream that is being captured would spoil the capture.
            let none = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
            match output(none, |status| driver.cuStreamIsCapturing(stream, status)) {
                Ok(status) if status == none => {}
                Err(error @ CudaError::Call { code, .. })
                    if code != CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT as u32 =>
                {
                    return Err(error);
                }
                _ => return Err(CudaError::Capturing),
            }
            if is_ready(driver.cuStreamQuery(stream))? {
                return Ok(None);
            }
            let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32
                | CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32;
            let mark = Mark {
                context,
                event: output(null_mut(), |event| driver.cuEventCreate(event, flags))? as usize,
            };
            driver
                .cuEventRecord(mark.event as CUevent, stream)
                .map(|()| Some(mark))
        })
    }
}

/// A point in a stream. It must not outlive the memory that it was made for, which keeps its context alive.
pub(super) struct Mark {
    context: Context,
    event: usize,
}

impl Mark {
    pub fn query(&self) -> Result<bool> {
        // SAFETY: the event is ours.
        self.context
            .run(|driver| is_ready(unsafe { driver.cuEventQuery(self.event as CUevent) }))
    }

    pub fn synchronize(&self) -> Result {
        // SAFETY: the event is ours.
        self.context
            .run(|driver| unsafe { driver.cuEventSynchronize(self.event as CUevent) })
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and may be destroyed while pending.
        self.context
            .run(|driver| unsafe { driver.cuEventDestroy_v2(self.event as CUevent) })
            .ok();
    }
}
