//! The warden: a small process beside each spawned proc, which ends what that proc started once it
//! is gone.
//!
//! A proc that is killed can't clean up, and its owner may be killed with it, so this takes a third
//! process. It sleeps on a pipe that only the proc holds open.
//!
//! It knows the proc's descendants by a *mark*: a random value of `RLIMIT_LOCKS`, which Linux hands
//! down to every child and has not enforced since 2.4. Unlike a process group, a parent or an
//! environment variable, that survives `setsid`, a double fork, `env -i` and `setproctitle`.
//! Members of the proc's process group count too.
//!
//! The warden is a bare copy of a process that has threads. So it must take no lock, allocate
//! nothing and never panic.
#![allow(unsafe_code)]

use std::{
    ffi::CStr,
    io::{self, Write},
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd},
    ptr,
    time::Duration,
};

use actix_mesh_runtime::CloseOnFork;
use rustix::{
    fs::{Mode, OFlags, RawDir},
    pipe::{PipeFlags, pipe_with},
    process::{self, Pid, Resource, Rlimit, Signal},
};

use crate::net::random;

const SCAN_EVERY: Duration = Duration::from_millis(20);
/// A second after SIGTERM comes SIGKILL. In that time, trackers such as Python's remove what the
/// others left behind.
const SCANS_PER_SIGNAL: u32 = 50;

/// The processes that one proc started.
struct Descendants {
    /// `None` once the group has been seen empty, since its number may then go to another.
    group: Option<Pid>,
    mark: u64,
}

/// Marks this process and starts its warden, as a child of this process's parent.
///
/// The warden itself writes its id to `parent`, which must reap it even if this process is killed
/// meanwhile.
pub(super) fn start(parent: BorrowedFd<'_>) -> io::Result<()> {
    // The shift keeps the mark clear of the values that mean "no limit".
    let mark = u64::from_le_bytes(random()?) >> 2;
    let descendants = Descendants {
        group: Some(process::getpid()),
        mark,
    };

    // This pipe closes when the proc's process ends.
    let (proc_gone, proc_lives) = pipe_with(PipeFlags::CLOEXEC)?;
    let proc_lives = CloseOnFork::new(proc_lives);
    // And this one once the warden has left the proc's group.
    let (warden_ready, warden_starting) = pipe_with(PipeFlags::CLOEXEC)?;
    let warden_starting = CloseOnFork::new(warden_starting);

    let is_warden = start_sibling()?;
    if is_warden {
        let _ = rustix::io::write(parent, &process::getpid().as_raw_pid().to_le_bytes());
        leave_the_proc();

        drop(proc_lives);
        drop(warden_starting);
        close_all_but(proc_gone.as_raw_fd());

        await_close(&proc_gone);
        descendants.end();
        // SAFETY: `_exit` runs none of the program's code.
        unsafe { libc::_exit(0) }
    }

    std::mem::forget(proc_lives);
    drop(warden_starting);
    await_close(&warden_ready);

    set_mark(Some(mark));
    Ok(())
}

/// Blocks until no process holds the pipe's other end.
fn await_close(pipe: &OwnedFd) {
    let _ = rustix::io::retry_on_intr(|| rustix::io::read(pipe, &mut [0u8]));
}

/// Like `fork`, but for the copy's parent. The copy gets `true`, and has every signal blocked.
fn start_sibling() -> io::Result<bool> {
    let mut all = MaybeUninit::uninit();
    let mut before = MaybeUninit::uninit();
    let flags = libc::c_long::from(libc::CLONE_PARENT | libc::SIGCHLD);

    // SAFETY: each set is written before it is read. With no shared memory and no new stack,
    // `clone` returns twice as `fork` does, and the copy keeps to the rule at the top of this file.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());

        let copy = libc::syscall(libc::SYS_clone, flags, 0usize, 0usize, 0usize, 0usize);
        if copy == 0 {
            return Ok(true);
        }

        let error = io::Error::last_os_error();
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        if copy < 0 {
            return Err(error);
        }
        Ok(false)
    }
}

/// Under a hard limit, which nobody has reason to set, this fails and only the process group is
/// left to go by.
fn set_mark(mark: Option<u64>) {
    let limit = Rlimit {
        current: mark,
        ..process::getrlimit(Resource::Locks)
    };
    let _ = process::setrlimit(Resource::Locks, limit);
}

