//! The mesh's promises, over real sockets and processes.

mod delivery;
mod embedding;
mod flow;
mod hosts;
mod intruders;
mod launch;
mod links;
mod meshes;
mod plugins;
mod probe;
mod processes;
mod recipients;
mod revival;
mod status;
mod supervision;
