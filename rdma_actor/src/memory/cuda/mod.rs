//! GPU memory, through a CUDA driver that is loaded only when it is needed.

mod allocation;
mod buffer;
mod context;
mod device;
mod driver;
mod error;
mod export;
mod probe;
mod region;
#[cfg(feature = "cudarc-019")]
mod slices;
mod stream;

pub(super) use self::allocation::Allocation;
pub use self::{
    buffer::DeviceBuffer,
    error::CudaError,
    probe::{DriverInfo, GpuInfo, probe},
    stream::Stream,
};
