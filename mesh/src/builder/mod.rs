//! Describes a program's procs, and settles their settings.

mod api;
mod options;
mod server;

pub use self::api::ProcBuilder;
