//! The commands `serve`, which runs a store that separate programs attach to, and `status`, which
//! shows what goes on in a store or in any other mesh.
//!
//! [`run`] is the whole `actix-mesh-store` command, for a program that offers it as one of its own.
//! A [`Query`] gives a program what `status` prints.

mod command;
mod mesh_json;
mod mesh_text;
mod status;
mod store_report;
mod text;

pub use self::{
    command::run,
    status::{Query, Report, Target},
};
