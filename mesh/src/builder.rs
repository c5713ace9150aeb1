//! Describes a program's procs, and settles their settings.

use std::{ffi::OsString, net::SocketAddr, sync::Arc, time::Duration};

use futures_util::FutureExt;

use crate::{
    Error, Plugin, Proc, ProcMesh, SettingError, Spawnable,
    boot::{Config, Program, boot},
    launch::{self, Launcher},
    net::{self, Endpoint, Secret, TlsPolicy},
    settings::{self, parse_duration, setting},
    spawn::{self, Command, Rerun},
};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// Describes a proc, and the procs that it spawns. Each setting here wins over its environment variable.
///
/// Spawning reruns the current program, so build this first in `main` and call [`start`](Self::start),
/// [`lead`](Self::lead) or [`enter`](Self::enter) at once: in a child, that call serves and never returns. In a test,
/// the child reruns that one test.
///
/// ```
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// let builder = actix_mesh::Proc::builder().bind("127.0.0.1").liveness(std::time::Duration::from_secs(10));
/// let proc = builder.start().await?;
/// assert!(proc.id().address().ip().is_loopback());
/// # Ok(()) }
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct ProcBuilder {
    program: Program,
    clashing_kind: Option<&'static str>,
    secret: Option<Secret>,
    bind: Option<String>,
    announce: Option<String>,
    rendezvous: Option<String>,
    tls: Option<bool>,
    liveness: Option<Duration>,
    start_timeout: Option<Duration>,
    stop_timeout: Option<Duration>,
    command: Option<Command>,
    stop_on_signals: bool,
    launcher_pid: Option<u32>,
}

impl Proc {
    /// Starts describing a proc.
    pub fn builder() -> ProcBuilder {
        ProcBuilder::default()
    }
}

impl ProcBuilder {
    /// Gives this proc, and every proc that it spawns, a plugin. Plugins start in the order added.
    pub fn plugin(mut self, plugin: impl Plugin) -> Self {
        let plugin = Arc::new(plugin);
        self.program.plugins.push(Arc::new(move |proc| {
            let plugin = plugin.clone();
            async move { plugin.start(proc).await }.boxed()
        }));
        self
    }

    /// Lets [`ProcMesh::spawn`] start actors of this type on the program's procs.
    pub fn actor<A: Spawnable>(mut self) -> Self {
        if !self.program.actor_types.add::<A>() {
            self.clashing_kind = Some(A::wire_name());
        }
        self
    }

    /// The secret that peers must hold (`ACTIX_MESH_SECRET`). By default it is random, and only spawned procs get in.
    pub fn secret(self, secret: &str) -> Self {
        Self {
            secret: settings::tidy(secret).map(Secret::new),
            ..self
        }
    }

    /// The host, and perhaps port, to listen on (`ACTIX_MESH_BIND`). The default is any port on 127.0.0.1.
    pub fn bind(self, address: impl ToString) -> Self {
        Self {
            bind: Some(address.to_string()),
            ..self
        }
    }

    /// The host, and perhaps port, that peers should dial, if not the one bound (`ACTIX_MESH_ANNOUNCE`).
    pub fn announce(self, address: impl ToString) -> Self {
        Self {
            announce: Some(address.to_string()),
            ..self
        }
    }

    /// Where a launcher's ranks meet: rank 0's host, and perhaps a port (`ACTIX_MESH_RENDEZVOUS`).
    pub fn rendezvous(self, address: impl ToString) -> Self {
        Self {
            rendezvous: Some(address.to_string()),
            ..self
        }
    }

    /// Encrypts all that goes over TCP, or none of it (`ACTIX_MESH_TLS`). By default, what leaves the host is encrypted.
    pub fn tls(self, on: bool) -> Self {
        Self {
            tls: Some(on),
            ..self
        }
    }

    /// How long a peer may be silent before it counts as dead (`ACTIX_MESH_LIVENESS`). The default is 30 s.
    pub fn liveness(self, limit: Duration) -> Self {
        Self {
            liveness: Some(limit),
            ..self
        }
    }

    /// How long children and a launcher's ranks may take to arrive (`ACTIX_MESH_START_TIMEOUT`). The default is 5 min.
    pub fn start_timeout(self, limit: Duration) -> Self {
        Self {
            start_timeout: Some(limit),
            ..self
        }
    }

    /// How long each step of a shutdown may take (`ACTIX_MESH_STOP_TIMEOUT`). The default is 5 s.
    pub fn stop_timeout(self, limit: Duration) -> Self {
        Self {
            stop_timeout: Some(limit),
            ..self
        }
    }

