//! Catches SIGINT and SIGTERM beside any handler of the program's own, and tells whether there is one.
//!
//! tokio can't tell that. Its handler, like ours, calls the one that it replaced, so both run whichever came first.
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

use parking_lot::Mutex;
use tokio::sync::broadcast;

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

const SIGNALS: [c_int; 2] = [libc::SIGINT, libc::SIGTERM];

/// For each signal: the handler that ours replaced, and its flags.
static REPLACED: [(AtomicUsize, AtomicI32); 2] =
    [const { (AtomicUsize::new(libc::SIG_DFL), AtomicI32::new(0)) }; 2];
static PIPE: AtomicI32 = AtomicI32::new(-1);
static CATCHING_PROCESS: AtomicI32 = AtomicI32::new(0);

pub(super) static LAST_CAUGHT: Mutex<Option<Instant>> = Mutex::new(None);

#[derive(Clone, Copy)]
pub(super) struct Caught {
    pub number: c_int,
    /// The program has a handler of its own for it.
    pub is_shared: bool,
}

fn replaced(signal: c_int) -> &'static (AtomicUsize, AtomicI32) {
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

fn is_shared(signal: c_int) -> bool {
    let was_replaced = action_of(signal).sa_sigaction != (on_signal as Handler) as usize;
    was_replaced || is_function(replaced(signal).0.load(SeqCst))
}

extern "C" fn on_signal(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    let (handler, flags) = replaced(signal);
    let handler = handler.load(SeqCst);
    // SAFETY: every call here is async-signal-safe. The replaced handler is called with the signature that its flags
    // gave the kernel.
    unsafe {
        let errno = *libc::__errno_location();
        if libc::getpid() == CATCHING_PROCESS.load(SeqCst) {
            libc::write(PIPE.load(SeqCst), [signal as u8].as_ptr().cast(), 1);
        } else if !is_shared(signal) {
            // A fork has no proc to stop, so it takes the signal as it would have.
            libc::signal(signal, handler);
            libc::raise(signal);
        }

        if is_function(handler) && flags.load(SeqCst) & libc::SA_SIGINFO != 0 {
            mem::transmute::<usize, Handler>(handler)(signal, info, context);
        } else if is_function(handler) {
            mem::transmute::<usize, extern "C" fn(c_int)>(handler)(signal);
        }
        *libc::__errno_location() = errno;
    }
}

fn install() -> io::Result<broadcast::Sender<Caught>> {
    let (mut reader, writer) = io::pipe()?;
    rustix::io::ioctl_fionbio(&writer, true)?;
    let listeners = broadcast::Sender::new(4);
    let sender = listeners.clone();
    let pass_on = move || {
        let mut number = [0];
        while reader.read_exact(&mut number).is_ok() {
            let number = number[0].into();
            *LAST_CAUGHT.lock() = Some(Instant::now());
            let is_shared = is_shared(number);
            let _ = sender.send(Caught { number, is_shared });
        }
    };
    std::thread::Builder::new()
        .name("mesh-signals".into())
        .spawn(pass_on)?;
    PIPE.store(writer.into_raw_fd(), SeqCst);
    CATCHING_PROCESS.store(std::process::id() as i32, SeqCst);
    Ok(listeners)
}

fn replace_handlers() {
    for signal in SIGNALS {
        let mut action = action_of(signal);
        replaced(signal).0.store(action.sa_sigaction, SeqCst);
        replaced(signal).1.store(action.sa_flags, SeqCst);
        action.sa_sigaction = (on_signal as Handler) as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
        // SAFETY: the handler has the signature that `SA_SIGINFO` calls for, and is async-signal-safe.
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
    let signals = listeners.insert(install()?).subscribe();
    replace_handlers();
    Ok(signals)
}
