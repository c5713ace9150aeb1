//! What a connection knows of its path, and how it treats that.
//!
//! BBR paces each connection with timers, to keep a network's queues short. A connection that stays
//! on its host crosses no network, and the timers only slow it. So where BBR is the host's default,
//! such a connection takes Reno, which every kernel has and allows. All others keep the default.
//!
//! A socket that has begun to pace never stops, so the choice is made before it connects. A
//! listener therefore has Reno, and gives the default back to each connection from another host.
//!
//! A system that refuses any of this is only slower, so errors are ignored.
#![allow(unsafe_code)]

use std::{net::IpAddr, os::fd::AsRawFd, time::Duration};

use socket2::Socket;

use super::address::{route_to, stays_on_host};

const UNPACED: &[u8] = b"reno";

/// The name of a congestion control.
pub(super) struct HostDefault(Vec<u8>);

/// Has a socket go unpaced. If that is a change, it gives what the socket had.
pub(super) fn stop_pacing(socket: &Socket) -> Option<HostDefault> {
    let default = socket.tcp_congestion().ok()?;
    if !default.starts_with(b"bbr") {
        return None;
    }

    socket.set_tcp_congestion(UNPACED).ok()?;
    Some(HostDefault(default))
}

/// For a socket that is about to connect to `peer`.
pub(super) fn before_dialling(socket: &Socket, peer: IpAddr) {
    if route_to(peer).is_ok_and(|ours| stays_on_host(ours, peer)) {
        stop_pacing(socket);
    }
}

impl HostDefault {
    /// For a socket from a listener that has stopped pacing. One whose route has a congestion
    /// control of its own keeps that.
    pub fn restore_if_remote(&self, accepted: &Socket, peer: IpAddr) {
        let ours = accepted.local_addr().ok().and_then(|ours| ours.as_socket());
        let is_local = ours.is_some_and(|ours| stays_on_host(ours.ip(), peer));
        let is_inherited = accepted
            .tcp_congestion()
            .is_ok_and(|name| name.starts_with(UNPACED));

        if !is_local && is_inherited {
            let _ = accepted.set_tcp_congestion(&self.0);
        }
    }
}

/// The shortest round trip that the kernel has lately seen on a connection.
pub(crate) fn round_trip(socket: &Socket) -> Option<Duration> {
    // Linux's `struct tcp_info` only ever grows. This is where it has `tcpi_min_rtt`, in words.
    const MIN_RTT: usize = 37;

    let mut info = [u32::MAX; MIN_RTT + 1];
    let mut len = size_of_val(&info) as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes, which is the size of `info`.
    let result = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            info.as_mut_ptr().cast(),
            &mut len,
        )
    };

    let micros = info[MIN_RTT];
    (result == 0 && micros != u32::MAX).then(|| Duration::from_micros(micros.into()))
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpListener, TcpStream};

    use super::*;

    fn connected() -> (Socket, TcpStream) {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let dialled = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        (listener.accept().unwrap().0.into(), dialled)
    }

    #[test]
    fn only_a_connection_from_another_host_gets_the_default_back() {
        let (accepted, _dialled) = connected();
        let original = accepted.tcp_congestion().unwrap();
        let default = HostDefault(original.clone());
        accepted.set_tcp_congestion(UNPACED).unwrap();

        default.restore_if_remote(&accepted, Ipv4Addr::LOCALHOST.into());
        assert!(accepted.tcp_congestion().unwrap().starts_with(UNPACED));

        default.restore_if_remote(&accepted, Ipv4Addr::new(203, 0, 113, 1).into());
        assert_eq!(accepted.tcp_congestion().unwrap(), original);
    }

    #[test]
    fn a_connection_has_a_round_trip_from_its_handshake_on() {
        let unconnected = Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
        assert_eq!(round_trip(&unconnected), None);

        let (_accepted, dialled) = connected();
        assert!(round_trip(&dialled.into()).is_some());
    }
}