    /// Starts children with this program and arguments, in place of the current ones. It must reach [`enter`](Self::enter).
    pub fn command<S: Into<OsString>>(
        self,
        program: impl Into<OsString>,
        args: impl IntoIterator<Item = S>,
    ) -> Self {
        let command = Command {
            program: program.into(),
            args: args.into_iter().map(Into::into).collect(),
            rerun: Rerun::Program,
        };
        Self {
            command: Some(command),
            ..self
        }
    }

    /// On Ctrl-C or SIGTERM, stops the proc in good order and then ends the process; a second signal ends it at once.
    ///
    /// If the program handles that signal itself, as actix-web does, the proc goes on serving while the program drains,
    /// and the program calls [`Proc::stop`]. Spawned procs that get the signal together with this one wait for it.
    ///
    /// Without this, the process handles signals as it always did, and its children end with it.
    pub fn stop_on_signals(self) -> Self {
        Self {
            stop_on_signals: true,
            ..self
        }
    }

    /// Names the process that started this proc's peers too, if that is the job's own and no launcher that we know.
    /// Where the kernel restricts cross-process copies, its descendants are then allowed to make them.
    #[doc(hidden)]
    pub fn launcher_pid(self, launcher_pid: Option<u32>) -> Self {
        Self {
            launcher_pid,
            ..self
        }
    }

    /// In a spawned child, serves as its proc and never returns. Elsewhere it does nothing. The methods that start a
    /// proc call it, so it is needed only where a program has other work to do before them.
    pub fn enter(self) -> Self {
        if let Some(status) = self.serve_if_child() {
            std::process::exit(status);
        }
        Self {
            command: self.command.or_else(|| Some(Command::current())),
            ..self
        }
    }

    /// Like [`enter`](Self::enter), for a program that must clean up before it exits, as an interpreter must: in a
    /// spawned child, serves until the proc has stopped, and gives the status to exit with.
    #[doc(hidden)]
    pub fn serve_if_child(&self) -> Option<i32> {
        spawn::serve_if_child(&self.program)
    }

    /// Starts the proc. Any executor can await this.
    pub async fn start(self) -> Result<Proc, Error> {
        Ok(self.enter().start_under(None).await?.0)
    }

    /// Joins the mesh of all ranks that torchrun, mpirun or srun started. Every rank returns, once all have arrived.
    ///
    /// The mesh has the dimensions `hosts` and `gpus` if every host runs as many ranks, and else only `ranks`.
    pub async fn join(self) -> Result<(Proc, ProcMesh), Error> {
        let this = self.enter();
        let launcher = Launcher::detect(&settings::text)?.ok_or(crate::JoinError::NoLauncher)?;
        let (proc, meeting) = this.start_under(Some(&launcher)).await?;
        match launch::meet(&proc, &launcher, meeting).await {
            Ok(world) => Ok((proc, world)),
            Err(error) => {
                // The other ranks must hear why before this process ends.
                proc.stop().await;
                Err(error)
            }
        }
    }

    /// Starts a proc that leads others, along one dimension, `workers`.
    ///
    /// Under a launcher, rank 0 leads and the other ranks are the workers: in them this serves until the leader
    /// stops, and never returns. With no launcher, or one rank, `workers` procs are spawned here.
    pub async fn lead(self, workers: usize) -> Result<(Proc, ProcMesh), Error> {
        let this = self.enter();
        if Launcher::detect(&settings::text)?.is_none_or(|launcher| launcher.world_size == 1) {
            let proc = this.start().await?;
            let workers = proc.spawn([("workers", workers)]).await?;
            return Ok((proc, workers));
        }
        let (proc, world) = this.join().await?;
        let workers = launch::lead_or_follow(&proc, &world).await?;
        Ok((proc, workers))
    }

    async fn start_under(
        self,
        launcher: Option<&Launcher>,
    ) -> Result<(Proc, launch::Rendezvous), Error> {
        if let Some(name) = self.clashing_kind {
            return Err(Error::Name {
                name: name.to_owned(),
                reason: "two actor types have that name; give one another, with remote!(Type as \"Name\": ...)".into(),
            });
        }
        let rendezvous = endpoint("ACTIX_MESH_RENDEZVOUS", &self.rendezvous)?;
        let start_timeout = duration("ACTIX_MESH_START_TIMEOUT", self.start_timeout, 300)?;
        let meeting = match launcher {
            Some(launcher) => {
                launch::Rendezvous::locate(launcher, rendezvous, start_timeout).await?
            }
            None => launch::Rendezvous::none(),
        };
        let mut config = self.config(launcher, &meeting, start_timeout)?;
        if let Some(launcher) = launcher
            && meeting.hides_own_address()
            && config.bind.ip().is_unspecified()
            && endpoint("ACTIX_MESH_ANNOUNCE", &self.announce)?.is_none()
            && let Some(address) = launch::learn_own_address(launcher, meeting, &config).await?
        {
            config.announce.set_ip(address);
        }

        let proc = boot(config, self.program).await?;
        if self.stop_on_signals {
            spawn::stop_on_signals(&proc)?;
        }
        Ok((proc, meeting))
    }

