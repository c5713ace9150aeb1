//! Settles a proc's settings. What the program gave wins, then the environment, then the default.

use std::{net::SocketAddr, time::Duration};

use super::server::Server;
use crate::{
    Error, SettingError,
    boot::{Command, Config},
    launch::{self, Launcher, Rendezvous},
    net::{self, Endpoint, Secret, TlsPolicy},
    settings::{self, parse_duration, setting},
};

const ANNOUNCE: &str = "ACTIX_MESH_ANNOUNCE";
const TLS: &str = "ACTIX_MESH_TLS";

const DEFAULT_LIVENESS: Duration = Duration::from_secs(30);
const DEFAULT_START_TIMEOUT: Duration = Duration::from_secs(300);
const DEFAULT_STOP_TIMEOUT: Duration = Duration::from_secs(5);

const SHORTEST_LIMIT: Duration = Duration::from_millis(100);
/// Ten years: long enough to mean "never", and short enough to multiply and to add to a clock.
const LONGEST_LIMIT: Duration = Duration::from_secs(3650 * 24 * 60 * 60);

/// The settings that the program gave to its builder.
#[derive(Clone, Default)]
pub(super) struct Options {
    pub secret: Option<Secret>,
    pub uses_user_secret: bool,
    pub server: Option<Server>,
    pub bind: Option<String>,
    pub announce: Option<String>,
    pub rendezvous: Option<String>,
    pub tls: Option<bool>,
    pub liveness: Option<Duration>,
    pub start_timeout: Option<Duration>,
    pub stop_timeout: Option<Duration>,
    pub command: Option<Command>,
    pub stop_on_signals: bool,
    pub launcher_pid: Option<u32>,
}

impl Options {
    pub fn rendezvous(&self) -> Result<Option<Endpoint>, SettingError> {
        endpoint("ACTIX_MESH_RENDEZVOUS", &self.rendezvous)
    }

    pub fn start_timeout(&self) -> Result<Duration, SettingError> {
        limit(
            "ACTIX_MESH_START_TIMEOUT",
            self.start_timeout,
            DEFAULT_START_TIMEOUT,
        )
    }

    pub fn resolve(
        &self,
        launcher: Option<&Launcher>,
        rendezvous: &Rendezvous,
    ) -> Result<Config, Error> {
        let start_timeout = self.start_timeout()?;

        let server = Server::find(self.server.as_ref())?;
        let bind = self.bind(server.as_ref(), rendezvous)?;
        let announce = self.announce(bind, rendezvous)?;

        let secret = match self.given_secret() {
            Some(secret) => secret,
            None if rendezvous.across_hosts || !bind.ip().is_loopback() => {
                return Err(Error::NoSecret(bind));
            }
            // Separate programs on one host have no other way to agree on one.
            None if launcher.is_some() || server.is_some() => Secret::of_user()?,
            None if self.uses_user_secret
                && let Ok(secret) = Secret::of_user() =>
            {
                secret
            }
            None => Secret::random().map_err(Error::io("get random numbers"))?,
        };

        let launcher_pid = launch::launcher_pid().or(self.launcher_pid);
        Ok(Config {
            secret,
            bind,
            announce,
            server: server.and_then(Server::into_other),
            tls: self.tls_policy(bind)?,
            liveness: limit("ACTIX_MESH_LIVENESS", self.liveness, DEFAULT_LIVENESS)?,
            start_timeout,
            stop_timeout: limit(
                "ACTIX_MESH_STOP_TIMEOUT",
                self.stop_timeout,
                DEFAULT_STOP_TIMEOUT,
            )?,
            device: launcher.and_then(|launcher| launcher.local_rank),
            remote_owner: None,
            launcher_pid: launcher_pid.unwrap_or_else(std::process::id),
            spawned_at: None,
            stop_on_signals: self.stop_on_signals,
            command: self.command.clone().unwrap_or_else(Command::current),
        })
    }

