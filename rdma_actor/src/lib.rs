//! One-sided reads and writes of other actors' memory, as a plugin of [`actix_mesh`].
//!
//! An owner exposes memory and sends its [`Handle`] in a message. Whoever holds the handle reads or
//! writes through its own proc's [`RdmaClient`], by the fastest [`Transport`] that both ends have.
//! The owner's actors take no part.
//!
//! ```
//! use actix_mesh::Proc;
//! use actix_rdma::Rdma;
//!
//! # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
//! let builder = Proc::builder().secret("shared").plugin(Rdma::default());
//! let (trainer, generator) = (builder.clone().start().await?, builder.start().await?);
//!
//! let rdma = Rdma::of(&trainer)?;
//! let mut weights = rdma.expose(rdma.alloc(4)?).await?;
//! let handle = weights.handle(); // a small serde value, for any message
//!
//! let mut next = weights.update().await;
//! next.copy_from_slice(b"v1.0");
//! next.commit();
//!
//! let rdma = Rdma::of(&generator)?;
//! let local = rdma.read(&handle, rdma.alloc(4)?).await?;
//! assert_eq!(&local[..], b"v1.0");
//! # Ok(()) }
//! ```

mod batch;
mod client;
pub mod cuda;
mod engine;
mod error;
mod exposure;
mod fabric;
mod handle;
mod manager;
mod memory;
mod settings;
mod table;
mod transfer;
mod transport;

pub use self::{
    batch::{Batch, BatchFailed, BatchInFlight, BatchRun, Report},
    client::{AtomicOp, RdmaClient},
    engine::{Completion, DeviceCopies, Mapped, Stats, TransportStats},
    error::{Error, ErrorKind, Failed, Reason, ReasonKind},
    exposure::{Exposure, Update},
    handle::{Handle, ParseHandleError},
    manager::{Expose, RdmaManagerActor, Read, Release, Write},
    memory::{
        Buffer, Conversion, Float, HostMemory, Location, Memory, PendingWork, Pitched, Planes,
        Region, Registrations, RowSource, Rows, Strided, can_watch_pages,
    },
    settings::Rdma,
    transfer::{InFlight, MemoryInFlight, Transfer},
    transport::{
        DevicePort, Gid, GidKind, Path, PathReport, PortInUse, Transport, devices,
        ibverbs_supported,
    },
};

/// For `integration/fuzz` alone.
#[cfg(fuzzing)]
pub mod fuzzing {
    pub use crate::transport::tcp::fuzzing::transfers;
}
