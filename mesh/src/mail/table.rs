//! A proc's mailboxes, by name.
//!
//! Every message looks its mailbox up, which takes only the concurrent map. The lock on
//! [`History`] is taken to open or end a mailbox, and to explain a name that is not found. It comes
//! after a mailbox's own lock, and before the map's.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use dashmap::DashMap;
use parking_lot::Mutex;
use rustc_hash::FxBuildHasher;

use super::{inbox::Inbox, interface::Interface, reports::Reports};
use crate::{ActorId, Cause, Error, Fault, ProcId, limits::MAX_NAME, recent::Recent};

#[derive(Default)]
struct Table {
    /// It changes only while `history` is locked.
    open: DashMap<Arc<str>, Arc<Inbox>, FxBuildHasher>,
    history: Mutex<History>,
}

/// Why names are not in the table.
#[derive(Default)]
struct History {
    ended: Recent<Arc<str>, Cause>,
    /// The proc has stopped, so no mailbox may open.
    is_closed: bool,
}

impl Table {
    /// Frees the name of a mailbox that has ended.
    fn retire(&self, name: &Arc<str>, cause: &Cause) {
        let mut history = self.history.lock();
        history.ended.insert(name.clone(), cause.clone());
        self.open.remove(name);
    }
}

pub(crate) struct Mailboxes {
    proc: ProcId,
    table: Arc<Table>,
    last_number: AtomicU64,
    pub reports: Arc<Reports>,
}

impl Mailboxes {
    pub fn new(proc: ProcId) -> Self {
        Self {
            proc,
            table: Arc::default(),
            last_number: AtomicU64::new(0),
            reports: Arc::new(Reports::new()),
        }
    }

    /// Opens a mailbox, which keeps its name until it ends.
    pub fn open(&self, name: &str, interface: Interface) -> Result<Arc<Inbox>, Error> {
        let refuse = |reason: &str| Error::Name {
            name: name.to_owned(),
            reason: reason.to_owned(),
        };

        let history = self.table.history.lock();
        if history.is_closed {
            return Err(refuse("the proc has stopped"));
        }
        if self.table.open.contains_key(name) {
            return Err(refuse(
                "a running actor has that name; stop it, or pick another",
            ));
        }
        if !(1..=MAX_NAME).contains(&name.len()) {
            return Err(refuse("a name takes 1 to 1024 bytes"));
        }

        let table = Arc::downgrade(&self.table);
        let on_end = Box::new(move |id: &ActorId, cause: &Cause| {
            if let Some(table) = table.upgrade() {
                table.retire(&id.name, cause);
            }
        });
        let id = ActorId::new(self.proc, name);
        let inbox = Arc::new(Inbox::new(id, interface, self.reports.clone(), on_end));

        self.table.open.insert(inbox.id.name.clone(), inbox.clone());
        drop(history);
        Ok(inbox)
    }

    /// A number for a name that has never been used here.
    pub fn fresh_number(&self) -> u64 {
        self.last_number.fetch_add(1, Relaxed) + 1
    }

    /// The mailbox that has `name`, or why there is none.
    pub fn find(&self, name: &str) -> Result<Arc<Inbox>, Fault> {
        if let Some(inbox) = self.table.open.get(name) {
            return Ok(inbox.clone());
        }

        let history = self.table.history.lock();
        Err(match history.ended.get(name) {
            Some(cause) => Fault::Ended(cause.clone()),
            None if history.is_closed => Fault::Ended(Cause::ShutDown),
            None => Fault::NoSuchActor,
        })
    }

    pub fn all(&self) -> Vec<Arc<Inbox>> {
        self.table.open.iter().map(|inbox| inbox.clone()).collect()
    }

    /// Ends every mailbox, and opens no more.
    pub fn close(&self) {
        self.table.history.lock().is_closed = true;

        for inbox in self.all() {
            inbox.end(Cause::ShutDown);
        }
    }
}
