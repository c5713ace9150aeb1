//! Counts instructions by single steps.
//!
//! An emulated processor has no performance counters, but it does trap after each instruction if
//! asked to.
#![allow(unsafe_code)]

use std::io;

/// The instructions that `work` takes on this thread. Each repeat of a string instruction counts.
#[cfg(target_arch = "x86_64")]
pub fn count(work: impl FnOnce()) -> io::Result<usize> {
    use std::{
        arch::asm,
        sync::atomic::{AtomicUsize, Ordering::Relaxed},
    };

    const TRAP_FLAG: i32 = 0x100;
    static STEPS: AtomicUsize = AtomicUsize::new(0);

    extern "C" fn on_trap(_: libc::c_int) {
        STEPS.fetch_add(1, Relaxed);
    }

    let handler = on_trap as *const () as libc::sighandler_t;
    // SAFETY: the handler touches one atomic.
    if unsafe { libc::signal(libc::SIGTRAP, handler) } == libc::SIG_ERR {
        return Err(io::Error::last_os_error());
    }

    // SAFETY: the flag only raises the signal that is handled above, and the stack is left as it
    // was.
    unsafe { asm!("pushfq", "or qword ptr [rsp], {}", "popfq", const TRAP_FLAG) };
    work();
    // SAFETY: as above.
    unsafe { asm!("pushfq", "and qword ptr [rsp], {}", "popfq", const !TRAP_FLAG) };

    Ok(STEPS.swap(0, Relaxed))
}

#[cfg(not(target_arch = "x86_64"))]
pub fn count(_: impl FnOnce()) -> io::Result<usize> {
    Err(io::Error::other("instructions are counted on x86-64 only"))
}
