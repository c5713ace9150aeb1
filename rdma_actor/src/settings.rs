//! The plugin's settings.

use std::{num::NonZero, time::Duration};

use actix_mesh::{
    SettingError,
    plugin::{parse_size, setting},
};

use crate::Transport;

const TRANSPORTS: &str = "ACTIX_RDMA_TRANSPORTS";

fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c.is_whitespace() || ",;".contains(c))
        .filter(|item| !item.is_empty())
}

/// The plugin that gives a proc its [`RdmaManagerActor`](crate::RdmaManagerActor). Each setting here wins over its
/// environment variable.
///
/// ```
/// # use actix_rdma::*;
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// let plugin = Rdma::default().transports([Transport::Shm, Transport::Tcp]);
/// let proc = actix_mesh::Proc::builder().plugin(plugin).start().await?;
/// assert_eq!(Rdma::of(&proc)?.transports(), [Transport::Shm, Transport::Tcp]);
/// # Ok(()) }
/// ```
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Rdma {
    transports: Option<Vec<Transport>>,
    devices: Option<Vec<String>>,
    gid_index: Option<u8>,
    chunk_size: Option<usize>,
    timeout: Option<Duration>,
}

impl Rdma {
    /// The transports to use and to serve, in order of preference (`ACTIX_RDMA_TRANSPORTS`). One alone is forced.
    pub fn transports(self, order: impl IntoIterator<Item = Transport>) -> Self {
        Self {
            transports: Some(order.into_iter().collect()),
            ..self
        }
    }

    /// The verbs devices to use, such as `mlx5_0` (`ACTIX_RDMA_DEVICES`). The default is all with an active port.
    pub fn devices<S: Into<String>>(self, names: impl IntoIterator<Item = S>) -> Self {
        Self {
            devices: Some(names.into_iter().map(Into::into).collect()),
            ..self
        }
    }

    /// The GID to use on each port, in place of the one chosen by rule (`ACTIX_RDMA_GID_INDEX`).
    pub fn gid_index(self, index: u8) -> Self {
        Self {
            gid_index: Some(index),
            ..self
        }
    }

    /// The most that moves as one piece, from 4 KiB to 1 GiB (`ACTIX_RDMA_CHUNK_SIZE`). The default is 4 MiB.
    pub fn chunk_size(self, bytes: usize) -> Self {
        Self {
            chunk_size: Some(bytes),
            ..self
        }
    }

    /// The deadline of ops that set none. The default is 60 s, and a second more for each 10 MB moved.
    pub fn timeout(self, limit: Duration) -> Self {
        Self {
            timeout: Some(limit),
            ..self
        }
    }

    pub(crate) fn settle(&self) -> Result<Settings, SettingError> {
        fn or_env<T: Clone>(
            given: &Option<T>,
            name: &str,
            expected: &str,
            parse: impl FnOnce(&str) -> Option<T>,
        ) -> Result<Option<T>, SettingError> {
            if given.is_some() {
                Ok(given.clone())
            } else {
                setting(name, expected, parse)
            }
        }
        let expected = format!(
            "one or more of {}, with commas between",
            Transport::all_names("and")
        );
        let parse_transports = |text: &str| list(text).map(|name| name.parse().ok()).collect();
        let listed = or_env(&self.transports, TRANSPORTS, &expected, parse_transports)?;
        let mut transports = Vec::new();
        for transport in listed.unwrap_or_else(|| Transport::ALL.to_vec()) {
            if !transports.contains(&transport) {
                transports.push(transport);
            }
        }
        if transports.is_empty() {
            return Err(SettingError::new(TRANSPORTS, "", expected));
        }
        let (chunk_name, chunk_sizes) = (
            "ACTIX_RDMA_CHUNK_SIZE",
            "a size from 4KiB to 1GiB, such as 4MiB",
        );
        let chunk_size =
            or_env(&self.chunk_size, chunk_name, chunk_sizes, parse_size)?.unwrap_or(4 << 20);
        if !(4000..=1 << 30).contains(&chunk_size) {
            return Err(SettingError::new(
                chunk_name,
                format!("{chunk_size} bytes"),
                chunk_sizes,
            ));
        }
        let parse_devices = |text: &str| Some(list(text).map(str::to_owned).collect());
        let parse_index = |text: &str| text.parse().ok();
        Ok(Settings {
            transports,
            devices: or_env(
                &self.devices,
                "ACTIX_RDMA_DEVICES",
                "device names",
                parse_devices,
            )?
            .unwrap_or_default(),
            gid_index: or_env(
                &self.gid_index,
                "ACTIX_RDMA_GID_INDEX",
                "a number from 0 to 255",
                parse_index,
            )?,
            chunk_size,
            timeout: self.timeout,
            threads: std::thread::available_parallelism()
                .map_or(2, NonZero::get)
                .clamp(2, 16),
        })
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Settings {
    pub transports: Vec<Transport>,
    /// Empty means all.
    pub devices: Vec<String>,
    pub gid_index: Option<u8>,
    pub chunk_size: usize,
    timeout: Option<Duration>,
    /// The engine's threads, which also bound the streams of one transfer.
    pub threads: usize,
}

impl Settings {
    pub fn default_timeout(&self, bytes: usize) -> Duration {
        self.timeout
            .unwrap_or(Duration::from_secs(60 + bytes as u64 / 10_000_000))
    }
}
