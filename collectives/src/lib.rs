//! Tagged send and receive, and collectives, among the procs of an [`actix_mesh`].
//!
//! Procs join a [`Group`]. Small payloads travel in messages, and large ones are read straight from the sender's memory
//! by whichever transport of [`actix_rdma`] is fastest.
//!
//! ```
//! use actix_collectives::{Array, Group, Reduction};
//! use actix_mesh::{BoxError, Proc, ProcId};
//!
//! async fn rank(proc: &Proc, procs: &[ProcId]) -> Result<Vec<f32>, BoxError> {
//!     let group = Group::join(proc, procs, "trainers").await?;
//!     let gradients = Array::from_slice(&[group.rank() as f32, 10.0]);
//!     group.all_reduce(&gradients, Reduction::Average).await?;
//!     Ok(gradients.to_vec()?)
//! }
//!
//! # #[actix::main] async fn main() -> Result<(), BoxError> {
//! let builder = Proc::builder().secret("shared").plugin(actix_rdma::Rdma::default());
//! let (a, b) = (builder.clone().start().await?, builder.start().await?);
//! let procs = [a.id(), b.id()];
//! let (on_a, on_b) = tokio::try_join!(rank(&a, &procs), rank(&b, &procs))?;
//! assert_eq!([on_a, on_b], [[0.5, 10.0]; 2]);
//! # Ok(()) }
//! ```

mod array;
mod collective;
mod dtype;
mod error;
mod group;
mod hub;
mod limit;
mod matching;
mod member;
mod payload;
mod reduce;
mod tagged;
mod task;
mod wire;
mod work;

pub use half::{bf16, f16};

#[doc(hidden)]
pub use self::wire::INLINE_LIMIT;
pub use self::{
    array::Array,
    collective::Algorithm,
    dtype::{Dtype, Element},
    error::Error,
    group::{Group, Join},
    matching::Source,
    reduce::Reduction,
    tagged::Received,
    work::Work,
};
