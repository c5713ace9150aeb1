//! Keeps a forked child from holding its parent's sockets open.
#![allow(unsafe_code)]

use std::{
    io,
    ops::Deref,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd},
};

use tokio::io::unix::AsyncFd;

use super::handler;

/// A descriptor that forked children don't keep: in them it refers to `/dev/null`.
#[derive(Debug)]
pub struct CloseOnFork<T: AsFd>(T);

impl<T: AsFd> CloseOnFork<T> {
    /// Guards `descriptor` until it is dropped.
    pub fn new(descriptor: T) -> Self
    where
        T: Into<OwnedFd>,
    {
        handler::close_in_children(descriptor.as_fd().as_raw_fd());
        Self(descriptor)
    }
}

impl<T: AsFd> Drop for CloseOnFork<T> {
    fn drop(&mut self) {
        handler::leave_alone(self.as_raw_fd());
    }
}

impl<T: AsFd> Deref for CloseOnFork<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsFd> AsFd for CloseOnFork<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl<T: AsFd> AsRawFd for CloseOnFork<T> {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

macro_rules! registrable {
    ($($owner:ty),*) => {$(
        impl CloseOnFork<$owner> {
            /// Registers it with the current tokio runtime.
            pub fn register(self) -> io::Result<AsyncFd<Self>> {
                // SAFETY: this type owns its descriptor and gives no way to close or replace it
                // through `&self`. Only a fork changes it, and no runtime runs there.
                unsafe { AsyncFd::register(self) }.map_err(|error| error.into_parts().1)
            }
        }
    )*};
}

registrable!(socket2::Socket, OwnedFd);
