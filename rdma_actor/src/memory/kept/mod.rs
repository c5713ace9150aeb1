//! Keeps the NIC registrations of host memory from one region to the next.
//!
//! A registration names physical pages, and the same addresses may later have others. So one is
//! found again by its address only while the kernel would have told us of that.
//!
//! | File | Its job |
//! |---|---|
//! | `userfaultfd` | Asks the kernel for the events by which memory loses its pages. |
//! | `monitor` | Reads them, on a thread that can't be blocked. |
//! | `table` | Has the kept registrations, and removes those that an event touches. |
//! | `maps` | Finds the mappings around some memory. |
//!
//! # Invariants
//!
//! - An entry is listed, and then its memory is watched, before anything is registered. So any
//!   later change makes it stale.
//! - A run first applies every change that was made before it, and then uses no stale entry.
//! - An entry whose memory can't be watched is not listed, and ends with its region.
//! - Only whole mappings are watched. Watching a part would split one, and `mremap` can't grow what
//!   lies in several.

mod maps;
mod monitor;
mod table;
mod userfaultfd;
#[cfg(test)]
mod with_userfaultfd;

use std::{
    io, mem,
    ops::Range,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    thread,
    time::Instant,
};

use actix_mesh_runtime::PerProcess;
use parking_lot::Mutex;

use self::{
    maps::Source,
    monitor::Monitor,
    table::{Entry, IDLE_LIMIT, Key, Table},
};
use super::{device::Location, region::Region, registrations::attached_to};

/// A fork's mappings are not watched, so it starts afresh.
static WATCHER: PerProcess<OnceLock<Result<&'static Watcher, String>>> = PerProcess::new();

static INVALIDATIONS: AtomicU64 = AtomicU64::new(0);

/// Whether this process can see host memory get other pages, which
/// [`Region::keeping_registrations`] needs. If not, this says why. The first call starts two
/// threads.
pub fn can_watch_pages() -> Result<(), String> {
    Watcher::get_or_start().map(drop).map_err(String::from)
}

/// Has each of these regions use only registrations of the pages that it has now. A transport calls
/// it at the start of each run. It costs one system call if any of them keeps its registrations.
pub(crate) fn revalidate<'a>(regions: impl IntoIterator<Item = &'a Region>) {
    let mut kept = regions.into_iter().filter_map(Region::kept).peekable();
    if kept.peek().is_none() {
        return;
    }
    let Some(watcher) = Watcher::get() else {
        return;
    };

    let is_caught_up = watcher.monitor.catch_up();
    watcher.with_table(|_| ());

    for kept in kept {
        let mut entry = kept.entry.lock();
        if is_caught_up && entry.as_ref().is_some_and(|entry| !entry.is_stale()) {
            continue;
        }

        let found = watcher.table.lock().find(&kept.key, Instant::now());
        if mem::replace(&mut *entry, found.filter(|_| is_caught_up)).is_some() {
            INVALIDATIONS.fetch_add(1, SeqCst);
        }
    }
}

/// How often [`revalidate`] has taken registrations from a region. Others may still hold those, so
/// whoever remembers their keys must forget them when this changes.
pub(crate) fn invalidations() -> u64 {
    INVALIDATIONS.load(SeqCst)
}

/// An allocation's hold on its kept registrations.
pub(super) struct Kept {
    key: Key,
    is_pinned: bool,
    /// `None` until a NIC is to use the memory.
    entry: Mutex<Option<Arc<Entry>>>,
}

impl Kept {
    /// For a whole allocation of host memory that is not empty.
    pub fn new(whole: &Region) -> Self {
        Self {
            key: Key::new(whole.as_ptr().addr(), whole.len(), whole.is_writable()),
            is_pinned: whole.location() == Location::Pinned,
            entry: Mutex::default(),
        }
    }

    fn entry(&self) -> Arc<Entry> {
        self.entry.lock().get_or_insert_with(Entry::new).clone()
    }

    /// See [`Region::attachment`].
    pub fn attachment<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        attached_to(&self.entry().attachments)
    }

    /// See [`Region::watched_attachment`].
    pub fn watched_attachment<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        let entry = self.entry();
        entry.watching.call_once(|| {
            if let Ok(watcher) = Watcher::get_or_start() {
                watcher.keep(self, &entry);
            }
        });
        attached_to(&entry.attachments)
    }
}

/// A process's monitor, and the table that its events go to.
struct Watcher {
    monitor: Monitor,
    table: Mutex<Table>,
}

impl Watcher {
    fn get() -> Option<&'static Self> {
        WATCHER.get()?.get()?.as_ref().ok().copied()
    }

    fn get_or_start() -> Result<&'static Self, &'static str> {
        let started = WATCHER.get_or_init(OnceLock::new).get_or_init(|| {
            Self::start().map_err(|error| {
                let reason = format!("can't use userfaultfd: {error}");
                tracing::info!("{reason}; so foreign memory is registered for each op");
                reason
            })
        });
        started.as_ref().copied().map_err(String::as_str)
    }

    fn start() -> io::Result<&'static Self> {
        let watcher: &Self = Box::leak(Box::new(Self {
            monitor: Monitor::new()?,
            table: Mutex::default(),
        }));

        let releaser = thread::Builder::new()
            .name("rdma-unpin".into())
            .spawn(|| watcher.release_for_ever())?;
        watcher.monitor.start(releaser.thread().clone())?;
        Ok(watcher)
    }

    /// A registration keeps its pages from being freed, so it must not wait for the next op to end.
    fn release_for_ever(&self) {
        let period = IDLE_LIMIT / 4;
        let mut next_expiry = Instant::now() + period;

        loop {
            thread::park_timeout(next_expiry.saturating_duration_since(Instant::now()));

            let now = Instant::now();
            self.with_table(|table| {
                if now >= next_expiry {
                    table.expire(now);
                    next_expiry = now + period;
                }
            });
        }
    }

    /// Visits the table once it has had the log's events, and then drops what has been removed.
    fn with_table<T>(&self, visit: impl FnOnce(&mut Table) -> T) -> T {
        let mut table = self.table.lock();
        while let Some(event) = self.monitor.take() {
            table.apply(event, Instant::now());
        }
        let result = visit(&mut table);

        let removed = table.take_removed();
        drop(table);
        drop(removed);
        result
    }

    fn keep(&self, kept: &Kept, entry: &Arc<Entry>) {
        self.with_table(|table| table.insert(kept.key, entry, Instant::now()));

        if let Err(error) = self.watch(&kept.key.range(), kept.is_pinned) {
            tracing::debug!("a registration ends with its region, since {error}");
            self.with_table(|table| table.withdraw(&kept.key, entry));
        }
    }

    fn watch(&self, range: &Range<usize>, is_pinned: bool) -> io::Result<()> {
        for mapping in maps::around(range)? {
            match mapping.source {
                Source::Private => {}
                // A GPU's driver allocates these, and itself relies on no fork removing the pages.
                Source::SharedAnonymous if is_pinned => {}
                _ => return Err(io::Error::other("another process can replace its pages")),
            }
            if !self.with_table(|table| table.has_room_for(&mapping.pages)) {
                return Err(io::Error::other("too many mappings are watched"));
            }

            self.monitor.watch(&mapping.pages)?;
            self.with_table(|table| table.add_mapping(mapping.pages));
        }
        Ok(())
    }
}
