//! Describes a program's procs, and settles their settings.

mod api;
mod options;

pub use self::api::ProcBuilder;
