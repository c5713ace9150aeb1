//! One thread: bare, with a tokio runtime, or with an actix system.

use std::{cell::Cell, io, thread};

use actix::System;
use tokio::runtime::{Builder, Handle, Runtime};

/// Starts a named thread that nobody joins.
pub fn spawn_thread(name: &str, main: impl FnOnce() + Send + 'static) -> io::Result<()> {
    // Names come from users, and std panics on a NUL in one.
    let name = name.replace('\0', "");
    thread::Builder::new().name(name).spawn(main)?;
    Ok(())
}

/// Runs a future on this thread, in a tokio runtime of its own. Tasks that it spawned have been
/// dropped, with their sockets, by the time this returns.
pub fn block_on<F: Future>(future: F) -> io::Result<F::Output> {
    Ok(single_threaded()?.block_on(future))
}

/// Starts a named thread with an actix system, which lasts until the future of `main` has ended.
pub fn spawn_system<F: Future<Output = ()>>(
    name: &str,
    main: impl FnOnce() -> F + Send + 'static,
) -> io::Result<()> {
    spawn_system_with_handle(name, main)?;
    Ok(())
}

pub(super) fn spawn_system_with_handle<F: Future<Output = ()>>(
    name: &str,
    main: impl FnOnce() -> F + Send + 'static,
) -> io::Result<Handle> {
    // The runtime is built here, so that the caller learns of a failure.
    let runtime = single_threaded()?;
    let handle = runtime.handle().clone();
    let runtime = Unstarted(Cell::new(Some(runtime)));

    spawn_thread(name, move || {
        let system = System::with_tokio_rt(|| runtime.take());
        system.block_on(async { main().await });
    })?;
    Ok(handle)
}

fn single_threaded() -> io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}

/// A runtime on its way to its thread. If that can't start, the runtime is dropped by the caller,
/// who may be in another runtime, where tokio's own destructor would panic.
struct Unstarted(Cell<Option<Runtime>>);

impl Unstarted {
    fn take(&self) -> Runtime {
        self.0.take().expect("actix asks for its runtime once")
    }
}

impl Drop for Unstarted {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}
