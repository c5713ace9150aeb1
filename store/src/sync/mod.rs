//! Weight sync: a trainer publishes versions of its model, and generators pull them.
//!
//! A commit copies a rank's tensors into a *snapshot*, which other procs can read one-sidedly. A
//! pull *pins* one version at every rank, so that its snapshots stay, and reads the bytes that it
//! needs straight from them. It then asks each rank whether it still has that version. Messages
//! carry only version numbers, layouts and handles, and a pull never needs the trainer's own
//! thread.
//!
//! # The parties
//!
//! | Party | Where | What it does | File |
//! |---|---|---|---|
//! | `Publisher` | each rank of the trainer | commits versions | `publisher.rs` |
//! | `VersionServer` | an actor beside it | answers pulls for that rank | `server.rs` |
//! | `Subscriber` | each rank of a generator | pulls versions | `subscriber.rs` |
//! | `Relay` | an actor beside it | tells other subscribers what has landed | `relay.rs` |
//! | `Follower` | in place of a subscriber | pulls by itself, into a new `Model` each time | `follower.rs` |
//! | `Hub` | an actor on any proc | knows who is on a `Feed` | `hub.rs` |
//!
//! Publishers and subscribers tell the hub their state in heartbeats (`attendance.rs`), so any
//! party may be replaced at any time.
//!
//! # A commit
//!
//! It waits for no message: the publisher and its server share the rank's snapshot store.
//!
//! 1. `Publisher::update` opens the next version, and `Update::commit` goes on (`update.rs`).
//! 2. The capture (`capture.rs`) asks how many snapshots memory allows (`budget.rs`), and has the
//!    snapshot store give up old ones that no pull has pinned (`snapshot_store.rs`).
//! 3. The tensors are copied into a snapshot (`snapshot.rs`), cast or quantised as the settings say
//!    (`recipe.rs`), and in tiles that suit the subscribers (`demand.rs`). Deltas from the version
//!    before follow, if those are on (`delta.rs`). A *manifest* says what lies where
//!    (`manifest.rs`).
//! 4. The version enters the snapshot store, which pins it for the pulls that were waiting.
//!
//! In *direct mode* there are no snapshots. Pulls read the trainer's own tensors, and an update
//! withdraws the last version as it opens (`direct.rs`).
//!
//! # A pull
//!
//! The first half, `Pull::reserve`, writes nothing, and so can simply be dropped.
//!
//! 1. The pull waits for its subscriber's earlier pull to end (`pull.rs`).
//! 2. Unless it knows the publishers already, it sends the hub `ListPublishers` (`resolver.rs`).
//! 3. It sends every rank's server `Pin`, until all have pinned the same version (`pins.rs`). Each
//!    answer has a handle to that rank's snapshot. If the trainer is away, it asks the hub for
//!    subscribers that hold a version instead (`source.rs`).
//!
//! The second half, `Reserved::read`, waits until no `Hold` is left, and then runs in `attempt.rs`.
//! A *fetch* waits for no hold, and fills a copy, from which an *apply* fills the tensors later
//! (`apply.rs`).
//!
//! 4. If names or layouts are new, it sends every rank `Describe` for its manifest, and plans a
//!    *route*: which bytes of which rank each of its tensors takes (`names.rs`, `route.rs`).
//! 5. It marks its tensors as mixed, and reads by the cheapest way that is open (`landing.rs`):
//!    deltas (`patch.rs`), other subscribers (`relayed.rs`), or the trainer alone. Each
//!    way ends in `transfer/reader.rs`, whose one-sided reads land the bytes.
//! 6. It sends every rank `Confirm`, to ask whether the version was there all along. A rank that
//!    doesn't know yet what such a subscriber takes is told, with `NoteWants`.
//! 7. It drops its pins, which sends every rank `Release`, and marks its tensors as that version.
//!
//! # Invariants
//!
//! - A publisher takes a version out of its snapshot store before it touches that version's
//!   memory. So if every rank still has the version after the read, the read saw nothing else.
//! - A pinned snapshot is never taken away. So `Confirm` is denied only in direct mode, where the
//!   pull starts again, or once the pins have lapsed at the pull's deadline.
//! - Pulls wait for memory, so that commits don't have to, unless there is room for only one
//!   snapshot. A pull queues at one rank at a time, with nothing pinned elsewhere, and reads only
//!   from relays that began before it. So no two pulls wait for each other.
//! - A subscriber's tensors are untouched, hold one whole version, or are known to be mixed.
//! - Once a pull has returned or been dropped, nothing more lands (`worker/write.rs`).

// What both sides know.
mod attendance;
mod delta;
mod feed;
mod manifest;
mod meters;
mod protocol;
mod twins;

// The hub.
mod hub;
mod topic;
mod tree;

// The trainer's side.
mod budget;
mod capture;
mod demand;
mod direct;
mod publisher;
mod recipe;
mod server;
mod snapshot;
mod snapshot_store;
mod update;

// The generator's side, as its users see it.
mod apply;
mod catalog;
mod destination;
mod follower;
mod model;
mod pull;
mod pulled;
mod streams;
mod subscriber;
mod weights;

// How it finds a version and reads it.
mod attempt;
mod landing;
mod names;
mod pace;
mod patch;
mod pins;
mod plan;
mod puller;
mod relay;
mod relayed;
mod request;
mod resolver;
mod route;
mod source;

#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;

pub use self::{
    apply::Fetched,
    catalog::TensorInfo,
    feed::Feed,
    follower::Follower,
    model::{Element, Model},
    names::{match_names, plain_names},
    publisher::{PreparedPublisher, Publisher, PublisherBuilder},
    pull::{Pull, Reserved},
    pulled::Pulled,
    subscriber::{Hold, Subscriber, SubscriberBuilder},
    update::Update,
};
pub(crate) use self::{attendance::Presence, hub::Hub, protocol::GetStatus};
