//! Runs driver calls in a context, on threads that may be the user's.
#![allow(unsafe_code)]

use std::{marker::PhantomData, ptr::null_mut};

use cudarc::driver::sys::{CUcontext, CUstreamCaptureMode};

use super::driver::{Driver, Result};

/// In this mode, a thread's calls cannot spoil another thread's graph capture.
const RELAXED: CUstreamCaptureMode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;

/// A context that outlives every use of this value: a primary one that we retain, or that of memory
/// which is kept alive.
#[derive(Clone, Copy)]
pub(super) struct Context {
    pub driver: &'static Driver,
    /// The `CUcontext`, as a number so that it can cross threads.
    pub raw: usize,
}

impl Context {
    /// Runs `work` in the context, and leaves the thread as it was found.
    pub fn run<T>(self, work: impl FnOnce(&'static Driver) -> Result<T>) -> Result<T> {
        let driver = self.driver;

        // SAFETY: the context is alive.
        unsafe { driver.cuCtxPushCurrent_v2(self.raw as CUcontext) }?;
        let mut entered = Entered {
            driver,
            old_mode: RELAXED,
            _this_thread: PhantomData,
        };

        // SAFETY: it swaps the mode in place.
        unsafe { driver.cuThreadExchangeStreamCaptureMode(&mut entered.old_mode) }?;
        work(driver)
    }
}

/// Gives the thread its capture mode and its context back when it is dropped.
struct Entered {
    driver: &'static Driver,
    old_mode: CUstreamCaptureMode,
    _this_thread: PhantomData<*const ()>,
}

impl Drop for Entered {
    fn drop(&mut self) {
        let driver = self.driver;

        // SAFETY: these undo the calls in `run`, on the same thread.
        unsafe {
            if self.old_mode != RELAXED {
                let _ = driver.cuThreadExchangeStreamCaptureMode(&mut self.old_mode);
            }
            let _ = driver.cuCtxPopCurrent_v2(&mut null_mut());
        }
    }
}
