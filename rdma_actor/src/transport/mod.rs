//! The ways for bytes to travel. None knows of another, or of deadlines and retries.
//!
//! # Adding a transport
//!
//! 1. Make a module here with `pub(super) async fn start(context: &Context) -> Started`. What that
//!    gives implements [`Backend`], and its connections implement [`Channel`]. `contract.rs` has
//!    the rules, and `loopback.rs` is the shortest example.
//! 2. Add its line to the list below.
//!
//! That gives it a [`Transport`] variant, its name in settings, counters, failover, staging for
//! device memory, and a trial in `rdma-doctor`. `job` cuts ops into pieces for it, `pool` keeps its
//! connections, and `nic` has the rails, routes and registration cache for an RDMA library.

mod loopback;
mod shm;
pub(crate) mod tcp;
mod verbs;

/// Passes the list of transports to another macro. Each has its variant and its module, whose name
/// is also its name in settings. Their order is the default order of preference.
macro_rules! with_transports {
    ($apply:ident) => {
        $apply! {
            /// A direct copy within one proc.
            Loopback in loopback,
            /// Shared memory, or a cross-process copy, on one host.
            Shm in shm,
            /// One-sided READ and WRITE through libibverbs.
            Verbs in verbs,
            /// TCP connections of its own.
            Tcp in tcp,
        }
    };
}

mod contract;
mod device_copies;
mod fences;
mod job;
mod name;
mod nic;
mod path;
mod pool;

pub(crate) use self::{
    contract::{
        Backend, Capabilities, Channel, Context, INLINE_LIMIT, Op, OpenExposure, Ops, Outcome,
        StartError, Started, TransportError, direction,
    },
    fences::{Fence, Fences},
    job::{Job, Piece},
    nic::whole_pages,
    pool::Pool,
    verbs::{paths_between, ports_of},
};
pub use self::{
    name::Transport,
    path::Path,
    verbs::{DevicePort, Gid, GidKind, PathReport, PortInUse, devices, ibverbs_supported},
};

macro_rules! define_start {
    ($($(#[$doc:meta])* $variant:ident in $module:ident,)*) => {
        /// Starts one transport in the proc of `context`.
        pub(crate) async fn start(transport: Transport, context: &Context) -> Started {
            match transport {
                $(Transport::$variant => $module::start(context).await,)*
            }
        }
    };
}

with_transports!(define_start);
