//! Works out where a job's ranks meet.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    thread,
    time::Duration,
};

use actix_mesh_runtime::{Deadline, spawn_thread};
use tokio::sync::oneshot;

use super::environment::Launcher;
use crate::{Error, JoinError, ProcId, SettingError, net::Endpoint};

/// The pause between tries to reach rank 0.
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// The pause between tries to resolve its name.
const RESOLVE_PAUSE: Duration = Duration::from_millis(500);

/// Where a job's ranks meet, and by when.
#[derive(Clone, Copy)]
pub(crate) struct Rendezvous {
    /// Rank 0's address, as this host resolves it.
    pub address: SocketAddr,
    /// Whether ranks may be on other hosts.
    pub across_hosts: bool,
    pub deadline: Deadline,
}

/// Whether an id is that of a rank that has no proc yet, since it is still learning its own
/// address.
pub(super) fn is_provisional(id: ProcId) -> bool {
    id.address().port() == 0
}

impl Rendezvous {
    /// For a proc that no launcher started.
    pub fn none() -> Self {
        Self {
            address: (Ipv4Addr::LOCALHOST, 0).into(),
            across_hosts: false,
            deadline: Deadline::after(Duration::ZERO),
        }
    }

    /// The rendezvous that was `given`, or else the one that follows from the launcher's variables.
    pub fn endpoint(
        launcher: &Launcher,
        given: Option<Endpoint>,
    ) -> Result<Endpoint, SettingError> {
        let mut endpoint = match given {
            Some(endpoint) => endpoint,
            None => default_host(launcher)?,
        };
        endpoint.port.get_or_insert(launcher.port);
        Ok(endpoint)
    }

    /// Resolves the endpoint, and starts the time that the ranks have to meet.
    pub async fn locate(
        launcher: &Launcher,
        endpoint: &Endpoint,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let address = resolve(endpoint.clone(), timeout).await?;

        // A loopback address means one host only if the user or the launcher says so.
        let is_known_to_be_local = address.ip().is_loopback() && launcher.one_host == Some(true);

        Ok(Self {
            address,
            across_hosts: !endpoint.is_loopback_by_name() && !is_known_to_be_local,
            deadline: Deadline::after(timeout),
        })
    }

    /// Whether this is rank 0's host, and its name doesn't tell the address at which other hosts
    /// reach it.
    pub fn hides_own_address(&self) -> bool {
        self.across_hosts && self.address.ip().is_loopback()
    }

    /// Where rank 0 listens.
    pub fn address_to_bind(&self) -> SocketAddr {
        SocketAddr::new(self.host_to_bind(), self.address.port())
    }

    /// Loopback for a job on one host, and else every interface.
    pub fn host_to_bind(&self) -> IpAddr {
        match self.address.ip() {
            loopback if !self.across_hosts => loopback,
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        }
    }
}

/// Rank 0's host, as far as the launcher tells.
fn default_host(launcher: &Launcher) -> Result<Endpoint, SettingError> {
    match (&launcher.first_host, launcher.one_host) {
        (_, Some(true)) | (None, None) => Ok(Endpoint {
            host: "127.0.0.1".into(),
            port: None,
        }),
        (Some(host), _) => Endpoint::parse("MASTER_ADDR", host),
        (None, Some(false)) => {
            let expected =
                "rank 0's host, since this job spans hosts and its launcher doesn't name one";
            Err(SettingError::new("ACTIX_MESH_RENDEZVOUS", "", expected))
        }
    }
}

/// Keeps trying, because Kubernetes publishes a pod's name only once the pod runs.
async fn resolve(endpoint: Endpoint, timeout: Duration) -> Result<SocketAddr, Error> {
    let address = endpoint.to_string();
    let deadline = Deadline::after(timeout);

    // The resolver blocks, and the caller may be on any executor, so this takes a thread.
    let (report, resolved) = oneshot::channel();
    let keep_resolving = move || {
        let mut result = endpoint.resolve();
        while result.is_err() && !deadline.has_passed() && !report.is_closed() {
            thread::sleep(RESOLVE_PAUSE);
            result = endpoint.resolve();
        }
        let _ = report.send(result);
    };
    spawn_thread("mesh-resolve", keep_resolving).map_err(Error::io("start a thread"))?;

    let reason = match resolved.await {
        Ok(Ok(resolved)) => return Ok(resolved),
        Ok(Err(error)) => error.to_string(),
        Err(thread_ended) => thread_ended.to_string(),
    };
    Err(JoinError::NoRankZero { address, reason }.into())
}
