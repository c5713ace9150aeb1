//! A domain with no device. It notes each registration, so that tests can check the arguments.

use std::{
    cell::{Cell, RefCell},
    ffi::{c_int, c_void},
    os::fd::{BorrowedFd, OwnedFd},
    sync::Arc,
};

use super::{
    abi::MrHead,
    library::{DmabufCalls, MemoryCalls},
    memory::Domain,
};

/// The arguments of one registration.
#[derive(Debug)]
pub struct Call {
    pub dmabuf: Option<OwnedFd>,
    /// The address, or the offset in the dmabuf.
    pub start: u64,
    pub len: usize,
    pub iova: u64,
    pub access: u32,
}

thread_local! {
    pub static CALLS: RefCell<Vec<Call>> = const { RefCell::new(Vec::new()) };
    pub static ACCEPTS_DMABUFS: Cell<bool> = const { Cell::new(true) };
    pub static ACCEPTS_ADDRESSES: Cell<bool> = const { Cell::new(true) };
}

pub fn domain() -> Arc<Domain> {
    let memory = MemoryCalls {
        ibv_reg_mr_iova2: by_address,
        ibv_dereg_mr: deregister,
    };
    let dmabuf = DmabufCalls {
        ibv_reg_dmabuf_mr: by_dmabuf,
    };
    Domain::with_calls(memory, dmabuf)
}

fn answer(call: Call, is_accepted: bool) -> *mut MrHead {
    CALLS.with_borrow_mut(|calls| calls.push(call));

    if !is_accepted {
        // SAFETY: the pointer is to this thread's `errno`.
        unsafe { *libc::__errno_location() = libc::EOPNOTSUPP };
        return std::ptr::null_mut();
    }

    Box::into_raw(Box::new(MrHead {
        _owners: [0; 4],
        _handle: 0,
        lkey: 1,
        rkey: 2,
    }))
}

extern "C" fn by_address(
    _: *mut c_void,
    address: *mut c_void,
    len: usize,
    iova: u64,
    access: u32,
) -> *mut MrHead {
    let call = Call {
        dmabuf: None,
        start: address as u64,
        len,
        iova,
        access,
    };
    answer(call, ACCEPTS_ADDRESSES.get())
}

unsafe extern "C" fn by_dmabuf(
    _: *mut c_void,
    start: u64,
    len: usize,
    iova: u64,
    fd: c_int,
    access: c_int,
) -> *mut MrHead {
    // SAFETY: the caller has it open.
    let dmabuf = unsafe { BorrowedFd::borrow_raw(fd) };

    let call = Call {
        dmabuf: dmabuf.try_clone_to_owned().ok(),
        start,
        len,
        iova,
        access: access as u32,
    };
    answer(call, ACCEPTS_DMABUFS.get())
}

unsafe extern "C" fn deregister(mr: *mut MrHead) -> c_int {
    // SAFETY: it came from `answer`, and is closed once.
    drop(unsafe { Box::from_raw(mr) });
    0
}
