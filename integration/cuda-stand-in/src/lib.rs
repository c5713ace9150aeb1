//! A stand-in for NVIDIA's driver library, with two imaginary GPUs.
//!
//! It takes the strictest reading of the driver's documentation, so that code which cuts a corner
//! fails here every time, and not on a GPU now and then:
//!
//! - Device pointers point at inaccessible pages. The host crashes if it follows one.
//! - Calls need `cuInit` and, where the driver does, a current context. Nothing works in a forked
//!   child.
//! - Work on a stream happens only when something waits for it, and an event's first query says
//!   "not ready" unless something has.
//! - Small allocations are not page-aligned, and dmabuf exports must be. Managed and stream-ordered
//!   memory can be neither exported nor shared.
//! - A call that is unsafe during graph capture spoils the capture.
//! - What the documentation calls undefined aborts the process, such as freeing memory that another
//!   process has mapped.
//!
//! It runs no kernels and has no DMA, so it says nothing of speed or of GPUDirect.
//!
//! The crate builds twice: as the shared library, and as the Rust library through which tests load
//! and steer it ([`StandIn`]). `CUDA_STAND_IN_FAIL=cuIpcOpenMemHandle_v2,cuMemHostRegister_v2`
//! makes the named calls fail from the start.

#![allow(unsafe_code)]

mod control;
mod driver;

pub use control::StandIn;
