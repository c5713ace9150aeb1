//! Contexts, and copies on this crate's own streams.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr::null_mut;

use cudarc::driver::sys::{CUcontext, CUdevice, CUstream, CUstream_flags, CUstreamCaptureMode};
use parking_lot::Mutex;

use super::CudaError;
use super::driver::{Driver, Result, output};

/// A context that outlives every use of this value: a primary one that we retain, or that of memory which is kept alive.
#[derive(Clone, Copy)]
pub(super) struct Context {
    pub driver: &'static Driver,
    pub raw: usize,
}

/// While it lives the context is current, and this thread's calls cannot spoil another's graph capture.
struct Entered {
    driver: &'static Driver,
    mode: CUstreamCaptureMode,
    _this_thread: PhantomData<*const ()>,
}

impl Context {
    /// Runs `work` in the context, and leaves the thread as it was found: it may be the user's.
    pub fn run<T>(self, work: impl FnOnce(&'static Driver) -> Result<T>) -> Result<T> {
        let (driver, relaxed) = (
            self.driver,
            CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
        );
        // SAFETY: the context is alive.
        unsafe { driver.cuCtxPushCurrent_v2(self.raw as CUcontext) }?;
        let mut entered = Entered {
            driver,
            mode: relaxed,
            _this_thread: PhantomData,
        };
        // SAFETY: it swaps the mode in place.
        unsafe { driver.cuThreadExchangeStreamCaptureMode(&mut entered.mode) }?;
        work(driver)
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: these undo the calls in `run`, on the same thread.
        unsafe {
            if self.mode != CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED {
                self.driver
                    .cuThreadExchangeStreamCaptureMode(&mut self.mode)
                    .ok();
            }
            self.driver.cuCtxPopCurrent_v2(&mut null_mut()).ok();
        }
    }
}

/// A device in use. Its primary context, which torch and cudarc share, is retained for the life of the process.
pub(super) struct Gpu {
    index: u32,
    pub(super) device: CUdevice,
    pub(super) context: Context,
    /// As many as have ever been busy at once, which the engine's threads bound.
    idle_streams: Mutex<Vec<usize>>,
}

/// One copy between any two addresses of this process.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    pub to: usize,
    pub from: usize,
    pub len: usize,
}

pub(super) fn device_count(driver: &Driver) -> Result<u32> {
    // SAFETY: it writes one integer.
    output(0, |count| unsafe { driver.cuDeviceGetCount(count) }).map(|count| count as u32)
}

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

impl Gpu {
    pub fn open(index: u32) -> Result<&'static Self> {
        static OPEN: Mutex<Vec<&'static Gpu>> = Mutex::new(Vec::new());
        let mut open = OPEN.lock();
        if let Some(gpu) = open.iter().find(|gpu| gpu.index == index) {
            return Ok(gpu);
        }
        let driver = Driver::start()?;
        let device = device(driver, index)?;
        // SAFETY: it writes one handle.
        let raw = output(null_mut(), |context| unsafe {
            driver.cuDevicePrimaryCtxRetain(context, device)
        })? as usize;
        let gpu = Box::leak(Box::new(Self {
            index,
            device,
            context: Context { driver, raw },
            idle_streams: Mutex::default(),
        }));
        open.push(gpu);
        Ok(gpu)
    }

    /// Queues work on a stream that waits for none of the user's, and returns once it is over, even if queueing failed.
    pub(super) fn on_own_stream(&self, queue: impl FnOnce(&Driver, CUstream) -> Result) -> Result {
        self.context.run(|driver| {
            let idle = self.idle_streams.lock().pop();
            let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
            let stream = match idle {
                Some(stream) => stream as CUstream,
                // SAFETY: it writes one handle.
                None => output(null_mut(), |stream| unsafe {
                    driver.cuStreamCreate(stream, flags)
                })?,
            };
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

    /// Makes the copies in order, with one wait for all. The two ends of a copy may overlap.
    ///
    /// # Safety
    /// Each range is live host or device memory, and no Rust reference covers a destination.
    pub unsafe fn copy(&self, transfers: impl IntoIterator<Item = Transfer>) -> Result {
        let mut bounce = Vec::new();
        self.on_own_stream(|driver, stream| {
            // SAFETY: the caller's promise holds until the stream is idle, and `bounce` lives as long.
            let queue = |to: usize, from: usize, len| unsafe {
                driver.cuMemcpyAsync(to as u64, from as u64, len, stream)
            };
            for Transfer { to, from, len } in transfers
                .into_iter()
                .filter(|copy| copy.len > 0 && copy.to != copy.from)
            {
                if to.abs_diff(from) >= len {
                    queue(to, from, len)?;
                    continue;
                }
                // The driver has no memmove. Go through the host, starting at the end that is overwritten last.
                bounce.resize(BOUNCE, 0_u8);
                let pieces = len.div_ceil(BOUNCE);
                for piece in 0..pieces {
                    let at = BOUNCE * if to < from { piece } else { pieces - 1 - piece };
                    queue(
                        bounce.as_mut_ptr() as usize,
                        from + at,
                        BOUNCE.min(len - at),
                    )?;
                    // SAFETY: the stream is ours. The next call may read pageable memory at once.
                    unsafe { driver.cuStreamSynchronize(stream) }?;
                    queue(to + at, bounce.as_ptr() as usize, BOUNCE.min(len - at))?;
                }
            }
            Ok(())
        })
    }
}

const BOUNCE: usize = 1 << 20;
