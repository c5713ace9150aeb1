//! Addresses as users write them, and the choice of the one to announce.

use std::{
    fmt, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket},
};

use socket2::SockAddr;

use crate::{ProcId, SettingError, settings::tidy};

/// Addresses that are set aside for documentation, and so match no route but the default.
const UNROUTED_V4: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 1);
const UNROUTED_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1);

/// A host name or IP address, with or without a port.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Endpoint {
    pub host: String,
    pub port: Option<u16>,
}

impl Endpoint {
    /// Reads `text`. An error names `setting` as the place that it came from.
    pub fn parse(setting: &str, text: &str) -> Result<Self, SettingError> {
        let expected = "a host with an optional port, such as 10.0.0.5, node1:4000 or [::1]:4000";
        Self::split(text).ok_or_else(|| SettingError::new(setting, text, expected))
    }

    /// Likewise, for an address that is to be dialled.
    pub fn parse_with_port(setting: &str, text: &str) -> Result<Self, SettingError> {
        let expected = "a host and a port, such as node1:4000 or [::1]:4000";
        let endpoint = Self::split(text).filter(|endpoint| endpoint.port.is_some());
        endpoint.ok_or_else(|| SettingError::new(setting, text, expected))
    }

    /// Whether it says loopback outright. A host's own name often resolves to loopback there, and
    /// to a real address everywhere else.
    pub fn is_loopback_by_name(&self) -> bool {
        self.host == "localhost" || self.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }

    fn split(text: &str) -> Option<Self> {
        let text = text.trim().to_lowercase();
        let text = text.strip_prefix("tcp://").unwrap_or(&text);
        let text = text.trim_end_matches('/');

        // An IPv6 address has colons of its own.
        let is_only_ipv6 = text.ends_with(']') || text.parse::<Ipv6Addr>().is_ok();
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if !is_only_ipv6 => (host.trim(), Some(port.trim().parse().ok()?)),
            _ => (text, None),
        };

        let host = without_brackets(host).unwrap_or(host);
        if !is_host_name(host) && host.parse::<IpAddr>().is_err() {
            return None;
        }
        Some(Self {
            host: host.to_owned(),
            port,
        })
    }

    /// Asks the resolver, which may block. IPv4 comes first, so that all procs pick alike where a
    /// name has both kinds.
    pub fn resolve(&self) -> io::Result<SocketAddr> {
        let found = (self.host.as_str(), self.port.unwrap_or(0)).to_socket_addrs()?;
        found
            .min_by_key(SocketAddr::is_ipv6)
            .ok_or_else(|| io::Error::other("the name has no address"))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            Some(port) if self.host.contains(':') => write!(f, "[{}]:{port}", self.host),
            Some(port) => write!(f, "{}:{port}", self.host),
            None => f.write_str(&self.host),
        }
    }
}

/// Checks an address as [`Proc::connect`](crate::Proc::connect) takes it, and gives it as
/// `host:port`. An error names `setting` as the place that it came from.
pub fn parse_address(setting: &str, text: &str) -> Result<String, SettingError> {
    let text = tidy(text).unwrap_or_default();
    Ok(Endpoint::parse_with_port(setting, text)?.to_string())
}

fn without_brackets(host: &str) -> Option<&str> {
    host.strip_prefix('[')?.strip_suffix(']')
}

/// A name must have a letter, or a lone port or a mistyped IP address would pass for one.
fn is_host_name(text: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    text.chars().all(is_allowed) && text.chars().any(|c| c.is_ascii_alphabetic())
}

/// A proc's abstract Unix socket. Only its own network namespace can reach it.
pub(crate) fn local_address(proc: ProcId) -> io::Result<SockAddr> {
    let port = proc.address().port();
    SockAddr::unix(format!("\0actix-mesh/{port}/{:016x}", proc.run))
}

/// This host's address on the way to `target`.
pub(crate) fn route_to(target: IpAddr) -> io::Result<IpAddr> {
    let any: IpAddr = match target {
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };

    // Connecting a datagram socket asks the routing table, and sends nothing.
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect((target, 9))?;
    Ok(socket.local_addr()?.ip())
}

/// Whether an interface of this host has the address.
pub(crate) fn is_own(address: IpAddr) -> bool {
    UdpSocket::bind((address, 0)).is_ok()
}

/// Whether a connection between these addresses never leaves this host.
pub(super) fn stays_on_host(ours: IpAddr, theirs: IpAddr) -> bool {
    theirs.to_canonical().is_loopback() || theirs == ours
}

/// The address to announce for a listener. A wildcard becomes this host's address on the way to
/// `towards`, or else on its default route, or else loopback.
pub(crate) fn announced(bound: SocketAddr, towards: Option<IpAddr>) -> SocketAddr {
    if !bound.ip().is_unspecified() {
        return bound;
    }

    let (unrouted, loopback): (IpAddr, IpAddr) = match bound {
        SocketAddr::V4(_) => (UNROUTED_V4.into(), Ipv4Addr::LOCALHOST.into()),
        SocketAddr::V6(_) => (UNROUTED_V6.into(), Ipv6Addr::LOCALHOST.into()),
    };
    let host = route_to(towards.unwrap_or(unrouted)).unwrap_or(loopback);
    SocketAddr::new(host, bound.port())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_becomes_the_address_on_the_way_to_the_peer() {
        for (bound, towards, expected) in [
            ("0.0.0.0:4000", "127.0.0.1", "127.0.0.1:4000"),
            ("[::]:4000", "::1", "[::1]:4000"),
            ("[::]:4000", "127.0.0.1", "127.0.0.1:4000"),
            ("127.0.0.2:4000", "127.0.0.1", "127.0.0.2:4000"),
        ] {
            assert_eq!(
                announced(bound.parse().unwrap(), towards.parse().ok()).to_string(),
                expected
            );
        }
    }

    #[test]
    fn endpoints_read_as_typed() {
        for (text, shown) in [
            (" 10.0.0.5 ", "10.0.0.5"),
            ("Node-1 : 4000", "node-1:4000"),
            ("tcp://node1:4000/", "node1:4000"),
            ("::1", "::1"),
            ("[::1]", "::1"),
            ("[::]:80", "[::]:80"),
        ] {
            assert_eq!(Endpoint::split(text).unwrap().to_string(), shown);
        }
        for bad in [
            "",
            "4000",
            "node:port",
            "node:70000",
            "two words",
            "10.0.0.256",
        ] {
            assert_eq!(Endpoint::split(bad), None, "{bad}");
        }
    }
}
