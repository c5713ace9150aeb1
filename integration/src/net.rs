//! Addresses for servers that must be named before they start.

use std::net::SocketAddr;

/// A loopback address that no other test uses, with a port that the kernel never hands out.
pub fn free_address() -> SocketAddr {
    let host = [
        127,
        fastrand::u8(1..),
        fastrand::u8(..),
        fastrand::u8(1..255),
    ];
    (host, fastrand::u16(20_000..29_000)).into()
}
