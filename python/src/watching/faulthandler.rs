//! Reads the stacks of Python's threads without the GIL, and without risk to the process.
//!
//! CPython's `faulthandler` has a signal handler that prints them. It takes no lock and changes no
//! object, but it follows pointers that a running thread may free, and so may crash. Here it runs
//! in a *reader*: a short-lived process that shares this one's memory, as the child of `vfork`
//! does, and has its own signal handlers and descriptors. A bad pointer ends only the reader. No
//! memory is copied, no thread is interrupted, and the program sees neither a signal nor a child.
//!
//! This is meant for threads that stand still, as all do while one keeps the GIL in native code. A
//! reader that ends early leaves the handler marked as running, and it then prints no more stacks.
#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_void},
    fs::File,
    io::{self, Read, Seek},
    mem::{transmute, zeroed},
    os::fd::AsRawFd,
    ptr,
    sync::OnceLock,
};

use actix_mesh::status::Frame;
use actix_mesh_runtime::PerProcess;
use parking_lot::Mutex;
use pyo3::prelude::*;
use rustix::fs::{MemfdFlags, memfd_create};

const READER_STACK: usize = 256 << 10;
/// The reader is ended after so many seconds.
const READER_LIMIT: u32 = 2;
/// The signals that a bad pointer or that limit can bring.
const FATAL: [c_int; 6] = [
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGILL,
    libc::SIGFPE,
    libc::SIGABRT,
    libc::SIGALRM,
];

/// Or why there is none.
static HANDLER: OnceLock<Result<Handler, &str>> = OnceLock::new();
/// The handler prints nothing while another call of it runs.
static READING: PerProcess<Mutex<()>> = PerProcess::new();

/// A function that prints every thread's stack on descriptor 2, if it is given that number.
#[derive(Clone, Copy)]
struct Handler {
    function: extern "C" fn(c_int),
    signal: c_int,
}

pub(super) fn prepare(py: Python<'_>) -> PyResult<()> {
    // That of 3.10 changes reference counts, which would corrupt those of a thread that runs.
    let handler = if py.version_info() < (3, 11) {
        Err("reading them without it is safe only from Python 3.11")
    } else {
        find_handler(py)?.ok_or("the program handles the signal that this needs")
    };

    let _already_set = HANDLER.set(handler);
    Ok(())
}

/// `faulthandler` tells the handler's address only by installing it for a signal, which then gets
/// its own action back.
fn find_handler(py: Python<'_>) -> PyResult<Option<Handler>> {
    let register = py.import("faulthandler")?.getattr("register")?;
    // Programs that use real-time signals count up from the first.
    let signal = libc::SIGRTMAX() - 7;

    // SAFETY: both actions are valid, and the one that is set is the one that the signal had.
    let installed = unsafe {
        let mut before: libc::sigaction = zeroed();
        let mut installed: libc::sigaction = zeroed();
        libc::sigaction(signal, ptr::null(), &mut before);
        if before.sa_sigaction != libc::SIG_DFL {
            return Ok(None);
        }

        register.call1((signal, libc::STDERR_FILENO, true))?;
        libc::sigaction(signal, &before, &mut installed);
        installed
    };

    if installed.sa_sigaction == libc::SIG_DFL || installed.sa_flags & libc::SA_SIGINFO != 0 {
        return Ok(None);
    }
    // SAFETY: without SA_SIGINFO, that is a handler's type.
    let function = unsafe { transmute::<usize, extern "C" fn(c_int)>(installed.sa_sigaction) };
    Ok(Some(Handler { function, signal }))
}

