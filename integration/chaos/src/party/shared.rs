//! A party's state, and the small steps that all its tasks use.

use std::{
    cell::{Cell, OnceCell, RefCell},
    fs,
    os::unix::net::UnixStream,
    panic::AssertUnwindSafe,
    rc::Rc,
    time::Duration,
};

use actix_mesh::{BoxError, Proc};
use actix_tensor_store::{Error, Feed, Store};
use futures_util::FutureExt;
use tokio::{sync::watch, time::sleep};

use super::{
    mail::Mail,
    protocol::{self, Event, Ids, Order, Step},
    trainer::Rank,
};
use crate::history::TICK;

pub(super) struct Party {
    /// The proc for weights and keys.
    pub proc: Proc,
    pub store: Store,
    pub mail: Mail,
    /// Set if it is a rank.
    pub rank: OnceCell<Rank>,
    /// The last whole version, if it is a generator.
    pub held: watch::Sender<Option<Step>>,
    socket: UnixStream,
    random: RefCell<fastrand::Rng>,
    ticks: Cell<u32>,
}

impl Party {
    pub fn new(proc: Proc, store: Store, mail: Mail, socket: UnixStream, seed: u64) -> Rc<Self> {
        let party = Rc::new(Self {
            proc,
            store,
            mail,
            rank: OnceCell::new(),
            held: watch::Sender::new(None),
            socket,
            random: fastrand::Rng::with_seed(seed).into(),
            ticks: Cell::new(0),
        });

        party.spawn(async |party| {
            loop {
                sleep(TICK).await;
                party.ticks.set(party.ticks() + 1);
            }
        });
        party
    }

    /// Runs a task. An error or a panic in it is recorded.
    pub fn spawn(
        self: &Rc<Self>,
        work: impl AsyncFnOnce(&Rc<Self>) -> Result<(), BoxError> + 'static,
    ) {
        let party = self.clone();
        actix::spawn(async move {
            match AssertUnwindSafe(work(&party)).catch_unwind().await {
                Ok(Ok(())) => {}
                Ok(Err(error)) => party.record(Event::Crashed(error.to_string())),
                Err(_) => party.record(Event::Crashed("it panicked".into())),
            }
        });
    }

    /// The event is with the run once this returns, so a kill loses none.
    pub fn record(&self, event: Event) {
        protocol::send(&self.socket, &event);
    }

    pub fn tell_ids(&self) {
        self.record(Event::Named(Ids {
            sync: self.proc.id(),
            mail: self.mail.proc.id(),
        }));
    }

    pub async fn feed(&self) -> Result<Feed, Error> {
        self.store.feed("policy").await
    }

    /// Its own clock, which is slow while it is starved, and stands while it is suspended.
    pub fn ticks(&self) -> u32 {
        self.ticks.get()
    }

    /// Records how long the wait of an order takes.
    pub async fn time<T>(&self, order: &Order, wait: impl Future<Output = T>) -> T {
        let start = self.ticks();
        let starved_before = time_starved();
        let outcome = wait.await;

        self.record(Event::Resumed {
            order: order.clone(),
            ticks: self.ticks() - start,
            starved: time_starved().saturating_sub(starved_before),
        });
        outcome
    }

    /// A random number.
    pub fn pick(&self, below: u64) -> u64 {
        self.random.borrow_mut().u64(..below)
    }

    pub async fn pause(&self, most_milliseconds: u64) {
        sleep(Duration::from_millis(self.pick(most_milliseconds + 1))).await;
    }

    pub async fn await_verdicts(&self, theirs: Ids) {
        for (proc, peer) in [(&self.proc, theirs.sync), (&self.mail.proc, theirs.mail)] {
            // A wait would make a link where there is none.
            if proc.linked_since(peer).is_some() {
                proc.ended(peer).await;
            }
        }
    }
}

/// How long this process's threads have waited for a core, in all.
///
/// Ticks alone show too little of that. The kernel favours a thread that mostly sleeps, so they go
/// on while a handshake on another thread crawls.
fn time_starved() -> Duration {
    let nanoseconds = |task: fs::DirEntry| {
        let schedstat = fs::read_to_string(task.path().join("schedstat")).ok()?;
        schedstat.split(' ').nth(1)?.parse::<u64>().ok()
    };

    let tasks = fs::read_dir("/proc/self/task").into_iter().flatten();
    Duration::from_nanos(tasks.flatten().filter_map(nanoseconds).sum())
}
