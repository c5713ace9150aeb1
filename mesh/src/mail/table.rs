//! A proc's mailboxes, by name.

use std::sync::Arc;

use parking_lot::RwLock;
use rustc_hash::FxHashMap;

use super::{Inbox, Interface, Reports};
use crate::{ActorId, Cause, Error, Fault, ProcId, limits::MAX_NAME, recent::Recent};

#[derive(Default)]
struct Table {
    open: FxHashMap<Arc<str>, Arc<Inbox>>,
    ended: Recent<Arc<str>, Cause>,
    closed: bool,
    last_number: u64,
}

pub(crate) struct Mailboxes {
    proc: ProcId,
    table: Arc<RwLock<Table>>,
    pub reports: Arc<Reports>,
}

impl Mailboxes {
    pub fn new(proc: ProcId) -> Self {
        Self {
            proc,
            table: Arc::default(),
            reports: Reports::new(),
        }
    }

    pub fn open(&self, name: &str, interface: Interface) -> Result<Arc<Inbox>, Error> {
        let mut table = self.table.write();
        let reason = match name.len() {
            _ if table.closed => "the proc has stopped",
            _ if table.open.contains_key(name) => {
                "a running actor has that name; stop it, or pick another"
            }
            1..=MAX_NAME => {
                let id = ActorId::new(self.proc, name);
                let (key, all) = (id.name.clone(), Arc::downgrade(&self.table));
                let on_end = move |cause: &Cause| {
                    if let Some(all) = all.upgrade() {
                        let mut all = all.write();
                        all.open.remove(&key);
                        all.ended.insert(key.clone(), cause.clone());
                    }
                };
                let inbox = Arc::new(Inbox::new(
                    id,
                    interface,
                    self.reports.clone(),
                    Box::new(on_end),
                ));
                table.open.insert(inbox.id.name.clone(), inbox.clone());
                return Ok(inbox);
            }
            _ => "a name takes 1 to 1024 bytes",
        };
        Err(Error::Name {
            name: name.to_owned(),
            reason: reason.to_owned(),
        })
    }

    /// A number for a name that has never been used here.
    pub fn fresh_number(&self) -> u64 {
        let mut table = self.table.write();
        table.last_number += 1;
        table.last_number
    }

    pub fn find(&self, name: &str) -> Result<Arc<Inbox>, Fault> {
        let table = self.table.read();
        table
            .open
            .get(name)
            .cloned()
            .ok_or_else(|| match table.ended.get(name) {
                Some(cause) => Fault::Ended(cause.clone()),
                None if table.closed => Fault::Ended(Cause::ShutDown),
                None => Fault::NoSuchActor,
            })
    }

    pub fn all(&self) -> Vec<Arc<Inbox>> {
        self.table.read().open.values().cloned().collect()
    }

    /// Ends every mailbox, and opens no more.
    pub fn close(&self) {
        self.table.write().closed = true;
        self.all()
            .iter()
            .for_each(|inbox| inbox.end(Cause::ShutDown));
    }
}
