//! Devices and contexts. Each device has only its primary context, so one stands for the other.

use std::cell::RefCell;

use super::abi::{Code, Result, require};

pub const COUNT: i32 = 2;
/// The memory of each device.
pub const CAPACITY: usize = 8 << 30;
/// The handle of device 0's context. The others follow it.
const FIRST_CONTEXT: usize = 0xC0_0000;

thread_local! {
    /// The devices of this thread's stack of contexts. The last is current.
    static STACK: RefCell<Vec<i32>> = const { RefCell::new(Vec::new()) };
}

pub fn check_exists(device: i32) -> Result {
    require((0..COUNT).contains(&device), Code::InvalidDevice)
}

/// Only the first device does, so that tests meet both answers.
pub fn supports_dmabuf(device: i32) -> bool {
    device == 0
}

pub fn context_of(device: i32) -> usize {
    FIRST_CONTEXT + device as usize
}

pub fn of_context(context: usize) -> Result<i32> {
    let found = (0..COUNT).find(|&device| context_of(device) == context);
    found.ok_or(Code::InvalidContext)
}

/// The device whose context is current on this thread.
pub fn current() -> Result<i32> {
    let top = STACK.with_borrow(|stack| stack.last().copied());
    top.ok_or(Code::InvalidContext)
}

/// Makes a device's context current on this thread.
pub fn push(device: i32) {
    STACK.with_borrow_mut(|stack| stack.push(device));
}

/// Takes the current context, if there is one, off this thread's stack.
pub fn pop() -> Option<i32> {
    STACK.with_borrow_mut(Vec::pop)
}
