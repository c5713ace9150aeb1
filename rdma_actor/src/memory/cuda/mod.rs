//! GPU memory, through a CUDA driver that is loaded only when it is needed.

mod allocation;
mod buffer;
mod context;
mod copy;
mod driver;
mod error;
mod export;
mod probe;
mod region;
#[cfg(feature = "cudarc-019")]
mod slices;
mod stream;

pub(crate) use self::{
    allocation::Allocation,
    copy::{Pending, copy_each, copy_one, pin},
    export::{Import, IpcHandle},
};
pub use self::{
    buffer::DeviceBuffer,
    error::CudaError,
    probe::{DriverInfo, GpuInfo, probe},
    region::Location,
    stream::Stream,
};
