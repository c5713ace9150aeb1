//! The runtime's promises, through its public API.

mod forks;
mod ops;
mod threads;
