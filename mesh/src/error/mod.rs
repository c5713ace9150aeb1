//! What can go wrong, and why things end.

mod cause;
mod send;
mod setup;

pub(crate) use self::send::Failure;
pub use self::{
    cause::{Cause, Panic, Rejection},
    send::{Fault, SendError, Undelivered},
    setup::{BoxError, Error, JoinError, ShapeError},
};
