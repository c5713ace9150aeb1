#![allow(unsafe_code)]

use std::{
    io::Read,
    os::unix::net::UnixStream,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    thread,
};

use actix_mesh_runtime::{
    Aborted, CloseOnFork, ForkGuarded, Forked, Op, PerProcess, SharedThread, Start, ThreadPool,
};

use crate::ops::Stop;

/// Runs `check` in a forked child, and fails if it panics there.
fn in_a_fork(check: impl FnOnce()) {
    // SAFETY: the child takes no lock that another thread may hold, and ends without unwinding.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let has_failed = catch_unwind(AssertUnwindSafe(check)).is_err();
        // SAFETY: it ends the child.
        unsafe { libc::_exit(has_failed.into()) };
    }

    let mut status = -1;
    // SAFETY: it writes one integer.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    assert_eq!(status, 0, "the check failed in the fork");
}

#[test]
fn a_fork_can_neither_reach_nor_drop_a_guarded_value() {
    let value = Arc::new(7);
    let mut guarded = Some(ForkGuarded::new(value.clone()));

    in_a_fork(|| {
        let inherited = guarded.take().unwrap();
        assert_eq!(inherited.get(), Err(Forked));
        drop(inherited);
        assert_eq!(Arc::strong_count(&value), 2);
        assert_eq!(ForkGuarded::new(8).get(), Ok(&8));
    });

    assert_eq!(guarded.as_ref().unwrap().get(), Ok(&value));
    drop(guarded);
    assert_eq!(Arc::strong_count(&value), 1);
}

#[test]
fn a_fork_starts_with_no_value_of_its_own() {
    static VALUE: PerProcess<u8> = PerProcess::new();
    assert_eq!(*VALUE.get_or_init(|| 1), 1);

    in_a_fork(|| {
        assert_eq!(VALUE.get(), None);
        assert_eq!(*VALUE.get_or_init(|| 2), 2);
    });

    assert_eq!(*VALUE.get_or_init(|| 3), 1);
}

#[test]
fn a_fork_does_not_wait_for_a_thread_that_was_reading_a_value() {
    static VALUE: PerProcess<u8> = PerProcess::new();
    VALUE.set(1);
    let reader = thread::spawn(|| while VALUE.get().is_some() {});

    for _ in 0..50 {
        in_a_fork(|| {
            // SAFETY: it only sets a timer, whose signal ends a child that hangs.
            unsafe { libc::alarm(10) };
            assert_eq!(VALUE.get(), None);
        });
    }

    assert_eq!(VALUE.take(), Some(&1));
    reader.join().unwrap();
}

#[test]
fn a_fork_gets_errors_from_threads_and_ops_and_does_not_hang() {
    let pool = ThreadPool::start("test", 1).unwrap();
    let shared = SharedThread::start("test").unwrap();
    let stop = Stop::default();
    let token = stop.token.clone();
    let until_cancelled = token.clone().cancelled_owned();
    let op = Op::start(pool.handle().unwrap(), Start::Inline, stop, until_cancelled);

    in_a_fork(|| {
        assert_eq!(pool.handle().err(), Some(Forked));
        assert_eq!(shared.run(|| ()), Err(Forked));
        op.cancel();
        assert!(!token.is_cancelled());
        assert_eq!(op.wait(), Err(Aborted::Forked(Forked)));
    });

    op.cancel();
    assert_eq!(op.wait(), Ok(()));
}

#[test]
fn a_fork_does_not_drop_what_cancels_an_op() {
    let pool = ThreadPool::start("test", 1).unwrap();
    let stop = Stop::default();
    let held = stop.held.clone();
    let mut op = Some(Op::start(
        pool.handle().unwrap(),
        Start::Inline,
        stop,
        async {},
    ));

    in_a_fork(|| {
        drop(op.take());
        assert_eq!(Arc::strong_count(&held), 2);
    });

    drop(op);
    assert_eq!(Arc::strong_count(&held), 1);
}

#[test]
fn a_fork_does_not_keep_a_guarded_socket() {
    let (socket, _other_end) = UnixStream::pair().unwrap();
    socket.set_nonblocking(true).unwrap();
    let socket = CloseOnFork::new(socket);

    // The socket has nothing to read yet, while /dev/null is at its end.
    in_a_fork(|| {
        let mut file = std::fs::File::from(std::os::fd::OwnedFd::from(socket.try_clone().unwrap()));
        assert_eq!(file.read(&mut [0]).unwrap(), 0);
    });

    let error = (&*socket).read(&mut [0]).unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::WouldBlock);
}
