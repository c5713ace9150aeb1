//! The commands `serve`, which runs a store that separate programs attach to, and `status`, which
//! shows what goes on in one.
//!
//! [`run`] is the whole `actix-mesh-store` command, for a program that offers it as one of its own.

mod command;
mod report;

pub use self::command::run;
