//! Tensors by key.
//!
//! A client exposes what it puts. The controller has a volume read it into fresh memory, and only then points the key
//! there. Stored bytes never change, and a get holds a lease on those that it reads.

mod catalog;
mod client;
mod controller;
mod get;
mod order;
mod pairing;
mod protocol;
mod put;
mod replicas;
mod space;
mod value;
mod volume;

pub use self::{
    client::{Store, StoreId},
    protocol::VolumeUsage,
    value::{Get, Value},
    volume::Volume,
};
