//! Groups over real procs, sockets and processes.

mod dtypes;
mod failures;
mod membership;
mod processes;
mod properties;
mod reference;
mod tagged;
mod world;
