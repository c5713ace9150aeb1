//! Learns the message and place of panics, including those that tokio catches.

use std::{
    any::Any,
    cell::RefCell,
    panic::{self, AssertUnwindSafe},
    sync::Once,
};

use crate::Panic;

const MAX_MESSAGE: usize = 16 << 10;

thread_local!(static LATEST: RefCell<(u64, Option<Panic>)> = const { RefCell::new((0, None)) });

fn describe(payload: &dyn Any, location: Option<&panic::Location<'_>>) -> Panic {
    let text = payload
        .downcast_ref::<String>()
        .map(String::as_str)
        .or(payload.downcast_ref::<&str>().copied());
    let text = text.unwrap_or("(no message)");
    Panic {
        message: text[..text.floor_char_boundary(MAX_MESSAGE)].to_owned(),
        location: location.map_or_else(|| "an unknown place".to_owned(), ToString::to_string),
    }
}

/// Adds to the process's panic hook, which goes on doing what it did.
pub(super) fn install_hook() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let previous = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            let panic = describe(info.payload(), info.location());
            let _ = LATEST
                .try_with(|latest| latest.replace_with(|(count, _)| (*count + 1, Some(panic))));
            previous(info);
        }));
    });
}

/// A point in one thread's history of panics.
#[derive(Clone, Copy)]
pub(super) struct Mark(u64);

impl Mark {
    pub const START: Self = Self(0);

    pub fn now() -> Self {
        Self(LATEST.with_borrow(|(count, _)| *count))
    }

    /// This thread's latest panic, if it came after the mark.
    pub fn panic_since(self) -> Option<Panic> {
        LATEST
            .try_with(|latest| latest.borrow().clone())
            .ok()
            .filter(|(count, _)| *count > self.0)?
            .1
    }
}

/// The panic that this thread is unwinding from.
pub(super) fn in_progress() -> Option<Panic> {
    std::thread::panicking().then(|| {
        Mark::START
            .panic_since()
            .unwrap_or_else(|| describe(&(), None))
    })
}

pub(super) fn caught(payload: Box<dyn Any + Send>) -> Panic {
    let bare = describe(&*payload, None);
    Mark::START
        .panic_since()
        .filter(|latest| latest.message == bare.message)
        .unwrap_or(bare)
}

pub(super) fn catch<T>(run: impl FnOnce() -> T) -> Result<T, Panic> {
    panic::catch_unwind(AssertUnwindSafe(run)).map_err(caught)
}
