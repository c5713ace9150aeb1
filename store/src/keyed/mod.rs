//! Tensors by key.
//!
//! One actor knows where every key's bytes are, and others hold them. A put has the bytes copied
//! into fresh memory, and only then points the key there. A get asks where they are, and reads them
//! one-sidedly. No tensor's bytes ever travel in a message.
//!
//! # The parties
//!
//! | Party | Where | What it does | File |
//! |---|---|---|---|
//! | `Store` | any proc | is a client: it puts and gets | `store.rs` |
//! | `Controller` | an actor on one proc | maps keys to blobs | `controller.rs` |
//! | `Volume` | an actor on each host | holds *blobs*, each one packed shard | `volume.rs` |
//!
//! # A put
//!
//! 1. The client exposes its tensors, waits for its own earlier calls on the same keys
//!    (`order.rs`), and sends the controller `Put` with their handles (`put.rs`).
//! 2. The controller finds the *round* in which this put meets those of the other ranks, if there
//!    are any (`pairing_table.rs`, `pairing.rs`).
//! 3. It reserves room on volumes, and sends each `Fill` (`placement.rs`). The volume reads the
//!    client's tensors into new blobs (`volume.rs`).
//! 4. When every rank's part is in the round (`round.rs`), it checks that the shards cover each
//!    tensor (`catalog.rs`), and has the volumes compare replicas (`replicas.rs`).
//! 5. It points the keys at the new blobs in one step (`catalog.rs`), and answers all the ranks.
//!
//! # A get
//!
//! 1. The client waits for its own earlier writes to the same keys, and sends the controller
//!    `Lookup` (`get.rs`).
//! 2. The controller answers with each shard's layout and handle (`catalog.rs`), and holds those
//!    blobs for as long as the get's *lease* lasts.
//! 3. The client plans which bytes it needs, and reads them from the volumes (`transfer/`).
//! 4. It sends `EndLease`.
//!
//! # Invariants
//!
//! - A blob never changes. So a get sees the store as it was at its lookup, with no further check.
//! - A blob lives while a key, a round or a lease holds it. Dropping the controller's last
//!   reference gives its room back, and has its volume free it (`account.rs`).
//! - A lease also ends at its call's deadline, or when its client's proc is gone. So no crash holds
//!   memory or blocks a key.
//! - Every put of a rank is counted, however it ends, so it only ever meets the same put of the
//!   other ranks.
//! - Once a get has returned or been dropped, nothing more lands (`worker/write.rs`).

// What clients and the controller both know.
mod protocol;

// The client's side.
mod client;
mod connection;
mod copies;
mod get;
mod numbering;
mod order;
mod put;
mod store;
mod value;

// The controller's side.
mod account;
mod catalog;
mod controller;
mod pairing;
mod pairing_table;
mod placement;
mod replicas;
mod round;

mod volume;

pub use self::{
    copies::copy_for_put,
    store::{Store, StoreId},
    value::{Get, Value},
    volume::Volume,
};