fn mark_of(process: Pid) -> Option<u64> {
    let mut limit = libc::rlimit64 {
        rlim_cur: 0,
        rlim_max: 0,
    };

    let id = process.as_raw_pid();
    // SAFETY: it sets nothing, and writes only `limit`.
    let status = unsafe { libc::prlimit64(id, libc::RLIMIT_LOCKS, ptr::null(), &mut limit) };
    (status == 0).then_some(limit.rlim_cur)
}

fn group_of(process: Pid) -> Option<Pid> {
    // SAFETY: it takes a number and gives one. That is 0 for the kernel's threads, and -1 for a
    // process that is gone.
    Pid::from_raw(unsafe { libc::getpgid(process.as_raw_pid()) }.max(0))
}

/// The warden must outlive the proc's group, and the descendants of any proc further up.
fn leave_the_proc() {
    let _ = process::setpgid(None, None);
    set_mark(None);
    let _ = rustix::thread::set_name(c"mesh-warden");
}

impl Descendants {
    fn end(mut self) {
        // A process that is suspended acts on SIGTERM only once it continues.
        let any_runs = self.signal(&[Signal::TERM, Signal::CONT]);
        if !any_runs {
            return;
        }

        let all_ended = self.wait_out(&[]);
        if !all_ended {
            self.wait_out(&[Signal::KILL]);
        }
    }

    /// Signals each one. True if any of them still runs.
    fn signal(&mut self, signals: &[Signal]) -> bool {
        let mut any_runs = false;
        let mut group_lives = false;

        for_each_number(c"/proc", |number, _| {
            let Some(id) = Pid::from_raw(number) else {
                return;
            };

            let is_member = self.group.is_some() && group_of(id) == self.group;
            if is_member || mark_of(id) == Some(self.mark) {
                for signal in signals {
                    let _ = process::kill_process(id, *signal);
                }
                any_runs |= is_running(id);
                group_lives |= is_member;
            }
        });

        if !group_lives {
            self.group = None;
        }
        any_runs
    }

    /// Repeats the signals until none runs. False if it gave up.
    fn wait_out(&mut self, signals: &[Signal]) -> bool {
        for _ in 0..SCANS_PER_SIGNAL {
            if !self.signal(signals) {
                return true;
            }
            std::thread::sleep(SCAN_EVERY);
        }
        false
    }
}

/// False for a zombie, which may have nobody to reap it.
fn is_running(process: Pid) -> bool {
    let mut buffer = [0; 512];
    let Some(stat) = read_stat(process, &mut buffer) else {
        return false;
    };

    // After the name come the state and, 17 fields later, the number of threads.
    let after_name = stat.rsplit(|byte| *byte == b')').next().unwrap_or_default();
    let mut fields = after_name.trim_ascii().split(|byte| *byte == b' ');
    let state = fields.next();
    let threads = fields.nth(16);

    // The state is that of the first thread, which may have ended before the others.
    let is_zombie = matches!(state, Some(b"Z" | b"X"));
    let has_no_others = matches!(threads, Some(b"0" | b"1"));
    !(is_zombie && has_no_others)
}

/// The start of the process's `stat` file.
fn read_stat(process: Pid, buffer: &mut [u8]) -> Option<&[u8]> {
    let mut path = [0; 32];
    let _ = write!(&mut path[..], "/proc/{}/stat", process.as_raw_pid());
    let path = CStr::from_bytes_until_nul(&path).ok()?;

    let file = rustix::fs::open(path, OFlags::RDONLY, Mode::empty()).ok()?;
    let len = rustix::io::read(file, &mut *buffer).ok()?;
    buffer.get(..len)
}

/// The proc's sockets and pipes must close with the proc.
fn close_all_but(kept: RawFd) {
    for_each_number(c"/proc/self/fd", |descriptor, folder| {
        if descriptor != kept && descriptor != folder.as_raw_fd() {
            // SAFETY: whatever owns it belongs to the program, which never runs again in this
            // process.
            unsafe { libc::close(descriptor) };
        }
    });
}

/// Visits the entries of a folder whose names are numbers. It passes the open folder too.
fn for_each_number(path: &CStr, mut visit: impl FnMut(i32, BorrowedFd<'_>)) {
    let Ok(folder) = rustix::fs::open(path, OFlags::DIRECTORY, Mode::empty()) else {
        return;
    };

    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut entries = RawDir::new(&folder, &mut buffer);
    while let Some(Ok(entry)) = entries.next() {
        if let Ok(Ok(number)) = entry.file_name().to_str().map(str::parse) {
            visit(number, folder.as_fd());
        }
    }
}