    fn config(
        &self,
        launcher: Option<&Launcher>,
        meeting: &launch::Rendezvous,
        start_timeout: Duration,
    ) -> Result<Config, Error> {
        let bind = address("ACTIX_MESH_BIND", &self.bind)?
            .unwrap_or(SocketAddr::new(meeting.host_to_bind(), 0));
        let towards = Some(meeting.address.ip()).filter(|rank_zero| !rank_zero.is_loopback());
        let announce = match address("ACTIX_MESH_ANNOUNCE", &self.announce)? {
            Some(wildcard) if wildcard.ip().is_unspecified() => {
                let expected = "an address that peers can dial, not a wildcard";
                return Err(SettingError::new(
                    "ACTIX_MESH_ANNOUNCE",
                    wildcard.ip().to_string(),
                    expected,
                )
                .into());
            }
            Some(announce) => announce,
            None => SocketAddr::new(net::announced(bind, towards).ip(), 0),
        };
        let secret = match self
            .secret
            .clone()
            .or_else(|| settings::text("ACTIX_MESH_SECRET").map(|text| Secret::new(&text)))
        {
            Some(secret) => secret,
            None if meeting.across_hosts || !bind.ip().is_loopback() => {
                return Err(Error::NoSecret(bind));
            }
            None if launcher.is_some() => Secret::of_user()?,
            None => Secret::random().map_err(Error::io("get random numbers"))?,
        };
        Ok(Config {
            secret,
            bind,
            announce,
            tls: self.tls_policy(bind)?,
            liveness: duration("ACTIX_MESH_LIVENESS", self.liveness, 30)?,
            start_timeout,
            stop_timeout: duration("ACTIX_MESH_STOP_TIMEOUT", self.stop_timeout, 5)?,
            device: launcher.and_then(|launcher| launcher.local_rank),
            launcher_pid: launch::launcher_pid()
                .or(self.launcher_pid)
                .unwrap_or_else(std::process::id),
            stop_on_signals: self.stop_on_signals,
            command: self.command.clone().unwrap_or_else(Command::current),
        })
    }

    fn tls_policy(&self, bind: SocketAddr) -> Result<TlsPolicy, SettingError> {
        const NAME: &str = "ACTIX_MESH_TLS";
        let policy = match self.tls {
            Some(on) => on.into(),
            None => setting(NAME, "auto, on or off", TlsPolicy::parse)?.unwrap_or_default(),
        };
        let needed_by = match policy {
            TlsPolicy::Always => "on",
            TlsPolicy::BetweenHosts if !bind.ip().is_loopback() => "auto",
            _ => return Ok(policy),
        };
        if cfg!(feature = "tls") {
            return Ok(policy);
        }
        let expected = "off unless actix-mesh is built with its tls feature";
        Err(SettingError::new(NAME, needed_by, expected))
    }
}

fn endpoint(name: &str, given: &Option<String>) -> Result<Option<Endpoint>, SettingError> {
    let text = given
        .as_deref()
        .and_then(settings::tidy)
        .map(str::to_owned)
        .or_else(|| settings::text(name));
    text.map(|text| Endpoint::parse(name, &text)).transpose()
}

fn address(name: &str, given: &Option<String>) -> Result<Option<SocketAddr>, Error> {
    let Some(endpoint) = endpoint(name, given)? else {
        return Ok(None);
    };
    endpoint
        .resolve()
        .map(Some)
        .map_err(Error::io(format!("resolve {endpoint} (see {name})")))
}

fn duration(
    name: &str,
    given: Option<Duration>,
    default_seconds: u64,
) -> Result<Duration, SettingError> {
    let expected = "a time of at least 100ms, such as 30s or 2min";
    let value = given.map_or_else(
        || setting(name, expected, parse_duration),
        |given| Ok(Some(given)),
    )?;
    match value.unwrap_or(Duration::from_secs(default_seconds)) {
        short if short < Duration::from_millis(100) => {
            Err(SettingError::new(name, format!("{short:?}"), expected))
        }
        // Long enough to mean "never", and short enough to add to a clock.
        long => Ok(long.min(3650 * DAY)),
    }
}

impl std::fmt::Debug for ProcBuilder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ProcBuilder")
            .field("bind", &self.bind)
            .field("announce", &self.announce)
            .finish_non_exhaustive()
    }
}
