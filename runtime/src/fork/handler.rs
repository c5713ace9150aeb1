//! What runs in the child of each fork. It may take no lock and allocate nothing.
#![allow(unsafe_code)]

use std::{
    fs::File,
    os::fd::{AsRawFd, IntoRawFd, RawFd},
    sync::{
        Once,
        atomic::{AtomicI32, AtomicU32, AtomicU64, Ordering::SeqCst},
    },
};

/// How many forks lie between the first process and this one.
static FORKS: AtomicU32 = AtomicU32::new(0);
/// A bit for each descriptor that a child must not keep, up to Linux's usual ceiling.
static TO_CLOSE: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
/// What those descriptors refer to in the child.
static DEV_NULL: AtomicI32 = AtomicI32::new(-1);

extern "C" fn in_child() {
    FORKS.fetch_add(1, SeqCst);

    for (index, word) in TO_CLOSE.iter().enumerate() {
        // Writing to a word would copy its page.
        if word.load(SeqCst) == 0 {
            continue;
        }

        let bits = word.swap(0, SeqCst);
        for bit in 0..64 {
            if bits & (1 << bit) != 0 {
                let descriptor = (index * 64 + bit) as RawFd;
                // SAFETY: dup3 is async-signal-safe. The number stays open, so its owner's later
                // close hits no other file.
                unsafe { libc::dup3(DEV_NULL.load(SeqCst), descriptor, libc::O_CLOEXEC) };
            }
        }
    }
}

/// Installs the handler, unless that has been done.
pub(super) fn install() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        // SAFETY: the handler is a plain function that uses only atomics and dup3.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    });
}

#[inline]
pub(super) fn forks() -> u32 {
    FORKS.load(SeqCst)
}

/// From now on, this descriptor refers to `/dev/null` in a child.
pub(super) fn close_in_children(descriptor: RawFd) {
    install();
    open_dev_null();
    if let Some((word, bit)) = flag(descriptor) {
        word.fetch_or(bit, SeqCst);
    }
}

/// Undoes [`close_in_children`]. It must come before the descriptor is closed.
pub(super) fn leave_alone(descriptor: RawFd) {
    if let Some((word, bit)) = flag(descriptor) {
        word.fetch_and(!bit, SeqCst);
    }
}

fn flag(descriptor: RawFd) -> Option<(&'static AtomicU64, u64)> {
    let number = descriptor as usize;
    let word = TO_CLOSE.get(number / 64)?;
    Some((word, 1 << (number % 64)))
}

fn open_dev_null() {
    if DEV_NULL.load(SeqCst) >= 0 {
        return;
    }

    // If descriptors have run out just now, the next socket tries again.
    let Ok(null) = File::open("/dev/null") else {
        return;
    };
    let stored = DEV_NULL.compare_exchange(-1, null.as_raw_fd(), SeqCst, SeqCst);
    if stored.is_ok() {
        let _kept_for_good = null.into_raw_fd();
    }
}
