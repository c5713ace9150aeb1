//! The kernel's reports that memory has lost its pages.
//!
//! Mappings are registered in write-protect mode and never protected, so no fault ever comes here.
//! What comes are the events of `munmap`, `brk`, `mmap`, `mremap` and `madvise`. Each blocks the
//! thread that caused it until it has been read.
#![allow(unsafe_code)]

use std::{io, mem::MaybeUninit, ops::Range, os::fd::OwnedFd, ptr::null_mut};

use actix_mesh_runtime::CloseOnFork;
use linux_raw_sys::{
    general::{
        UFFD_API, UFFD_EVENT_REMAP, UFFD_EVENT_REMOVE, UFFD_FEATURE_EVENT_REMAP,
        UFFD_FEATURE_EVENT_REMOVE, UFFD_FEATURE_EVENT_UNMAP, UFFD_USER_MODE_ONLY,
        UFFDIO_REGISTER_MODE_WP, uffd_msg, uffdio_api, uffdio_range, uffdio_register,
        uffdio_writeprotect,
    },
    ioctl::{UFFDIO_API, UFFDIO_REGISTER, UFFDIO_WRITEPROTECT},
};
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::Errno,
    ioctl::{Opcode, Updater, ioctl},
    mm::{self, MapFlags, ProtFlags, UserfaultfdFlags},
};

/// Earlier kernels have a flag in place of a count of pending events, so two at once hide each
/// other. And before 5.12, a fork changes which pages are registered with a NIC.
const OLDEST_LINUX: [u32; 2] = [5, 15];

/// Addresses that lose their pages.
pub struct Event {
    pub range: Range<usize>,
    /// Whether they stay mapped, as after `madvise`. Such an event comes *before* the pages go, and
    /// any other comes after.
    pub stays_mapped: bool,
}

/// Something must read it for as long as the process lives.
pub struct Userfaultfd {
    descriptor: CloseOnFork<OwnedFd>,
    /// A registered page that holds nothing and is never unmapped.
    probe: Range<usize>,
}

impl Userfaultfd {
    pub fn open() -> io::Result<Self> {
        let system = rustix::system::uname();
        if version(&system.release().to_string_lossy()) < OLDEST_LINUX {
            return Err(io::Error::other("it takes Linux 5.15"));
        }

        // With this flag, it takes no privilege.
        let user_mode_only = UserfaultfdFlags::from_bits_retain(UFFD_USER_MODE_ONLY);
        let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK | user_mode_only;
        // SAFETY: nothing here changes memory through it, or makes an access fault.
        let descriptor = CloseOnFork::new(unsafe { mm::userfaultfd(flags) }?);

        let events =
            UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP;
        let mut api = uffdio_api {
            api: UFFD_API.into(),
            features: events.into(),
            ioctls: 0,
        };
        // SAFETY: the request takes this type.
        unsafe {
            ioctl(
                &descriptor,
                Updater::<{ UFFDIO_API as Opcode }, _>::new(&mut api),
            )
        }?;

        let len = rustix::param::page_size();
        // SAFETY: a new mapping at an address of the kernel's choice disturbs no other.
        let page =
            unsafe { mm::mmap_anonymous(null_mut(), len, ProtFlags::READ, MapFlags::PRIVATE) }?;

        let opened = Self {
            descriptor,
            probe: page.addr()..page.addr() + len,
        };
        opened.register(&opened.probe)?;
        Ok(opened)
    }

    /// Asks for the events of these pages, until they are unmapped. It fails if another userfaultfd
    /// has any of them.
    pub fn register(&self, pages: &Range<usize>) -> io::Result<()> {
        let mut request = uffdio_register {
            range: kernel_range(pages),
            mode: UFFDIO_REGISTER_MODE_WP.into(),
            ioctls: 0,
        };

        // SAFETY: the request takes this type, and changes no contents.
        unsafe {
            let request = Updater::<{ UFFDIO_REGISTER as Opcode }, _>::new(&mut request);
            Ok(ioctl(&self.descriptor, request)?)
        }
    }

    /// Whether an event is on its way, or has yet to be read.
    ///
    /// The kernel counts an event before it lets go of the address space, and refuses to change
    /// protections until that has been read. So this asks it to unprotect a page.
    pub fn has_pending_events(&self) -> io::Result<bool> {
        let mut request = uffdio_writeprotect {
            range: kernel_range(&self.probe),
            mode: 0,
        };

        // SAFETY: the request takes this type, and the page is ours.
        let answer = unsafe {
            let request = Updater::<{ UFFDIO_WRITEPROTECT as Opcode }, _>::new(&mut request);
            ioctl(&self.descriptor, request)
        };
        match answer {
            Ok(()) => Ok(false),
            Err(Errno::AGAIN) => Ok(true),
            Err(error) => Err(error.into()),
        }
    }

    /// Blocks until there may be an event to read. It allocates nothing.
    pub fn wait(&self) {
        // Whatever ends the wait, a read tells more.
        _ = poll(&mut [PollFd::new(&self.descriptor, PollFlags::IN)], None);
    }

    /// Takes an event if there is one, which lets its thread go on. It allocates nothing.
    pub fn read(&self) -> Result<Option<Event>, Errno> {
        let mut bytes = [0_u8; size_of::<uffd_msg>()];
        match rustix::io::read(&self.descriptor, &mut bytes) {
            Ok(len) if len == bytes.len() => {}
            Ok(_) => return Err(Errno::IO),
            Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
            Err(error) => return Err(error),
        }

        // SAFETY: a message is plain integers, in any of its forms.
        let (kind, moved, removed) = unsafe {
            let message: uffd_msg = std::mem::transmute(bytes);
            (message.event.into(), message.arg.remap, message.arg.remove)
        };
        let range = match kind {
            UFFD_EVENT_REMAP => moved.from..moved.from + moved.len,
            _ => removed.start..removed.end,
        };

        Ok(Some(Event {
            range: range.start as usize..range.end as usize,
            stays_mapped: kind == UFFD_EVENT_REMOVE,
        }))
    }
}

/// Keeps signal handlers off this thread. One that unmapped memory on the thread that reads the
/// events would wait for itself.
pub fn block_signals() {
    let mut all = MaybeUninit::uninit();
    // SAFETY: the set is filled before it is read, and only this thread's mask changes.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), null_mut());
    }
}

fn kernel_range(pages: &Range<usize>) -> uffdio_range {
    uffdio_range {
        start: pages.start as u64,
        len: pages.len() as u64,
    }
}

/// The first two numbers of a kernel's release.
fn version(release: &str) -> [u32; 2] {
    let mut numbers = release.split(|character: char| !character.is_ascii_digit());
    [(); 2].map(|()| numbers.next().and_then(|n| n.parse().ok()).unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_are_compared_by_number() {
        for old in ["4.18.0-553.el8", "5.4.0", "5.14.0-427.el9", "unknown"] {
            assert!(version(old) < OLDEST_LINUX, "{old}");
        }
        for new in ["5.15-rc1", "5.15.0-91-generic", "6.1.0", "10.0"] {
            assert!(version(new) >= OLDEST_LINUX, "{new}");
        }
    }
}
