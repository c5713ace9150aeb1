//! Checkpoints as safetensors files.
//!
//! A load finds the files that its path stands for (`locate.rs`), and reads each (`read.rs`). A
//! save writes one file (`write.rs`).

mod checkpoint;
mod diagnose;
mod format;
mod locate;
mod read;
mod write;

pub use self::checkpoint::Checkpoint;
