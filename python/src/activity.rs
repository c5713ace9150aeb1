//! What each Python actor is doing, kept where it can be read without the GIL.

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Instant,
};

use actix_mesh::status::{ActorStatus, Call};
use actix_mesh_runtime::PerProcess;
use parking_lot::Mutex;
use slab::Slab;

/// The calls of one actor that a status names.
const LISTED_CALLS: usize = 16;

/// By name. Only the process's own proc hosts actors.
static ACTORS: PerProcess<Mutex<HashMap<Arc<str>, Weak<Activity>>>> = PerProcess::new();

pub(crate) struct Activity {
    pub name: Arc<str>,
    /// What `threading.get_ident()` gives on the actor's thread.
    pub thread: u64,
    /// A call has left the mesh's mailbox, and Python has yet to take it.
    has_next: AtomicBool,
    /// Each running endpoint's name and start.
    calls: Mutex<Slab<(Arc<str>, Instant)>>,
}

impl Activity {
    /// For the actor that is about to run on this thread.
    pub fn new(name: &str) -> Arc<Self> {
        // SAFETY: it has no preconditions.
        #[allow(unsafe_code)]
        let thread = unsafe { libc::pthread_self() };

        Arc::new(Self {
            name: name.into(),
            thread,
            has_next: AtomicBool::new(false),
            calls: Mutex::default(),
        })
    }

    /// Makes it the actor of its name, for as long as it lasts.
    pub fn register(self: &Arc<Self>) {
        let mut actors = ACTORS.get_or_init(Mutex::default).lock();
        actors.retain(|_, actor| actor.strong_count() > 0);
        actors.insert(self.name.clone(), Arc::downgrade(self));
    }

    pub fn named(name: &str) -> Option<Arc<Self>> {
        ACTORS.get()?.lock().get(name)?.upgrade()
    }

    pub fn all() -> Vec<Arc<Self>> {
        let Some(actors) = ACTORS.get() else {
            return Vec::new();
        };
        actors.lock().values().filter_map(Weak::upgrade).collect()
    }

    pub fn note_next_call(&self) {
        self.has_next.store(true, Relaxed);
    }

    /// Counts `endpoint` as running, until the result is dropped.
    pub fn begin(self: &Arc<Self>, endpoint: Arc<str>) -> RunningCall {
        self.has_next.store(false, Relaxed);
        let key = self.calls.lock().insert((endpoint, Instant::now()));

        RunningCall {
            activity: self.clone(),
            key,
        }
    }

    pub fn describe(&self, actor: &mut ActorStatus) {
        let mut calls = Vec::from_iter(self.calls.lock().iter().map(|(_, call)| call.clone()));
        calls.sort_by_key(|(_, start)| *start);

        actor.waiting += usize::from(self.has_next.load(Relaxed));
        actor.running = calls.len();
        actor.calls = Vec::from_iter(calls.iter().take(LISTED_CALLS).map(|(name, start)| Call {
            endpoint: name.to_string(),
            elapsed: start.elapsed(),
        }));
    }
}

pub(crate) struct RunningCall {
    activity: Arc<Activity>,
    key: usize,
}

impl Drop for RunningCall {
    fn drop(&mut self) {
        self.activity.calls.lock().remove(self.key);
    }
}
