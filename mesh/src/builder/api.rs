//! [`ProcBuilder`], and the ways in which it starts a proc.

use std::{ffi::OsString, fmt, time::Duration};

use super::{options::Options, server::Server};
use crate::{
    Error, JoinError, Plugin, Proc, ProcMesh, Spawnable,
    boot::{Command, Config, Program, Rerun, boot},
    launch::{self, Launcher, Rendezvous},
    net::Secret,
    settings, spawn,
    status::LocalProc,
};

/// Describes a proc, and the procs that it spawns. Each setting here wins over its environment
/// variable.
///
/// Spawning reruns the current program, so build this first in `main` and call
/// [`start`](Self::start), [`lead`](Self::lead) or [`enter`](Self::enter) at once: in a child, that
/// call serves and never returns. In a test, the child reruns that one test.
///
/// ```
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// let proc = actix_mesh::Proc::builder()
///     .bind("127.0.0.1")
///     .liveness(std::time::Duration::from_secs(10))
///     .start()
///     .await?;
/// assert!(proc.id().address().ip().is_loopback());
/// # Ok(()) }
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct ProcBuilder {
    program: Program,
    /// A name that two of the program's actor types have. It makes the start fail.
    clashing_name: Option<&'static str>,
    options: Options,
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
        self.program.add_plugin(plugin);
        self
    }

    /// Lets [`ProcMesh::spawn`] start actors of this type on the program's procs.
    pub fn actor<A: Spawnable>(mut self) -> Self {
        if !self.program.actor_types.add::<A>() {
            self.clashing_name = Some(A::wire_name());
        }
        self
    }

    /// The secret that peers must hold (`ACTIX_MESH_SECRET`). By default it is random, and only
    /// spawned procs are given it. The process's own user can [look it up](LocalProc).
    pub fn secret(mut self, secret: &str) -> Self {
        self.options.secret = settings::tidy(secret).map(Secret::new);
        self
    }

    /// If no secret is given, takes the one that this user's programs on this host share, in place
    /// of a random one. It stays random if the file for that can't be used.
    pub fn user_secret(mut self) -> Self {
        self.options.uses_user_secret = true;
        self
    }

    /// Makes it a proc that separate programs find at `address`, which is a host and a port.
    ///
    /// It [binds](Self::bind) that address, and has the [user's secret](Self::user_secret) unless
    /// another is given.
    pub fn serve_at(mut self, address: impl ToString) -> Self {
        self.options.server = Some(Server::This(address.to_string()));
        self
    }

    /// Makes it a proc that can work with the one that [serves at](Self::serve_at) `address`
    /// (`ACTIX_MESH_STORE`), which need not be up yet.
    ///
    /// It listens where that host reaches it, and has the [user's secret](Self::user_secret) unless
    /// another is given.
    pub fn client_of(mut self, address: impl ToString) -> Self {
        self.options.server = Some(Server::Other(address.to_string()));
        self
    }

    /// Makes it a [client of](Self::client_of) a proc that was found on this host, with that one's
    /// secret.
    pub fn client_of_local(mut self, found: &LocalProc) -> Self {
        self.options.secret = Some(found.secret());
        self.options.tls = found.tls();
        self.client_of(found.id().address())
    }

    /// The host, and perhaps port, to listen on (`ACTIX_MESH_BIND`). The default is any port on
    /// 127.0.0.1.
    pub fn bind(mut self, address: impl ToString) -> Self {
        self.options.bind = Some(address.to_string());
        self
    }

    /// The host, and perhaps port, that peers should dial, if not the one bound
    /// (`ACTIX_MESH_ANNOUNCE`).
    pub fn announce(mut self, address: impl ToString) -> Self {
        self.options.announce = Some(address.to_string());
        self
    }

    /// Where a launcher's ranks meet: rank 0's host, and perhaps a port (`ACTIX_MESH_RENDEZVOUS`).
    pub fn rendezvous(mut self, address: impl ToString) -> Self {
        self.options.rendezvous = Some(address.to_string());
        self
    }

    /// Encrypts all that goes over TCP, or none of it (`ACTIX_MESH_TLS`). By default, what leaves
    /// the host is encrypted.
    pub fn tls(mut self, on: bool) -> Self {
        self.options.tls = Some(on);
        self
    }

    /// How long a peer may be silent before it counts as dead (`ACTIX_MESH_LIVENESS`). The default
    /// is 30 s.
    pub fn liveness(mut self, limit: Duration) -> Self {
        self.options.liveness = Some(limit);
        self
    }

    /// How long children and a launcher's ranks may take to arrive (`ACTIX_MESH_START_TIMEOUT`).
    /// The default is 5 min.
    pub fn start_timeout(mut self, limit: Duration) -> Self {
        self.options.start_timeout = Some(limit);
        self
    }

    /// How long each step of a shutdown may take (`ACTIX_MESH_STOP_TIMEOUT`). The default is 5 s.
    pub fn stop_timeout(mut self, limit: Duration) -> Self {
        self.options.stop_timeout = Some(limit);
        self
    }

    /// Starts children with this program and arguments, in place of the current ones. It must reach
    /// [`enter`](Self::enter).
    pub fn command<S: Into<OsString>>(
        mut self,
        program: impl Into<OsString>,
        args: impl IntoIterator<Item = S>,
    ) -> Self {
        let command = Command {
            program: program.into(),
            args: args.into_iter().map(Into::into).collect(),
            rerun: Rerun::Program,
        };
        self.options.command = Some(command);
        self
    }

    /// On Ctrl-C or SIGTERM, stops the proc in good order and then ends the process; a second
    /// signal ends it at once.
    ///
    /// If the program handles that signal itself, as actix-web does, the proc goes on serving while
    /// the program drains, and the program calls [`Proc::stop`]. Spawned procs that get the signal
    /// together with this one wait for it.
    ///
    /// Without this, the process handles signals as it always did, and its children end with it.
    pub fn stop_on_signals(mut self) -> Self {
        self.options.stop_on_signals = true;
        self
    }

    /// Names the process that started this proc's peers too, for a program that starts its ranks
    /// by itself. A launcher that the mesh knows, such as torchrun, wins over this.
    ///
    /// Where the kernel restricts cross-process copies, **all descendants of that process** are
    /// then allowed to make them. So name only a process of the job's own, and never a login shell.
    /// Plugins read it with [`ProcExt::launcher_pid`](crate::plugin::ProcExt::launcher_pid).
    pub fn launcher_pid(mut self, launcher_pid: Option<u32>) -> Self {
        self.options.launcher_pid = launcher_pid;
        self
    }

    /// In a spawned child, serves as its proc and never returns. Elsewhere it does nothing. The
    /// methods that start a proc call it, so it is needed only where a program has other work to do
    /// before them.
    pub fn enter(mut self) -> Self {
        if let Some(status) = self.serve_if_child() {
            std::process::exit(status);
        }

        // In a test, the command depends on the thread, which may change before the start.
        self.options.command.get_or_insert_with(Command::current);
        self
    }

    /// Like [`enter`](Self::enter), for a program that must clean up before it exits, as an
    /// interpreter must.
    ///
    /// In a spawned child, this blocks until the child's proc has stopped, and gives the status
    /// that the process must then exit with. Elsewhere it gives `None` at once.
    ///
    /// ```
    /// let builder = actix_mesh::Proc::builder();
    /// if let Some(status) = builder.serve_if_child() {
    ///     // Flush files and run exit hooks here.
    ///     std::process::exit(status);
    /// }
    /// ```
    #[must_use = "a child must exit, and not go on to run its owner's part of the program"]
    pub fn serve_if_child(&self) -> Option<i32> {
        spawn::serve_if_child(&self.program)
    }

    /// Starts the proc. Any executor can await this.
    pub async fn start(self) -> Result<Proc, Error> {
        let this = self.enter();
        this.check_actor_names()?;

        // A bad rendezvous is an error even where none is needed.
        this.options.rendezvous()?;
        let config = this.options.resolve(None, &Rendezvous::none())?;
        this.start_with(config).await
    }

    /// Joins the mesh of all ranks that torchrun, mpirun or srun started. Every rank returns, once
    /// all have arrived.
    ///
    /// The mesh has the dimensions `hosts` and `gpus` if every host runs as many ranks, and else
    /// only `ranks`.
    ///
    /// A rank that is started again takes the place of the one that ended, even rank 0. The others
    /// get the new mesh from [`Proc::world`].
    pub async fn join(self) -> Result<(Proc, ProcMesh), Error> {
        let (proc, world) = self.join_once().await?;
        launch::Membership::keep(&proc);
        Ok((proc, world))
    }

    async fn join_once(self) -> Result<(Proc, ProcMesh), Error> {
        let this = self.enter();
        let launcher = Launcher::detect(&settings::text)?.ok_or(JoinError::NoLauncher)?;
        this.check_actor_names()?;

        let given = this.options.rendezvous()?;
        let start_timeout = this.options.start_timeout()?;
        let endpoint = Rendezvous::endpoint(&launcher, given)?;
        let rendezvous = Rendezvous::locate(&launcher, &endpoint, start_timeout).await?;

        let config = this.options.resolve_for_rank(&launcher, rendezvous).await?;
        let proc = this.plugin(spawn::Hosting).start_with(config).await?;

        match launch::join(&proc, launcher, rendezvous, &endpoint).await {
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
    /// Under a launcher, rank 0 leads and the other ranks are the workers: in them this serves
    /// until the leader stops, and never returns. With no launcher, or one rank, `workers` procs
    /// are spawned here.
    pub async fn lead(self, workers: usize) -> Result<(Proc, ProcMesh), Error> {
        let this = self.enter();
        let launcher = Launcher::detect(&settings::text)?;

        if launcher.is_none_or(|launcher| launcher.world_size == 1) {
            let proc = this.start().await?;
            let workers = proc.spawn([("workers", workers)]).await?;
            return Ok((proc, workers));
        }

        let (proc, world) = this.join_once().await?;
        let workers = launch::lead_or_follow(&proc, &world).await?;
        Ok((proc, workers))
    }

    fn check_actor_names(&self) -> Result<(), Error> {
        let Some(name) = self.clashing_name else {
            return Ok(());
        };

        let reason = "two actor types have that name; give one another, \
                      with remote!(Type as \"Name\": ...)";
        Err(Error::Name {
            name: name.to_owned(),
            reason: reason.to_owned(),
        })
    }

    async fn start_with(mut self, config: Config) -> Result<Proc, Error> {
        self.program.add_plugin(spawn::Printing);
        let proc = boot(config, self.program).await?;

        if self.options.stop_on_signals {
            spawn::stop_on_signals(&proc)?;
        }
        Ok(proc)
    }
}

impl fmt::Debug for ProcBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProcBuilder")
            .field("bind", &self.options.bind)
            .field("announce", &self.options.announce)
            .finish_non_exhaustive()
    }
}
