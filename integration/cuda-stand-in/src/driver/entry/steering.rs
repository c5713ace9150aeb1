//! The exports behind the methods of [`StandIn`](crate::StandIn), which say what they do.

use std::ffi::{CStr, c_char};

use crate::driver::{
    memory::Kind,
    state::{Fault, lock},
};

#[unsafe(no_mangle)]
unsafe extern "C" fn standInFail(name: *const c_char, skip: u64, times: u64) {
    // SAFETY: the caller passes a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();

    let fault = Fault { skip, times };
    lock().faults.insert(name.into_owned(), fault);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn standInCount(name: *const c_char) -> u64 {
    // SAFETY: the caller passes a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();

    let driver = lock();
    let blocks = |kind| driver.memory.of_kind(kind);
    match &*name {
        "allocations" => blocks(Kind::Device).count() as u64,
        "imports" => blocks(Kind::Imported).count() as u64,
        "pinned bytes" => blocks(Kind::Registered).map(|block| block.len as u64).sum(),
        "events" => driver.work.events.len() as u64,
        call => driver.calls.get(call).copied().unwrap_or(0),
    }
}

#[unsafe(no_mangle)]
extern "C" fn standInHold(stream: usize, held: bool) {
    let mut driver = lock();
    let stream = driver.work.stream(stream);
    stream.expect("only a created stream can be held").is_held = held;
}
