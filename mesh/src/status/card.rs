//! Lets a user find their own procs on this host, and get in, with nothing prepared.
//!
//! Each proc holds a *card* open: an anonymous file in memory, with its address and its secret. The
//! card has no name in any folder, and ends with the proc. The only way to it is `/proc/PID/fd`,
//! which the kernel opens to just those who may read the process's environment and its other
//! files: its own user, and root. Handshakes know nothing of it, and ask for the secret as always.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, Read, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::Path,
    sync::Arc,
};

use actix_mesh_runtime::CloseOnFork;
use rustix::{
    fs::{MemfdFlags, Mode, fchmod, memfd_create},
    process::geteuid,
};
use serde::{Deserialize, Serialize};

use super::process;
use crate::{
    Error, ProcId, codec,
    net::{Secret, TlsPolicy},
    node::Node,
};

/// It ends in the version of what the file holds.
const NAME: &str = "actix-mesh-card-1";
/// The most that is read of a card.
const MAX_CARD: u64 = 1 << 20;

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Card {
    id: ProcId,
    secret: Secret,
    tls: TlsPolicy,
    is_spawned: bool,
}

/// A proc keeps this as an extension.
struct Published {
    _file: CloseOnFork<File>,
}

/// Gives the proc its card. Without one it can still be reached by its address.
pub(crate) fn publish(node: &Node) {
    let credentials = &node.settings.credentials;
    let card = Card {
        id: node.id(),
        secret: credentials.secret.clone(),
        tls: credentials.tls,
        is_spawned: node.settings.spawned_at.is_some(),
    };

    match card.write() {
        Ok(file) => drop(
            node.plugins
                .insert_extension(Arc::new(Published { _file: file })),
        ),
        Err(error) => tracing::info!(%error, "status won't find this proc by its process"),
    }
}

impl Card {
    fn write(&self) -> io::Result<CloseOnFork<File>> {
        let file = CloseOnFork::new(File::from(memfd_create(NAME, MemfdFlags::CLOEXEC)?));
        fchmod(&file, Mode::RUSR)?;

        let bytes = codec::encode(self).map_err(io::Error::other)?;
        (&*file).write_all(&bytes)?;
        Ok(file)
    }

    /// The card that a descriptor under `/proc` refers to, if it does.
    fn read(descriptor: &Path) -> Option<Self> {
        let target = fs::read_link(descriptor).ok()?;
        if target
            .to_str()?
            .strip_prefix("/memfd:")?
            .strip_suffix(" (deleted)")?
            != NAME
        {
            return None;
        }

        // The number may have gone to another file meanwhile, such as a pipe or a terminal.
        let mut options = OpenOptions::new();
        let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
        let file = options
            .read(true)
            .custom_flags(flags)
            .open(descriptor)
            .ok()?;
        if !file.metadata().ok()?.is_file() {
            return None;
        }

        let mut bytes = Vec::new();
        file.take(MAX_CARD).read_to_end(&mut bytes).ok()?;
        codec::decode(&bytes).ok()
    }
}

/// A proc that runs on this host, with the secret that it asks for.
/// [`ProcBuilder::client_of_local`](crate::ProcBuilder::client_of_local) makes a proc that it lets
/// in.
///
/// The kernel shows this to those who may read the process's environment, which are its own user
/// and root.
///
/// ```
/// use actix_mesh::{Proc, status::LocalProc};
///
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// # let job = Proc::builder().start().await?;
/// # let pid = std::process::id();
/// let found = &LocalProc::of_process(pid)?[0];
/// let proc = Proc::builder().client_of_local(found).start().await?;
/// let procs = proc.status_of(found.id().address()).await?;
/// assert_eq!(procs[0].pid, Some(pid));
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct LocalProc {
    pid: u32,
    card: Card,
}

impl LocalProc {
    /// The procs of all of this user's processes, by process id.
    pub fn all() -> Vec<Self> {
        let mut procs = Vec::new();

        for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
            let pid = entry
                .file_name()
                .to_str()
                .and_then(|name| name.parse().ok());
            if let Some(pid) = pid
                && let Ok(folder) = entry.metadata()
                && folder.uid() == geteuid().as_raw()
            {
                procs.extend(Self::of_process(pid).unwrap_or_default());
            }
        }

        procs.sort_by_key(Self::pid);
        procs
    }

    /// The procs of one process, which as a rule are one or none.
    ///
    /// # Errors
    ///
    /// [`Error::Io`] if there is no such process, or it is another user's.
    pub fn of_process(pid: u32) -> Result<Vec<Self>, Error> {
        let action = format!("look into process {pid} (is it yours, and on this host?)");
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).map_err(Error::io(action))?;

        let cards = descriptors.filter_map(|entry| Card::read(&entry.ok()?.path()));
        Ok(cards.map(|card| Self { pid, card }).collect())
    }

    /// The id that it started with.
    pub fn id(&self) -> ProcId {
        self.card.id
    }

    /// The id of its process.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Whether another proc spawned it.
    pub fn is_spawned(&self) -> bool {
        self.card.is_spawned
    }

    /// Whether a signal or a debugger has stopped its process.
    pub fn is_suspended(&self) -> bool {
        process::is_suspended(self.pid)
    }

    /// Its process's program and arguments.
    pub fn command_line(&self) -> Vec<String> {
        process::command_line(self.pid)
    }

    pub(crate) fn secret(&self) -> Secret {
        self.card.secret.clone()
    }

    /// As [`ProcBuilder::tls`](crate::ProcBuilder::tls) takes it, or `None` for the default.
    pub(crate) fn tls(&self) -> Option<bool> {
        let policy = self.card.tls;
        (policy != TlsPolicy::default()).then_some(policy == TlsPolicy::Always)
    }
}
