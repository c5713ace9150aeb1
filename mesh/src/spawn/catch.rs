//! Catches SIGINT and SIGTERM beside any handler of the program's own, and tells whether there is
//! one.
//!
//! tokio can't tell that. Its handler, like ours, calls the one that it replaced, so both run
//! whichever came first.
//!
//! A signal handler may do next to nothing. Ours writes the signal's number to a pipe, and a thread
//! that reads the pipe tells the listeners.
#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_void},
    io::{self, Read},
    mem,
    os::fd::IntoRawFd,
    ptr,
    sync::atomic::{AtomicI32, AtomicUsize, Ordering::SeqCst},
    time::Instant,
};

use actix_mesh_runtime::spawn_thread;
use parking_lot::Mutex;
use tokio::sync::broadcast;

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

const SIGNALS: [c_int; 2] = [libc::SIGINT, libc::SIGTERM];

/// The handler that ours replaced.
struct Replaced {
    handler: AtomicUsize,
    flags: AtomicI32,
}

/// One for each of [`SIGNALS`].
static REPLACED: [Replaced; 2] = [const {
    Replaced {
        handler: AtomicUsize::new(libc::SIG_DFL),
        flags: AtomicI32::new(0),
    }
}; 2];
/// The end of the pipe that the handler writes to.
static PIPE: AtomicI32 = AtomicI32::new(-1);
/// The process that reads the pipe. A fork inherits the handler, but not that thread.
static CATCHING_PROCESS: AtomicI32 = AtomicI32::new(0);
static LAST_CAUGHT: Mutex<Option<Instant>> = Mutex::new(None);

#[derive(Clone, Copy)]
pub(super) struct Caught {
    pub number: c_int,
    /// The program has a handler of its own for it.
    pub is_shared: bool,
}

/// When this process last caught a signal.
pub(super) fn last_caught() -> Option<Instant> {
    *LAST_CAUGHT.lock()
}

fn replaced(signal: c_int) -> &'static Replaced {
    &REPLACED[usize::from(signal == libc::SIGTERM)]
}

fn is_function(handler: usize) -> bool {
    handler != libc::SIG_DFL && handler != libc::SIG_IGN
}

fn action_of(signal: c_int) -> libc::sigaction {
    // SAFETY: all zeros is a valid `sigaction`, and the call only writes to it.
    unsafe {
        let mut action = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action
    }
}

/// Whether the program set a handler of its own, after ours or before it.
fn is_shared(signal: c_int) -> bool {
    let was_replaced = action_of(signal).sa_sigaction != (on_signal as Handler) as usize;
    was_replaced || is_function(replaced(signal).handler.load(SeqCst))
}

extern "C" fn on_signal(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    let handler = replaced(signal).handler.load(SeqCst);
    let takes_info = replaced(signal).flags.load(SeqCst) & libc::SA_SIGINFO != 0;

    // SAFETY: every call here is async-signal-safe. The replaced handler is called with the
    // signature that its flags gave the kernel.
    unsafe {
        // The code that was interrupted may be about to read this.
        let errno = *libc::__errno_location();

        if libc::getpid() == CATCHING_PROCESS.load(SeqCst) {
            libc::write(PIPE.load(SeqCst), [signal as u8].as_ptr().cast(), 1);
        } else if !is_shared(signal) {
            // A fork has no proc to stop, so it takes the signal as it would have.
            libc::signal(signal, handler);
            libc::raise(signal);
        }

        if is_function(handler) && takes_info {
            mem::transmute::<usize, Handler>(handler)(signal, info, context);
        } else if is_function(handler) {
            mem::transmute::<usize, extern "C" fn(c_int)>(handler)(signal);
        }

        *libc::__errno_location() = errno;
    }
}

/// Opens the pipe, and starts the thread that reads it.
fn start_reader() -> io::Result<broadcast::Sender<Caught>> {
    let (reader, writer) = io::pipe()?;
    // The handler must never block.
    rustix::io::ioctl_fionbio(&writer, true)?;

    let listeners = broadcast::Sender::new(4);
    let for_thread = listeners.clone();
    spawn_thread("mesh-signals", move || pass_on(reader, &for_thread))?;

    PIPE.store(writer.into_raw_fd(), SeqCst);
    CATCHING_PROCESS.store(std::process::id() as i32, SeqCst);
    Ok(listeners)
}

fn pass_on(mut pipe: io::PipeReader, listeners: &broadcast::Sender<Caught>) {
    let mut byte = [0];
    while pipe.read_exact(&mut byte).is_ok() {
        *LAST_CAUGHT.lock() = Some(Instant::now());

        let number = byte[0].into();
        let is_shared = is_shared(number);
        let _ = listeners.send(Caught { number, is_shared });
    }
}

fn replace_handlers() {
    for signal in SIGNALS {
        let mut action = action_of(signal);
        replaced(signal).handler.store(action.sa_sigaction, SeqCst);
        replaced(signal).flags.store(action.sa_flags, SeqCst);

        action.sa_sigaction = (on_signal as Handler) as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
        // SAFETY: the handler has the signature that `SA_SIGINFO` calls for, and is
        // async-signal-safe.
        unsafe { libc::sigaction(signal, &action, ptr::null_mut()) };
    }
}

/// The signals from now on. They are caught for as long as the process runs.
pub(super) fn catch() -> io::Result<broadcast::Receiver<Caught>> {
    static LISTENERS: Mutex<Option<broadcast::Sender<Caught>>> = Mutex::new(None);

    let mut listeners = LISTENERS.lock();
    if let Some(listeners) = &*listeners {
        return Ok(listeners.subscribe());
    }

    // The first listener is there before the handlers are, so it misses nothing.
    let signals = listeners.insert(start_reader()?).subscribe();
    replace_handlers();
    Ok(signals)
}
