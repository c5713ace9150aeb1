//! A proc's one mailbox and thread for all of its groups.

use std::sync::{Arc, Weak};

use actix::{Actor, Context, Handler, System};
use actix_mesh::{ActorId, Proc, ProcId, RemoteAddr, plugin::ProcExt, remote};
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::{
    runtime,
    sync::{OnceCell, oneshot},
};

use crate::{
    Error,
    wire::{Body, Flush, Key, Meet, Packet, Seat},
};

const NAME: &str = "$groups";

/// One proc's part in one group, as the hub sees it.
pub(crate) trait Resident: Send + Sync {
    fn deliver(&self, from: Seat, body: Body);
    /// True if it is forming the group `key`, and was waiting for this rank.
    fn meet(&self, key: &Key, from: Seat) -> bool;
}

#[derive(Default)]
struct Residents {
    by_number: FxHashMap<u64, Weak<dyn Resident>>,
    last_number: u64,
    forming: FxHashSet<Key>,
}

/// The sole right to form a group of one key on this proc. Peers could not tell two such joins apart.
pub(crate) struct Claim {
    hub: Arc<Hub>,
    key: Key,
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.hub.residents.lock().forming.remove(&self.key);
    }
}

pub(crate) struct Mailbox(Arc<Mutex<Residents>>);

impl Mailbox {
    pub fn on(peer: ProcId, from: &Proc) -> RemoteAddr<Self> {
        from.addr(ActorId::new(peer, NAME))
    }
}

impl Actor for Mailbox {
    type Context = Context<Self>;
}

impl Handler<Packet> for Mailbox {
    type Result = ();

    fn handle(&mut self, Packet { to, from, body }: Packet, _: &mut Context<Self>) {
        let resident = self.0.lock().by_number.get(&to).and_then(Weak::upgrade);
        if let Some(resident) = resident {
            resident.deliver(from, body);
        }
    }
}

impl Handler<Meet> for Mailbox {
    type Result = Option<u64>;

    fn handle(&mut self, Meet { key, from }: Meet, _: &mut Context<Self>) -> Option<u64> {
        let mut all: Vec<_> = self
            .0
            .lock()
            .by_number
            .iter()
            .map(|(number, one)| (*number, one.clone()))
            .collect();
        all.sort_unstable_by_key(|(number, _)| *number);
        all.into_iter()
            .find(|(_, one)| one.upgrade().is_some_and(|one| one.meet(&key, from)))
            .map(|(number, _)| number)
    }
}

impl Handler<Flush> for Mailbox {
    type Result = ();

    fn handle(&mut self, _: Flush, _: &mut Context<Self>) {}
}

remote!(Mailbox: Packet, Meet, Flush);

/// Its thread runs until the proc has stopped and the last group is dropped, so every op gets to end.
pub(crate) struct Hub {
    pub runtime: runtime::Handle,
    residents: Arc<Mutex<Residents>>,
    _thread: oneshot::Sender<()>,
}

impl Hub {
    /// Starts it on first use.
    pub async fn of(proc: &Proc) -> Result<Arc<Self>, Error> {
        let cell = proc.insert_extension(Arc::new(OnceCell::<Arc<Self>>::new()));
        let (ready, started) = oneshot::channel();
        let owner = proc.downgrade();
        if let Some(hub) = cell.get() {
            return Ok(hub.clone());
        }
        // The thread does the work, so that a caller that gives up can't leave it half done.
        let serve = move || match runtime::Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => System::with_tokio_rt({
                let runtime = std::cell::Cell::new(Some(runtime));
                move || runtime.take().expect("actix asks once")
            })
            .block_on(async move {
                let (keep, dropped) = oneshot::channel();
                let _ = ready.send(
                    cell.get_or_try_init(|| async { Self::export(&owner, keep) })
                        .await
                        .cloned(),
                );
                drop((cell, owner));
                let _ = dropped.await;
            }),
            Err(error) => drop(ready.send(Err(error.to_string()))),
        };
        let thread = std::thread::Builder::new()
            .name("mesh-groups".into())
            .spawn(serve);
        thread.map_err(|error| Error::join(format!("can't start a thread: {error}")))?;
        started
            .await
            .unwrap_or_else(|_| Err("its thread ended".into()))
            .map_err(Error::join)
    }

    fn export(proc: &Proc, keep: oneshot::Sender<()>) -> Result<Arc<Self>, String> {
        let residents = Arc::<Mutex<Residents>>::default();
        proc.export(NAME, Mailbox(residents.clone()).start())
            .map_err(|error| error.to_string())?;
        Ok(Arc::new(Self {
            runtime: runtime::Handle::current(),
            residents,
            _thread: keep,
        }))
    }

    pub fn claim(self: &Arc<Self>, key: &Key) -> Result<Claim, Error> {
        if self.residents.lock().forming.insert(key.clone()) {
            return Ok(Claim {
                hub: self.clone(),
                key: key.clone(),
            });
        }
        let name = &key.name;
        Err(Error::join(format!(
            "this proc is already joining {name:?} with these procs; wait, or use another name"
        )))
    }

    /// Builds a resident around a number that this proc has never used.
    pub fn admit<R: Resident + 'static>(&self, build: impl FnOnce(u64) -> R) -> Arc<R> {
        let mut residents = self.residents.lock();
        residents.last_number += 1;
        let number = residents.last_number;
        let resident = Arc::new(build(number));
        residents
            .by_number
            .insert(number, Arc::downgrade(&resident) as _);
        resident
    }

    pub fn forget(&self, number: u64) {
        self.residents.lock().by_number.remove(&number);
    }
}
