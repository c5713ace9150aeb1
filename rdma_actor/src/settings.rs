//! The plugin's settings: [`Rdma`] as the user gives them, and [`Settings`] with the environment
//! and the defaults filled in.

use std::{num::NonZero, ops::RangeInclusive, time::Duration};

use actix_mesh::{
    SettingError,
    plugin::{parse_size, setting},
};

use crate::Transport;

const DEFAULT_CHUNK_SIZE: usize = 4 << 20;
/// The least is a little under 4 KiB, so that "4kB" is allowed too.
const CHUNK_SIZES: RangeInclusive<usize> = 4000..=1 << 30;

/// The default deadline is this many seconds, and the time that the bytes take at the slowest rate.
const BASE_TIMEOUT_SECONDS: u64 = 60;
const SLOWEST_BYTES_PER_SECOND: u64 = 10_000_000;

/// The engine has a thread for each core, within these bounds.
const MIN_THREADS: usize = 2;
const MAX_THREADS: usize = 16;

/// The plugin that gives a proc its [`RdmaManagerActor`](crate::RdmaManagerActor). Each setting
/// here wins over its environment variable.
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
    /// The transports to use and to serve, in order of preference (`ACTIX_RDMA_TRANSPORTS`). One
    /// alone is forced.
    pub fn transports(self, order: impl IntoIterator<Item = Transport>) -> Self {
        Self {
            transports: Some(order.into_iter().collect()),
            ..self
        }
    }

    /// The verbs devices to use, such as `mlx5_0` (`ACTIX_RDMA_DEVICES`). The default is all with
    /// an active port.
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

    /// The most that moves as one piece, from 4 KiB to 1 GiB (`ACTIX_RDMA_CHUNK_SIZE`). The default
    /// is 4 MiB.
    pub fn chunk_size(self, bytes: usize) -> Self {
        Self {
            chunk_size: Some(bytes),
            ..self
        }
    }

    /// The deadline of ops that set none. The default is 60 s, and a second more for each 10 MB
    /// moved.
    pub fn timeout(self, limit: Duration) -> Self {
        Self {
            timeout: Some(limit),
            ..self
        }
    }
}

/// What the engine and the transports run with.
#[derive(Debug, Clone)]
pub(crate) struct Settings {
    /// In order of preference, each once. There is at least one.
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
    /// Takes each setting from `plugin`, or else from its environment variable, or else its
    /// default.
    pub fn resolve(plugin: &Rdma) -> Result<Self, SettingError> {
        let cores = std::thread::available_parallelism().map_or(MIN_THREADS, NonZero::get);

        Ok(Self {
            transports: transports(plugin)?,
            chunk_size: chunk_size(plugin)?,
            devices: devices(plugin)?,
            gid_index: gid_index(plugin)?,
            timeout: plugin.timeout,
            threads: cores.clamp(MIN_THREADS, MAX_THREADS),
        })
    }

    /// The deadline of an op that moves so many bytes, and sets none itself.
    pub fn default_timeout(&self, bytes: usize) -> Duration {
        let seconds = BASE_TIMEOUT_SECONDS + bytes as u64 / SLOWEST_BYTES_PER_SECOND;
        self.timeout.unwrap_or(Duration::from_secs(seconds))
    }
}

fn transports(plugin: &Rdma) -> Result<Vec<Transport>, SettingError> {
    const NAME: &str = "ACTIX_RDMA_TRANSPORTS";
    let names = Transport::all_names("and");
    let expected = format!("one or more of {names}, with commas between");

    let parse = |text: &str| split_list(text).map(|name| name.parse().ok()).collect();
    let Some(listed) = given_or_env(&plugin.transports, NAME, &expected, parse)? else {
        return Ok(Transport::ALL.to_vec());
    };
    if listed.is_empty() {
        return Err(SettingError::new(NAME, "", expected));
    }

    let mut transports = Vec::new();
    for transport in listed {
        if !transports.contains(&transport) {
            transports.push(transport);
        }
    }
    Ok(transports)
}

fn chunk_size(plugin: &Rdma) -> Result<usize, SettingError> {
    const NAME: &str = "ACTIX_RDMA_CHUNK_SIZE";
    const EXPECTED: &str = "a size from 4KiB to 1GiB, such as 4MiB";

    match given_or_env(&plugin.chunk_size, NAME, EXPECTED, parse_size)? {
        None => Ok(DEFAULT_CHUNK_SIZE),
        Some(size) if CHUNK_SIZES.contains(&size) => Ok(size),
        Some(size) => Err(SettingError::new(NAME, format!("{size} bytes"), EXPECTED)),
    }
}

fn devices(plugin: &Rdma) -> Result<Vec<String>, SettingError> {
    let parse = |text: &str| Some(split_list(text).map(str::to_owned).collect());
    let names = given_or_env(&plugin.devices, "ACTIX_RDMA_DEVICES", "device names", parse)?;
    Ok(names.unwrap_or_default())
}

fn gid_index(plugin: &Rdma) -> Result<Option<u8>, SettingError> {
    const NAME: &str = "ACTIX_RDMA_GID_INDEX";
    const EXPECTED: &str = "a number from 0 to 255";

    given_or_env(&plugin.gid_index, NAME, EXPECTED, |text| text.parse().ok())
}

/// The environment variable is not even read if a value is given.
fn given_or_env<T: Clone>(
    given: &Option<T>,
    name: &str,
    expected: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<Option<T>, SettingError> {
    match given {
        Some(value) => Ok(Some(value.clone())),
        None => setting(name, expected, parse),
    }
}

/// Commas, semicolons and spaces all separate items.
fn split_list(text: &str) -> impl Iterator<Item = &str> {
    let is_separator = |c: char| c.is_whitespace() || c == ',' || c == ';';
    text.split(is_separator).filter(|item| !item.is_empty())
}