/// Each thread's id and frames, with the most recent call last. It blocks while the reader runs.
pub(super) fn dump() -> io::Result<Vec<(u64, Vec<Frame>)>> {
    let handler = HANDLER.get().expect("importing the module has set it");
    let handler = handler.map_err(io::Error::other)?;
    let mut output = File::from(memfd_create("stacks", MemfdFlags::CLOEXEC)?);

    let reading = READING.get_or_init(Mutex::default).lock();
    run_reader(&Task {
        handler,
        output: output.as_raw_fd(),
    })?;
    drop(reading);

    let mut text = String::new();
    output.rewind()?;
    output.read_to_string(&mut text)?;

    let threads = parse(&text);
    if threads.is_empty() {
        return Err(io::Error::other(
            "they changed while they were read, now or earlier",
        ));
    }
    Ok(threads)
}

struct Task {
    handler: Handler,
    output: c_int,
}

fn run_reader(task: &Task) -> io::Result<()> {
    let mut stack = vec![0_u128; READER_STACK / size_of::<u128>()];
    let top = stack.as_mut_ptr_range().end;
    let task = ptr::from_ref(task).cast_mut();

    // SAFETY: CLONE_VFORK holds this thread until the reader has ended. So the stack and the task
    // outlive it, and it has this thread's thread-local storage to itself. It starts with every
    // signal blocked, and so never runs a handler of the program's. With no signal among the flags,
    // its end sends none, and only a wait with __WCLONE sees it.
    unsafe {
        let mut all: libc::sigset_t = zeroed();
        let mut before: libc::sigset_t = zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);

        let flags = libc::CLONE_VM | libc::CLONE_VFORK;
        let outcome = match libc::clone(read, top.cast(), flags, task.cast()) {
            -1 => Err(io::Error::last_os_error()),
            reader => {
                libc::waitpid(reader, ptr::null_mut(), libc::__WCLONE);
                Ok(())
            }
        };

        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        outcome
    }
}

/// The reader's whole program. It must take no lock and allocate nothing.
extern "C" fn read(task: *mut c_void) -> c_int {
    // A core dump would end every process that shares the memory, before Linux 5.16.
    extern "C" fn give_up(_: c_int) {
        // SAFETY: it is async-signal-safe, and ends only the reader.
        unsafe { libc::_exit(1) }
    }

    // SAFETY: `run_reader` passes a live task. The calls are async-signal-safe, and change only the
    // reader's own handlers, mask, timer and descriptors.
    unsafe {
        let Task { handler, output } = *task.cast::<Task>();

        let mut action: libc::sigaction = zeroed();
        let mut fatal: libc::sigset_t = zeroed();
        action.sa_sigaction = give_up as *const () as usize;
        for signal in FATAL {
            libc::sigaction(signal, &action, ptr::null_mut());
            libc::sigaddset(&mut fatal, signal);
        }
        libc::sigprocmask(libc::SIG_UNBLOCK, &fatal, ptr::null_mut());
        libc::alarm(READER_LIMIT);

        if libc::dup2(output, libc::STDERR_FILENO) >= 0 {
            (handler.function)(handler.signal);
        }
    }
    0
}

/// Reads lines such as `Thread 0x00007f01 (most recent call first):`, each followed by its frames.
fn parse(text: &str) -> Vec<(u64, Vec<Frame>)> {
    let mut threads: Vec<(u64, Vec<Frame>)> = Vec::new();

    for line in text.lines() {
        if let Some(thread) = parse_thread(line) {
            threads.push((thread, Vec::new()));
        } else if let Some(frame) = parse_frame(line)
            && let Some((_, frames)) = threads.last_mut()
        {
            frames.insert(0, frame);
        }
    }
    threads
}

fn parse_thread(line: &str) -> Option<u64> {
    let (id, _) = line.strip_prefix("Thread 0x")?.split_once(' ')?;
    u64::from_str_radix(id, 16).ok()
}

/// Reads `  File "train.py", line 7 in step`.
fn parse_frame(line: &str) -> Option<Frame> {
    let (file, rest) = line.strip_prefix("  File \"")?.rsplit_once("\", line ")?;
    let (number, function) = rest.split_once(" in ")?;

    Some(Frame {
        file: file.to_owned(),
        line: number.parse().unwrap_or(0),
        function: function.to_owned(),
        source: String::new(),
    })
}
