//! The shared library's side: the driver's entry points, over one locked state.
//!
//! Each module imports only from those before it:
//!
//! | Module | Has |
//! |---|---|
//! | [`abi`] | result codes and output parameters |
//! | [`device`] | the devices, and each thread's current context |
//! | [`pages`] | the shared file in which the bytes of allocations really are |
//! | [`memory`] | the allocations |
//! | [`work`] | streams, events and graph capture |
//! | [`state`] | all of that behind one lock, and the checks that come before each call |
//! | [`entry`] | the exported functions |

mod abi;
mod device;
mod entry;
mod memory;
mod pages;
mod state;
mod work;
