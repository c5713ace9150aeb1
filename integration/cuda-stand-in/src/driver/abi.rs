//! How the driver's C interface answers: by a result code, and through output parameters.

use std::ffi::{CStr, c_char};

/// The `CUresult` codes in use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Code {
    InvalidValue = 1,
    OutOfMemory = 2,
    NotInitialized = 3,
    InvalidDevice = 101,
    InvalidContext = 201,
    MapFailed = 205,
    InvalidHandle = 400,
    NotReady = 600,
    AlreadyRegistered = 712,
    NotRegistered = 713,
    NotSupported = 801,
    CaptureUnsupported = 900,
    CaptureInvalidated = 901,
    CaptureImplicit = 906,
    Unknown = 999,
    /// Never returned: the call must wait for a held stream, and is tried again.
    Blocked = -1,
}

pub type Result<T = ()> = std::result::Result<T, Code>;

/// NVIDIA's name for a result code.
pub fn error_name(code: u32) -> &'static CStr {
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

pub fn require(condition: bool, otherwise: Code) -> Result {
    if condition { Ok(()) } else { Err(otherwise) }
}

/// Ends the process for something that a real driver would let pass, and corrupt memory.
pub fn undefined(what: &str) -> ! {
    eprintln!("CUDA stand-in: undefined behaviour: {what}");
    std::process::abort()
}

/// An output parameter. Only callers of the C interface make one, and they promise that it is null
/// or writable.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    pub fn set(&self, value: T) -> Result {
        require(!self.0.is_null(), Code::InvalidValue)?;

        // SAFETY: the caller of the entry point promised that it is writable.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }

    /// For a parameter whose type depends on another argument.
    pub fn cast<U>(&self) -> Out<U> {
        Out(self.0.cast())
    }
}

impl Out<c_char> {
    /// Writes `text` and a NUL into a buffer of `room` bytes.
    pub fn set_text(&self, room: i32, text: &str) -> Result {
        require(text.len() < room.max(0) as usize, Code::InvalidValue)?;

        for (at, byte) in text.bytes().chain([0]).enumerate() {
            Out(self.0.wrapping_add(at)).set(byte as c_char)?;
        }
        Ok(())
    }
}
