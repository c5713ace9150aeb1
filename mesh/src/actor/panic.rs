//! Learns the message and place of panics, including those that tokio catches.
//!
//! A caught panic's payload has no place, and that of an async handler never reaches us at all. So
//! a panic hook notes each thread's latest panic, where it can be looked up afterwards.

use std::{
    any::Any,
    cell::RefCell,
    panic::{self, AssertUnwindSafe, Location},
    sync::Once,
    thread,
};

use actix_mesh_runtime::panic_message;

use crate::Panic;

/// A longer message is cut, since it is sent to every caller that it fails.
const MAX_MESSAGE: usize = 16 << 10;

/// One thread's panics.
struct History {
    count: u64,
    latest: Option<Panic>,
}

thread_local! {
    static HISTORY: RefCell<History> = const { RefCell::new(History { count: 0, latest: None }) };
}

fn describe(payload: &dyn Any, location: Option<&Location<'_>>) -> Panic {
    let text = panic_message(payload);
    let message = text[..text.floor_char_boundary(MAX_MESSAGE)].to_owned();

    let location = match location {
        Some(location) => location.to_string(),
        None => "an unknown place".to_owned(),
    };
    Panic { message, location }
}

/// Adds to the process's panic hook, which goes on doing what it did.
pub(super) fn install_hook() {
    static INSTALL: Once = Once::new();

    INSTALL.call_once(|| {
        let previous = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            record(describe(info.payload(), info.location()));
            previous(info);
        }));
    });
}

fn record(panic: Panic) {
    // This fails on a thread that is ending, and has dropped its history.
    let _ = HISTORY.try_with(|history| {
        let mut history = history.borrow_mut();
        history.count += 1;
        history.latest = Some(panic);
    });
}

/// A point in one thread's history of panics.
#[derive(Clone, Copy)]
pub(super) struct Mark(u64);

impl Mark {
    const START: Self = Self(0);

    pub fn now() -> Self {
        Self(HISTORY.with_borrow(|history| history.count))
    }

    /// This thread's latest panic, if it came after the mark.
    pub fn panic_since(self) -> Option<Panic> {
        let look = |history: &RefCell<History>| {
            let history = history.borrow();
            if history.count > self.0 {
                history.latest.clone()
            } else {
                None
            }
        };
        HISTORY.try_with(look).ok()?
    }
}

/// The panic that this thread is unwinding from.
pub(super) fn in_progress() -> Option<Panic> {
    if !thread::panicking() {
        return None;
    }

    let latest = Mark::START.panic_since();
    Some(latest.unwrap_or_else(|| describe(&(), None)))
}

/// Describes what `catch_unwind` caught on this thread.
pub(super) fn caught(payload: Box<dyn Any + Send>) -> Panic {
    let bare = describe(&*payload, None);

    // The hook may have missed it: `resume_unwind` calls none, and a program may set its own.
    match Mark::START.panic_since() {
        Some(latest) if latest.message == bare.message => latest,
        _ => bare,
    }
}

pub(super) fn catch<T>(run: impl FnOnce() -> T) -> Result<T, Panic> {
    panic::catch_unwind(AssertUnwindSafe(run)).map_err(caught)
}
