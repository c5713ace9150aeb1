//! Devices and contexts. Each device has only its primary context.

use std::cell::RefCell;
use std::ffi::{CStr, c_char};

use super::{Code, Out, Result, require};

const DEVICES: i32 = 2;
const FIRST_CONTEXT: usize = 0xC0_0000;

thread_local!(static STACK: RefCell<Vec<i32>> = const { RefCell::new(Vec::new()) });

/// The device whose context is current on this thread.
pub(super) fn current() -> Result<i32> {
    STACK
        .with_borrow(|stack| stack.last().copied())
        .ok_or(Code::InvalidContext)
}

pub(super) fn context_of(device: i32) -> usize {
    FIRST_CONTEXT + device as usize
}

fn device_of(context: usize) -> Result<i32> {
    (0..DEVICES)
        .find(|&device| context_of(device) == context)
        .ok_or(Code::InvalidContext)
}

fn valid(device: i32) -> Result<i32> {
    require((0..DEVICES).contains(&device), Code::InvalidDevice).map(|()| device)
}

fn error_name(code: u32) -> &'static CStr {
    match code {
        1 => c"CUDA_ERROR_INVALID_VALUE",
        2 => c"CUDA_ERROR_OUT_OF_MEMORY",
        3 => c"CUDA_ERROR_NOT_INITIALIZED",
        101 => c"CUDA_ERROR_INVALID_DEVICE",
        201 => c"CUDA_ERROR_INVALID_CONTEXT",
        205 => c"CUDA_ERROR_MAP_FAILED",
        400 => c"CUDA_ERROR_INVALID_HANDLE",
        801 => c"CUDA_ERROR_NOT_SUPPORTED",
        900 => c"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED",
        901 => c"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED",
        906 => c"CUDA_ERROR_STREAM_CAPTURE_IMPLICIT",
        _ => c"CUDA_ERROR_UNKNOWN",
    }
}

entry_points! {
    fn cuInit(driver, flags: u32) => {
        require(flags == 0, Code::InvalidValue)?;
        let process = std::process::id();
        require(*driver.initialized_in.get_or_insert(process) == process, Code::NotInitialized)?
    }
    fn cuDriverGetVersion(_driver, version: Out<i32>) => { version.set(12_000)? }
    fn cuGetErrorName(_driver, code: u32, name: Out<*const c_char>) => { name.set(error_name(code).as_ptr())? }
    fn cuGetErrorString(_driver, code: u32, text: Out<*const c_char>) => { text.set(error_name(code).as_ptr())? }

    fn cuDeviceGetCount(_driver, count: Out<i32>) needs Init => { count.set(DEVICES)? }
    fn cuDeviceGet(_driver, device: Out<i32>, ordinal: i32) needs Init => { device.set(valid(ordinal)?)? }
    fn cuDeviceGetName(_driver, name: Out<c_char>, room: i32, device: i32) needs Init => {
        name.set_text(room, &format!("Stand-in GPU {}", valid(device)?))?
    }
    fn cuDeviceGetPCIBusId(_driver, id: Out<c_char>, room: i32, device: i32) needs Init => {
        id.set_text(room, &format!("0000:{:02X}:00.0", 0x1A + 0x20 * valid(device)?))?
    }
    fn cuDeviceTotalMem_v2(_driver, bytes: Out<usize>, device: i32) needs Init => {
        valid(device)?;
        bytes.set(super::memory::CAPACITY)?
    }
    fn cuDeviceGetAttribute(_driver, value: Out<i32>, attribute: u32, device: i32) needs Init => {
        valid(device)?;
        value.set(match attribute {
            // Unified addressing, memory pools and GPUDirect RDMA.
            41 | 115 | 116 => 1,
            124 => super::sharing::supports_dmabuf(device).into(),
            _ => return Err(Code::InvalidValue),
        })?
    }

    fn cuDevicePrimaryCtxRetain(_driver, context: Out<usize>, device: i32) needs Init => {
        context.set(context_of(valid(device)?))?
    }
    fn cuDevicePrimaryCtxRelease_v2(_driver, device: i32) needs Init => { valid(device)? }
    fn cuCtxGetCurrent(_driver, context: Out<usize>) needs Init => { context.set(current().map_or(0, context_of))? }
    fn cuCtxSetCurrent(_driver, context: usize) needs Init => {
        let device = (context != 0).then(|| device_of(context)).transpose()?;
        STACK.with_borrow_mut(|stack| {
            stack.pop();
            stack.extend(device);
        })
    }
    fn cuCtxPushCurrent_v2(_driver, context: usize) needs Init => {
        let device = device_of(context)?;
        STACK.with_borrow_mut(|stack| stack.push(device))
    }
    fn cuCtxPopCurrent_v2(_driver, context: Out<usize>) needs Context => {
        let device = STACK.with_borrow_mut(Vec::pop).ok_or(Code::InvalidContext)?;
        // The output is optional.
        context.set(context_of(device)).ok()
    }
}
