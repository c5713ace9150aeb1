//! The devices in use, and copies on this crate's own streams.
#![allow(unsafe_code)]

use std::ptr::null_mut;

use cudarc::driver::sys::{CUdevice, CUstream, CUstream_flags};
use parking_lot::Mutex;

use super::{
    context::Context,
    driver::{Driver, Result, output},
    error::CudaError,
};

/// The size of the host buffer that a copy between overlapping ranges goes through.
const BOUNCE: usize = 1 << 20;

pub(super) fn device_count(driver: &Driver) -> Result<u32> {
    // SAFETY: it writes one integer.
    let count = output(0, |count| unsafe { driver.cuDeviceGetCount(count) })?;
    Ok(count as u32)
}

/// The driver's handle for `cuda:index`.
pub(super) fn device(driver: &Driver, index: u32) -> Result<CUdevice> {
    let count = device_count(driver)?;
    if index >= count {
        return Err(CudaError::NoDevice { index, count });
    }

    // SAFETY: it writes one integer.
    output(0, |device| unsafe {
        driver.cuDeviceGet(device, index as i32)
    })
}

/// A device in use. Its primary context, which torch and cudarc share, is retained for the life of
/// the process.
pub(super) struct Gpu {
    index: u32,
    pub device: CUdevice,
    pub context: Context,
    /// As many as have ever been busy at once, which the engine's threads bound.
    idle_streams: Mutex<Vec<usize>>,
}

impl Gpu {
    /// Starts CUDA and retains the device's context, if that has not been done yet.
    pub fn open(index: u32) -> Result<&'static Self> {
        static OPEN: Mutex<Vec<&'static Gpu>> = Mutex::new(Vec::new());

        let mut open = OPEN.lock();
        if let Some(gpu) = open.iter().find(|gpu| gpu.index == index) {
            return Ok(gpu);
        }

        let driver = Driver::start()?;
        let device = device(driver, index)?;
        // SAFETY: it writes one handle.
        let primary = output(null_mut(), |context| unsafe {
            driver.cuDevicePrimaryCtxRetain(context, device)
        })?;

        let gpu = Box::leak(Box::new(Self {
            index,
            device,
            context: Context {
                driver,
                raw: primary as usize,
            },
            idle_streams: Mutex::default(),
        }));
        open.push(gpu);
        Ok(gpu)
    }

    /// Queues work on a stream that waits for none of the user's, and returns once it is over, even
    /// if queueing failed.
    pub fn on_own_stream(&self, queue: impl FnOnce(&Driver, CUstream) -> Result) -> Result {
        self.context.run(|driver| {
            let stream = self.take_stream(driver)?;
            let queued = queue(driver, stream);

            // SAFETY: the stream is ours.
            let finish = || unsafe { driver.cuStreamSynchronize(stream) };
            let finished = finish();

            // A wait that fails twice means a dead context, where nothing runs any more.
            if finished.is_ok() || finish().is_ok() {
                self.idle_streams.lock().push(stream as usize);
            }
            queued.and(finished)
        })
    }

    /// An idle stream, or a new one. The context must be current.
    fn take_stream(&self, driver: &Driver) -> Result<CUstream> {
        let idle = self.idle_streams.lock().pop();
        if let Some(stream) = idle {
            return Ok(stream as CUstream);
        }

        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: it writes one handle.
        output(null_mut(), |stream| unsafe {
            driver.cuStreamCreate(stream, flags)
        })
    }

    /// Makes the copies in order, with one wait for all. The two ends of a copy may overlap.
    ///
    /// # Safety
    ///
    /// Each range is live host or device memory, and no Rust reference covers a destination.
    pub unsafe fn copy(&self, copies: impl IntoIterator<Item = Memcpy>) -> Result {
        // Declared out here, since it must live until the stream is idle.
        let mut bounce = Vec::new();

        self.on_own_stream(|driver, stream| {
            for copy in copies {
                if copy.len == 0 || copy.to == copy.from {
                    continue;
                }

                if copy.to.abs_diff(copy.from) >= copy.len {
                    // SAFETY: the caller's promise holds until the stream is idle.
                    unsafe { copy.queue(driver, stream) }?;
                } else {
                    bounce.resize(BOUNCE, 0);
                    // SAFETY: likewise, and `bounce` lives as long.
                    unsafe { copy.queue_through(&mut bounce, driver, stream) }?;
                }
            }
            Ok(())
        })
    }
}

/// One copy between any two addresses of this process.
#[derive(Clone, Copy)]
pub(super) struct Memcpy {
    pub to: usize,
    pub from: usize,
    pub len: usize,
}

impl Memcpy {
    /// # Safety
    ///
    /// The stream is ours, and the ranges are as [`Gpu::copy`] asks until it is idle.
    unsafe fn queue(self, driver: &Driver, stream: CUstream) -> Result {
        // SAFETY: the caller's promise.
        unsafe { driver.cuMemcpyAsync(self.to as u64, self.from as u64, self.len, stream) }
    }

    /// Queues a copy whose ranges overlap. The driver has no memmove, so it goes through the host
    /// in pieces, in the order that reads each piece before it is overwritten.
    ///
    /// # Safety
    ///
    /// As for [`queue`](Self::queue), and `bounce` too lives until the stream is idle.
    unsafe fn queue_through(self, bounce: &mut [u8], driver: &Driver, stream: CUstream) -> Result {
        let host = bounce.as_mut_ptr() as usize;
        let pieces = self.len.div_ceil(bounce.len());
        let goes_forwards = self.to < self.from;

        for step in 0..pieces {
            let piece = if goes_forwards {
                step
            } else {
                pieces - 1 - step
            };
            let offset = piece * bounce.len();
            let len = bounce.len().min(self.len - offset);

            let download = Self {
                to: host,
                from: self.from + offset,
                len,
            };
            let upload = Self {
                to: self.to + offset,
                from: host,
                len,
            };

            // SAFETY: the caller's promise.
            unsafe {
                download.queue(driver, stream)?;
                // The upload may read pageable memory as soon as it is queued.
                driver.cuStreamSynchronize(stream)?;
                upload.queue(driver, stream)?;
            }
        }
        Ok(())
    }
}
