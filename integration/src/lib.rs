//! What the multi-process tests and the benchmark share: an actor that owns memory on request, and
//! a rig around it.
#![allow(missing_docs)]

pub mod data;
mod messages;
pub mod net;
pub mod other_build;
pub mod owner;
pub mod process;
pub mod rig;
pub mod weights;

/// Makes `cargo test` run the Rust code in the manual.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../README.md")]
    mod readme {}
    #[doc = include_str!("../../docs/mesh.md")]
    mod mesh {}
    #[doc = include_str!("../../docs/buffers.md")]
    mod buffers {}
    #[doc = include_str!("../../docs/getting-started.md")]
    mod getting_started {}
    #[doc = include_str!("../../docs/weight-sync.md")]
    mod weight_sync {}
    #[doc = include_str!("../../docs/separate-programs.md")]
    mod separate_programs {}
    #[doc = include_str!("../../docs/collectives.md")]
    mod collectives {}
    #[doc = include_str!("../../docs/gpu.md")]
    mod gpu {}
    #[doc = include_str!("../../docs/watching.md")]
    mod watching {}
    #[doc = include_str!("../../docs/plugins.md")]
    mod plugins {}
    #[doc = include_str!("../../docs/metrics.md")]
    mod metrics {}
}
