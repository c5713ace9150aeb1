//! Where a proc listens if separate programs meet at a server's address.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use crate::{
    Error,
    net::{self, Endpoint},
    settings,
};

const STORE: &str = "ACTIX_MESH_STORE";
const EVERY_INTERFACE: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);
const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

/// The proc at whose address programs meet.
#[derive(Clone)]
pub(super) enum Server {
    This(String),
    Other(String),
}

impl Server {
    /// The one that the program gave, or else that of the environment.
    pub fn find(given: Option<&Self>) -> Result<Option<Self>, Error> {
        match (given, settings::text(STORE)) {
            (Some(given), _) => Ok(Some(given.clone())),
            (None, Some(text)) => Ok(Some(Self::Other(net::parse_address(STORE, &text)?))),
            (None, None) => Ok(None),
        }
    }

    /// The address, unless the server is this proc.
    pub fn into_other(self) -> Option<String> {
        match self {
            Self::This(_) => None,
            Self::Other(address) => Some(address),
        }
    }

    /// The address to listen on. Without a secret of the user's, peers can only be on this host.
    pub fn address_to_bind(&self, has_secret: bool) -> Result<SocketAddr, Error> {
        let (Self::This(text) | Self::Other(text)) = self;
        let text = settings::tidy(text).unwrap_or_default();
        let endpoint = Endpoint::parse_with_port("the address", text)?;

        let resolved = endpoint.resolve();
        let is_hidden = |address: SocketAddr| {
            has_secret && address.ip().is_loopback() && !endpoint.is_loopback_by_name()
        };

        if let Self::This(_) = self {
            let mut address = resolved.map_err(Error::io(format!("resolve {endpoint}")))?;
            if is_hidden(address) {
                address.set_ip(EVERY_INTERFACE);
            }
            return Ok(address);
        }

        let host = match resolved {
            Ok(server) if is_hidden(server) => EVERY_INTERFACE,
            Ok(server) if !has_secret && net::is_own(server.ip()) => LOOPBACK,
            Ok(server) => net::route_to(server.ip()).unwrap_or(EVERY_INTERFACE),
            // Kubernetes publishes some names only once their pod runs.
            Err(_) if has_secret => EVERY_INTERFACE,
            Err(error) => return Err(Error::io(format!("resolve {endpoint}"))(error)),
        };
        Ok(SocketAddr::new(host, 0))
    }
}
