//! One process of a job whose parts are separate programs: the store, a rank or a generator.
//!
//! Its work on weights and keys is written as a user would write it. That knows only the store's
//! address, and has no code for reconnecting. The `mail` that checks revivals does reconnect, so it
//! has a second proc: on the first it would mend what the library must mend by itself.

mod generator;
mod keys;
mod mail;
mod model;
pub mod protocol;
mod shared;
mod trainer;

use std::{
    io,
    os::{fd::AsFd, unix::net::UnixStream},
    rc::Rc,
    thread,
};

use actix_mesh::{BoxError, Proc};
use actix_rdma::Rdma;
use actix_tensor_store::Store;
use tokio::sync::mpsc;

use self::{
    mail::Mail,
    protocol::{Event, Order, Role, SETUP, Setup},
    shared::Party,
};

/// If this process was started as a party, plays its role until the run hangs up, and exits.
pub async fn play_if_asked() -> Result<(), BoxError> {
    let Ok(setup) = std::env::var(SETUP) else {
        return Ok(());
    };

    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut orders = listen(socket.try_clone()?);
    let party = start(serde_json::from_str(&setup)?, socket).await?;

    while let Some(order) = orders.recv().await {
        party.spawn(async |party| obey(party, order).await);
    }
    std::process::exit(0)
}

fn listen(socket: UnixStream) -> mpsc::UnboundedReceiver<Order> {
    let (sender, orders) = mpsc::unbounded_channel();
    thread::spawn(move || protocol::receive(socket).try_for_each(|order| sender.send(order)));
    orders
}

/// Takes up the role, which must not need any other party.
async fn start(setup: Setup, socket: UnixStream) -> Result<Rc<Party>, BoxError> {
    let builder = || {
        let builder = Proc::builder().plugin(Rdma::default());
        builder.liveness(setup.liveness).tls(setup.tls)
    };

    let (store, proc) = if setup.role == Role::Store {
        let proc = builder().serve_at(setup.store).start().await?;
        (Store::serve(&proc, None).await?, proc)
    } else {
        let proc = builder().client_of(setup.store).start().await?;
        (Store::of(&proc)?, proc)
    };
    let mail = Mail::new(builder().start().await?);

    let party = Party::new(proc, store, mail, socket, setup.seed);
    party.open_mailbox().await?;
    match setup.role {
        Role::Store => {}
        Role::Rank(rank) => party.start_training(rank, setup.first_step).await?,
        Role::Puller => party.start_pulling().await?,
        Role::Follower => party.start_following().await?,
    }

    party.tell_ids();
    party.record(Event::Started);
    Ok(party)
}

async fn obey(party: &Rc<Party>, order: Order) -> Result<(), BoxError> {
    match &order {
        Order::Commit(step) => return party.commit(*step).await,
        Order::AwaitStep(step) => party.time(&order, party.await_step(*step)).await,
        Order::AwaitMembers { version } => {
            party.time(&order, party.await_members(*version)).await?
        }
        Order::Meet(peers) => party.meet(peers).await,
        Order::AwaitVerdicts(ids) => party.await_verdicts(*ids).await,
        Order::Put(key) => party.put(*key).await?,
        Order::Get { key, limit } => party.get(*key, *limit).await,
    }

    party.tell_ids();
    party.record(Event::Done);
    Ok(())
}
