//! Tensors by key, and weight sync from trainers to generators, on [`actix_rdma`].
//!
//! A [`Store`] keeps copies of tensors in the mesh's memory. A [`Publisher`] offers a trainer's
//! weights on a [`Feed`], and each [`Subscriber`] pulls whole versions of them into tensors that it
//! already has, however either side is sharded. A [`Checkpoint`] is a safetensors file.
//!
//! ```
//! use actix_mesh::Proc;
//! use actix_rdma::Rdma;
//! use actix_tensor_store::{Dtype, Feed, Publisher, StateDict, Subscriber, Tensor};
//!
//! # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
//! let builder = Proc::builder().secret("shared").plugin(Rdma::default());
//! let trainer = builder.clone().start().await?;
//! let generator = builder.start().await?;
//!
//! let weight = Tensor::from_bytes(&Rdma::of(&trainer)?, Dtype::U8, &[2, 2], &[1, 2, 3, 4])?;
//! let model = StateDict::from([("w".into(), weight.clone())]);
//! let feed = Feed::start(&trainer, "policy").await?; // a small serde value, for any message
//! let publisher = Publisher::builder(&feed).start(&trainer, &model).await?;
//!
//! // This generator holds only the second column.
//! let column = Tensor::alloc(&Rdma::of(&generator)?, Dtype::U8, &[2, 1])?;
//! let column = column.shard_of(&[2, 2], &[0, 1])?;
//! let tensors = StateDict::from([("w".into(), column.clone())]);
//! let subscriber = Subscriber::builder(&feed).start(&generator, &tensors).await?;
//!
//! let update = publisher.update()?;
//! weight.modify(|bytes| bytes.iter_mut().for_each(|byte| *byte *= 10))?;
//! update.commit().await?;
//!
//! assert_eq!(subscriber.pull().await?.version(), 1);
//! assert_eq!(column.to_vec()?, [20, 40]);
//! # Ok(()) }
//! ```

// The features. `keyed` and `sync` each open with their protocol.
mod files;
mod keyed;
mod sync;

// How they describe and move bytes.
mod cast;
mod geometry;
mod tensor;
mod transfer;

// How they run their work.
mod deadline;
mod home;
mod observe;
mod owned_actor;
mod progress;
mod spares;
mod worker;

// What all of them use.
mod device;
mod error;
mod id;
mod rank;
mod status;

pub use actix_mesh_dtype::Dtype;
pub use half::{bf16, f16};

pub use self::{
    error::{Error, MissingName},
    files::Checkpoint,
    keyed::{Get, Store, StoreId, Value, Volume, copy_for_put},
    progress::Progress,
    status::{
        FeedStatus, MemberStatus, PublisherStatus, PullStatus, Status, SubscriberStatus,
        VolumeUsage,
    },
    sync::{
        Element, Feed, Fetched, Follower, Hold, Model, PreparedPublisher, Publisher,
        PublisherBuilder, Pull, Pulled, Reserved, Subscriber, SubscriberBuilder, TensorInfo,
        Update, match_names, plain_names,
    },
    tensor::{StateDict, Tensor, copy_of, name_of, shard_key},
};

/// For `integration/fuzz` alone.
#[cfg(fuzzing)]
pub mod fuzzing {
    pub use crate::sync::fuzzing::deltas;
}
