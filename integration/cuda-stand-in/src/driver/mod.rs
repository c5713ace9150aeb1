//! The shared library's side: the driver's entry points, over one locked state.

// The entry points have NVIDIA's names, and their safety rules are NVIDIA's.
#![allow(non_snake_case, clippy::missing_safety_doc)]

/// Defines entry points. Each body sees the locked [`Driver`], after injected faults and the listed needs are checked.
macro_rules! entry_points {
    ($(fn $name:ident($driver:ident $(, $arg:ident: $type:ty)*) $(needs $($need:ident),+)? => $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($arg: $type),*) -> u32 {
            super::call(stringify!($name), &[$($(super::Need::$need),+)?], |$driver| {
                $body;
                Ok(())
            })
        }
    )*};
}

mod device;
mod memory;
mod sharing;
mod stream;

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::sync::{LazyLock, Mutex, MutexGuard};
use std::time::Duration;

/// The `CUresult` codes in use.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Code {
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

type Result<T = ()> = std::result::Result<T, Code>;

fn require(condition: bool, otherwise: Code) -> Result {
    if condition { Ok(()) } else { Err(otherwise) }
}

/// What a call demands of its thread.
#[derive(PartialEq)]
enum Need {
    Init,
    Context,
    /// The call is "potentially unsafe" while a graph is being captured.
    NoCapture,
}

struct Fault {
    skip: u64,
    times: u64,
}

#[derive(Default)]
struct Driver {
    /// The process that called `cuInit`.
    initialized_in: Option<u32>,
    faults: BTreeMap<String, Fault>,
    calls: BTreeMap<&'static str, u64>,
    memory: memory::Memory,
    work: stream::Work,
}

fn lock() -> MutexGuard<'static, Driver> {
    static DRIVER: LazyLock<Mutex<Driver>> = LazyLock::new(|| {
        let names = std::env::var("CUDA_STAND_IN_FAIL").unwrap_or_default();
        let faults = names.split(',').map(|name| {
            (
                name.trim().to_owned(),
                Fault {
                    skip: 0,
                    times: u64::MAX,
                },
            )
        });
        Mutex::new(Driver {
            faults: faults.collect(),
            ..Driver::default()
        })
    });
    DRIVER.lock().expect("a panic in an entry point aborts")
}

impl Driver {
    fn admit(&mut self, name: &'static str, needs: &[Need]) -> Result {
        *self.calls.entry(name).or_default() += 1;
        match self.faults.get_mut(name) {
            Some(Fault {
                skip: skip @ 1.., ..
            }) => *skip -= 1,
            Some(Fault {
                times: times @ 1.., ..
            }) => {
                *times -= 1;
                return Err(Code::Unknown);
            }
            _ => {}
        }
        require(
            needs.is_empty() || self.initialized_in == Some(std::process::id()),
            Code::NotInitialized,
        )?;
        if needs.contains(&Need::Context) {
            device::current()?;
        }
        if needs.contains(&Need::NoCapture) {
            self.work.forbid_during_capture()?;
        }
        Ok(())
    }
}

fn call(name: &'static str, needs: &[Need], mut body: impl FnMut(&mut Driver) -> Result) -> u32 {
    let admitted = lock().admit(name, needs);
    loop {
        match admitted.and_then(|()| body(&mut lock())) {
            Ok(()) => return 0,
            Err(Code::Blocked) => std::thread::sleep(Duration::from_millis(1)),
            Err(code) => return code as u32,
        }
    }
}

/// Ends the process for something that a real driver would let pass, and corrupt memory.
fn undefined(what: &str) -> ! {
    eprintln!("CUDA stand-in: undefined behaviour: {what}");
    std::process::abort()
}

/// An output parameter.
#[repr(transparent)]
struct Out<T>(*mut T);

impl<T> Out<T> {
    fn set(&self, value: T) -> Result {
        require(!self.0.is_null(), Code::InvalidValue)?;
        // SAFETY: only callers of the C interface make an `Out`, and they promise that it is writable.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }
}

impl Out<c_char> {
    fn set_text(&self, room: i32, text: &str) -> Result {
        require(text.len() < room.max(0) as usize, Code::InvalidValue)?;
        text.bytes()
            .chain([0])
            .enumerate()
            .try_for_each(|(at, byte)| Out(self.0.wrapping_add(at)).set(byte as c_char))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn standInFail(name: *const c_char, skip: u64, times: u64) {
    // SAFETY: the caller passes a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    lock()
        .faults
        .insert(name.into_owned(), Fault { skip, times });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn standInCount(name: *const c_char) -> u64 {
    // SAFETY: the caller passes a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    let driver = lock();
    let blocks = |kind| {
        driver
            .memory
            .blocks
            .values()
            .filter(move |block| block.kind == kind)
    };
    match &*name {
        "allocations" => blocks(memory::Kind::Device).count() as u64,
        "imports" => blocks(memory::Kind::Imported).count() as u64,
        "pinned bytes" => blocks(memory::Kind::Registered)
            .map(|block| block.len as u64)
            .sum(),
        "events" => driver.work.events.len() as u64,
        call => driver.calls.get(call).copied().unwrap_or(0),
    }
}

#[unsafe(no_mangle)]
extern "C" fn standInHold(stream: usize, held: bool) {
    lock()
        .work
        .streams
        .get_mut(&stream)
        .expect("only a created stream can be held")
        .held = held;
}
