//! An actor that holds a model, and publishes, pulls, puts or gets it as it is told.

use std::{
    cell::{Ref, RefCell},
    rc::Rc,
    time::Duration,
};

use actix::prelude::*;
use actix_mesh::{BoxError, Place, Proc, Spawnable, remote};
use actix_rdma::{Rdma, Stats};
use actix_tensor_store::{
    Error, Feed, Publisher, PublisherBuilder, Pulled, StateDict, Store, StoreId, Subscriber,
};
use serde::{Deserialize, Serialize};

use super::{Model, checksums, perturb, set_step};
use crate::process::{PATIENCE, Process};

pub struct Member(Rc<State>);

struct State {
    proc: Proc,
    tensors: StateDict,
    publisher: RefCell<Option<Rc<Publisher>>>,
    subscriber: RefCell<Option<Subscriber>>,
}

impl State {
    fn publisher(&self) -> Rc<Publisher> {
        self.publisher
            .borrow()
            .clone()
            .expect("it was told to publish")
    }

    fn subscriber(&self) -> Ref<'_, Subscriber> {
        Ref::map(self.subscriber.borrow(), |subscriber| {
            subscriber.as_ref().expect("it was told to subscribe")
        })
    }
}

impl Actor for Member {
    type Context = Context<Self>;
}

impl Spawnable for Member {
    /// The model, and the step that it starts at.
    type Args = (Model, u64);

    async fn build((model, step): Self::Args, place: Place) -> Result<Self, BoxError> {
        let proc = place.proc().clone();
        let tensors = model.at(&Rdma::of(&proc)?, step);

        Ok(Self(Rc::new(State {
            proc,
            tensors,
            publisher: RefCell::default(),
            subscriber: RefCell::default(),
        })))
    }
}

/// How a publisher serves its versions.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Mode {
    Direct,
    Snapshots,
    Deltas,
}

impl Mode {
    pub fn apply(self, builder: PublisherBuilder) -> PublisherBuilder {
        match self {
            Self::Direct => builder.direct(),
            Self::Snapshots => builder,
            Self::Deltas => builder.deltas(true),
        }
    }
}

/// What an update does to the tensors.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Change {
    Nothing,
    /// They get the contents of the step that has the new version's number.
    Step,
    /// About this many elements in 100 change.
    Percent(u32),
}

crate::messages::messages! { Member:
    /// The first version is numbered `step`.
    Publish { feed: Feed, mode: Mode, rank: usize, ranks: usize, step: u64 } -> Result<(), Error>
    = |Member(this)| {
        let this = this.clone();
        let builder = mode.apply(Publisher::builder(&feed)).rank(rank, ranks).first_version(step);

        Response::fut(async move {
            let publisher = builder.start(&this.proc, &this.tensors).await?;
            this.publisher.replace(Some(Rc::new(publisher)));
            Ok(())
        })
    };

    /// Commits `times` updates with no pause, and gives the last version.
    Train { change: Change, times: u64 } -> Result<u64, Error> = |Member(this)| {
        let this = this.clone();
        let publisher = this.publisher();

        Response::fut(async move {
            for _ in 0..times {
                let update = publisher.update()?;
                let step = publisher.version() + 1;

                match change {
                    Change::Nothing => {}
                    Change::Step => set_step(&this.tensors, step),
                    Change::Percent(percent) => perturb(&this.tensors, percent, step),
                }
                update.commit().await?;
            }
            Ok(publisher.version())
        })
    };

    /// With a `relay_patience` it relays; with none it doesn't.
    Subscribe { feed: Feed, relay_patience: Option<Duration> } -> Result<(), Error>
    = |Member(this)| {
        let this = this.clone();
        let builder = Subscriber::builder(&feed)
            .relay(relay_patience.is_some())
            .relay_patience(relay_patience.unwrap_or(PATIENCE));

        Response::fut(async move {
            let subscriber = builder.start(&this.proc, &this.tensors).await?;
            this.subscriber.replace(Some(subscriber));
            Ok(())
        })
    };

    /// Pulls the latest version, or waits for the `next` one.
    Pull { next: bool } -> Result<Pulled, Error> = |Member(this)| {
        let mut pull = this.subscriber().pull().timeout(PATIENCE);
        if next {
            pull = pull.next();
        }
        Response::fut(pull.into_future())
    };

    /// Pins the latest version, and never reads it.
    Reserve {} -> Result<(), Error> = |Member(this)| {
        let pull = this.subscriber().pull().timeout(10 * PATIENCE);
        Response::fut(async move { pull.reserve().await.map(std::mem::forget) })
    };

    /// Changes the tensors behind the back of any publisher or subscriber.
    Overwrite { step: u64 } -> () = |Member(this)| {
        set_step(&this.tensors, step);
        Response::reply(())
    };

    /// Puts the state dict as it is at each of `steps`.
    Put { store: StoreId, key: String, steps: Vec<u64>, rank: usize, ranks: usize }
    -> Result<(), Error> = |Member(this)| {
        let this = this.clone();

        Response::fut(async move {
            let store = Store::connect(&this.proc, &store)?.with_rank(rank, ranks)?;

            for step in steps {
                set_step(&this.tensors, step);
                store.put_state_dict(&key, &this.tensors).await?;
            }
            Ok(())
        })
    };

    /// Starts a volume in this member's proc.
    HostVolume { store: StoreId, limit: Option<usize> } -> Result<(), Error> = |Member(this)| {
        let store = Store::connect(&this.proc, &store);
        Response::fut(async move { store?.add_volume(limit).await })
    };

    Checksums {} -> Vec<u32> = |Member(this)| Response::reply(checksums(&this.tensors));

    Inspect {} -> (Process, Stats) = |Member(this)| {
        let rdma = Rdma::of(&this.proc).expect("it has the plugin");
        Response::reply((Process::current(), rdma.stats()))
    };
}
