//! Weight sync.
//!
//! A commit copies each rank's tensors into a snapshot. A pull pins one version at every rank (`finder`), reads it
//! (`puller`), and then asks each rank whether it still has that version. Only a yes from all makes the bytes good. A
//! pinned snapshot stays, so the answer is no only in direct mode, or once a pull's pins have lapsed.

mod agree;
mod budget;
mod capture;
mod delta;
mod feed;
mod finder;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod manifest;
mod patch;
mod publisher;
mod pulled;
mod puller;
mod relay;
mod route;

mod snapshot;
mod source;
mod subscriber;
mod versions;

pub(crate) use self::feed::Hub;
pub use self::{
    feed::Feed,
    publisher::{PreparedPublisher, Publisher, PublisherBuilder, Update},
    pulled::Pulled,
    subscriber::{Hold, Pull, Reserved, Subscriber, SubscriberBuilder},
};
