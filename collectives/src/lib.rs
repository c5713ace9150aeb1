//! Tagged send and receive, and collectives, among the procs of an [`actix_mesh`].
//!
//! Procs join a [`Group`]. Small payloads travel in messages, and large ones are read straight from
//! the sender's memory by whichever transport of [`actix_rdma`] is fastest. The memory may be a
//! GPU's.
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
//! let a = builder.clone().start().await?;
//! let b = builder.start().await?;
//!
//! let procs = [a.id(), b.id()];
//! let (on_a, on_b) = tokio::try_join!(rank(&a, &procs), rank(&b, &procs))?;
//! assert_eq!([on_a, on_b], [[0.5, 10.0]; 2]);
//! # Ok(()) }
//! ```

// From the top down:
//
// - `group` and `work` are the API. Each call starts an op.
// - `collective` and `tagged` are what those ops do, with `outgoing`, `payload` and `local` to
//   move bytes and `reduce` for the arithmetic. `context` is what ends an op early.
// - `member` is one rank's state, in which ops wait for what the other ranks send.
//   It keeps buffers in a `pool`.
// - `dispatcher` hands each packet that reaches a proc to its member. `wire` defines the packets.

mod array;
mod collective;
mod context;
mod dispatcher;
mod element;
mod error;
mod group;
mod idle_memory;
mod local;
mod matching;
mod member;
mod observe;
mod outgoing;
mod payload;
mod pool;
mod reduce;
mod tagged;
mod wire;
mod work;

pub use actix_mesh_dtype::Dtype;
pub use half::{bf16, f16};

pub use self::{
    array::Array,
    collective::Algorithm,
    element::Element,
    error::Error,
    group::{Group, Join},
    matching::Source,
    reduce::Reduction,
    tagged::Received,
    wire::INLINE_LIMIT,
    work::Work,
};
