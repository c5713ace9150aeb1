//! Stands for TLS in a build without it, where a proc that would need it is refused at its start.
#![allow(missing_docs, reason = "there is no value to call these on")]

use std::io;

use socket2::Socket;

use super::side::Side;

pub(super) type ChannelBinding = [u8; 32];

/// A TLS session. This build lacks the `tls` feature, so no connection has one.
#[derive(Debug)]
pub enum Tls {}

impl Tls {
    pub(super) async fn start<S>(_: &mut S, _: Side) -> io::Result<(Self, ChannelBinding)> {
        Err(io::Error::other(
            "actix-mesh is built without its tls feature",
        ))
    }

    pub(super) fn has_emptied_socket(&self) -> bool {
        match *self {}
    }

    pub fn send(
        &mut self,
        _: &Socket,
        _: usize,
        _: impl FnMut(usize, &mut [u8]),
    ) -> io::Result<usize> {
        match *self {}
    }

    pub fn is_flushed(&self) -> bool {
        match *self {}
    }

    pub fn flush(&mut self, _: &Socket) -> io::Result<()> {
        match *self {}
    }

    pub fn receive(&mut self, _: &Socket) -> io::Result<usize> {
        match *self {}
    }

    pub fn decrypt(&mut self, _: usize, _: impl FnMut(usize, &[u8])) -> io::Result<usize> {
        match *self {}
    }
}
