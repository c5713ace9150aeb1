//! Keeps a forked child from holding its parent's sockets open, which would hide the parent's death.
#![allow(unsafe_code)]

use std::{
    fs::File,
    io,
    ops::Deref,
    os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd},
    sync::{
        Once,
        atomic::{AtomicI32, AtomicU32, AtomicU64, Ordering::SeqCst},
    },
};

use tokio::io::unix::AsyncFd;

/// A bit for each descriptor up to Linux's usual ceiling. The child of a fork may take no lock, hence no set.
static GUARDED: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static DEV_NULL: AtomicI32 = AtomicI32::new(-1);
static FORKS: AtomicU32 = AtomicU32::new(0);

extern "C" fn in_child() {
    FORKS.fetch_add(1, SeqCst);
    for (index, word) in GUARDED
        .iter()
        .enumerate()
        .filter(|(_, word)| word.load(SeqCst) != 0)
    {
        let bits = word.swap(0, SeqCst);
        for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
            // SAFETY: dup3 is async-signal-safe. The number stays open, so its owner's later close hits no other file.
            unsafe {
                libc::dup3(
                    DEV_NULL.load(SeqCst),
                    (index * 64 + bit) as RawFd,
                    libc::O_CLOEXEC,
                )
            };
        }
    }
}

fn watch_forks() {
    static WATCH: Once = Once::new();
    WATCH.call_once(|| {
        // SAFETY: the handler is a plain function that uses only atomics and dup3.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    });
    // If descriptors have run out just now, the next socket tries again.
    if DEV_NULL.load(SeqCst) < 0
        && let Ok(null) = File::open("/dev/null")
        && DEV_NULL
            .compare_exchange(-1, null.as_raw_fd(), SeqCst, SeqCst)
            .is_ok()
    {
        let _kept_for_good = null.into_raw_fd();
    }
}

/// Tells the process that made it from that process's forks, with no system call.
#[derive(Debug, Clone, Copy)]
pub struct Birthplace(u32);

impl Birthplace {
    /// The running process.
    pub fn here() -> Self {
        watch_forks();
        Self(FORKS.load(SeqCst))
    }

    /// True in a fork of the process that made this value.
    #[inline]
    pub fn is_forked(&self) -> bool {
        self.0 != FORKS.load(SeqCst)
    }
}

/// A descriptor that forked children don't keep: in them it refers to `/dev/null`.
#[derive(Debug)]
pub struct CloseOnFork<T: AsFd>(T);

impl<T: AsFd> CloseOnFork<T> {
    /// Guards `descriptor` until it is dropped.
    pub fn new(descriptor: T) -> Self
    where
        T: Into<OwnedFd>,
    {
        watch_forks();
        let guarded = Self(descriptor);
        if let Some((word, bit)) = guarded.flag() {
            word.fetch_or(bit, SeqCst);
        }
        guarded
    }

    fn flag(&self) -> Option<(&'static AtomicU64, u64)> {
        let number = self.as_raw_fd() as usize;
        Some((GUARDED.get(number / 64)?, 1 << (number % 64)))
    }
}

impl<T: AsFd> Drop for CloseOnFork<T> {
    fn drop(&mut self) {
        if let Some((word, bit)) = self.flag() {
            word.fetch_and(!bit, SeqCst);
        }
    }
}

impl<T: AsFd> Deref for CloseOnFork<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsFd> AsFd for CloseOnFork<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl<T: AsFd> AsRawFd for CloseOnFork<T> {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

macro_rules! registrable {
    ($($owner:ty),*) => {$(
        impl CloseOnFork<$owner> {
            /// Registers it with the current tokio runtime.
            pub fn register(self) -> io::Result<AsyncFd<Self>> {
                // SAFETY: this type owns its descriptor and gives no way to close or replace it through `&self`.
                // Only a fork changes it, and no runtime runs there.
                unsafe { AsyncFd::register(self) }.map_err(|error| error.into_parts().1)
            }
        }
    )*};
}

registrable!(socket2::Socket, OwnedFd);