    /// Like [`Self::resolve`], for a launcher's rank, which may have to ask others for its address.
    pub async fn resolve_for_rank(
        &self,
        launcher: &Launcher,
        rendezvous: Rendezvous,
    ) -> Result<Config, Error> {
        let mut config = self.resolve(Some(launcher), &rendezvous)?;

        let must_ask = rendezvous.hides_own_address()
            && config.bind.ip().is_unspecified()
            && endpoint(ANNOUNCE, &self.announce)?.is_none();
        if must_ask
            && let Some(own) = launch::learn_own_address(launcher, rendezvous, &config).await?
        {
            config.announce.set_ip(own);
        }
        Ok(config)
    }

    fn bind(&self, server: Option<&Server>, rendezvous: &Rendezvous) -> Result<SocketAddr, Error> {
        let has_secret = self.given_secret().is_some();
        if let Some(this @ Server::This(_)) = server {
            return this.address_to_bind(has_secret);
        }
        if let Some(given) = address("ACTIX_MESH_BIND", &self.bind)? {
            return Ok(given);
        }

        match server {
            Some(other) if !rendezvous.across_hosts => other.address_to_bind(has_secret),
            _ => Ok(SocketAddr::new(rendezvous.host_to_bind(), 0)),
        }
    }

    /// The address that peers should dial. Its port is 0 if that is to be the one bound.
    fn announce(&self, bind: SocketAddr, rendezvous: &Rendezvous) -> Result<SocketAddr, Error> {
        let Some(given) = address(ANNOUNCE, &self.announce)? else {
            let rank_zero = rendezvous.address.ip();
            let towards = (!rank_zero.is_loopback()).then_some(rank_zero);
            return Ok(SocketAddr::new(net::announced(bind, towards).ip(), 0));
        };

        if given.ip().is_unspecified() {
            let expected = "an address that peers can dial, not a wildcard";
            return Err(SettingError::new(ANNOUNCE, given.ip().to_string(), expected).into());
        }
        Ok(given)
    }

    fn given_secret(&self) -> Option<Secret> {
        match &self.secret {
            Some(secret) => Some(secret.clone()),
            None => settings::text("ACTIX_MESH_SECRET").map(|text| Secret::new(&text)),
        }
    }

    /// Fails if the proc may need TLS, and this build has none.
    fn tls_policy(&self, bind: SocketAddr) -> Result<TlsPolicy, SettingError> {
        let policy = match self.tls {
            Some(on) => on.into(),
            None => setting(TLS, "auto, on or off", TlsPolicy::parse)?.unwrap_or_default(),
        };
        if cfg!(feature = "tls") {
            return Ok(policy);
        }

        let value = match policy {
            TlsPolicy::Always => "on",
            TlsPolicy::BetweenHosts if !bind.ip().is_loopback() => "auto",
            TlsPolicy::BetweenHosts | TlsPolicy::Off => return Ok(policy),
        };
        let expected = "off unless actix-mesh is built with its tls feature";
        Err(SettingError::new(TLS, value, expected))
    }
}

/// The endpoint that was given, or else that of the variable `name`.
fn endpoint(name: &str, given: &Option<String>) -> Result<Option<Endpoint>, SettingError> {
    let text = match given.as_deref().and_then(settings::tidy) {
        Some(text) => Some(text.to_owned()),
        None => settings::text(name),
    };
    text.map(|text| Endpoint::parse(name, &text)).transpose()
}

/// Likewise, with its host name resolved.
fn address(name: &str, given: &Option<String>) -> Result<Option<SocketAddr>, Error> {
    let Some(endpoint) = endpoint(name, given)? else {
        return Ok(None);
    };

    let action = format!("resolve {endpoint} (see {name})");
    endpoint.resolve().map(Some).map_err(Error::io(action))
}

/// The time limit that was given, or else that of the variable `name`.
fn limit(name: &str, given: Option<Duration>, default: Duration) -> Result<Duration, SettingError> {
    let expected = "a time of at least 100ms, such as 30s or 2min";
    let limit = match given {
        Some(limit) => limit,
        None => setting(name, expected, parse_duration)?.unwrap_or(default),
    };

    if limit < SHORTEST_LIMIT {
        return Err(SettingError::new(name, format!("{limit:?}"), expected));
    }
    Ok(limit.min(LONGEST_LIMIT))
}
