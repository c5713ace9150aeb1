//! Weight sync.
//!
//! A pull pins one version at every rank of the trainer, reads, and then asks each rank whether it still has that
//! version. Only a yes from all makes the bytes good, so a trainer never waits for a subscriber.

mod agree;
mod delta;
mod feed;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod manifest;
mod patch;
mod publisher;
mod puller;
mod relay;
mod route;
mod shelf;
mod snapshot;
mod source;
mod subscriber;

pub(crate) use self::feed::Hub;
pub use self::{
    feed::Feed,
    publisher::{Publisher, PublisherBuilder, Update},
    puller::Pulled,
    subscriber::{Pull, Subscriber, SubscriberBuilder},
};
