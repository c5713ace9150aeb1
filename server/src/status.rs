//! Finds the mesh that a user means, gets in, and asks it and its store for their status.

use std::{io::ErrorKind, str::FromStr, time::Duration};

use actix_mesh::{
    BoxError, Error, Proc, ProcBuilder, SettingError,
    plugin::{parse_address, setting},
    status::{GetStatus, LocalProc, ProcStatus},
};
use actix_mesh_runtime::Deadline;
use actix_rdma::{Rdma, Transport};
use actix_tensor_store::{Status, Store};
use serde_json::{Value, json};

use crate::{mesh_json, mesh_text, store_report};

/// Where a status starts. It parses from `HOST:PORT`, or from a number.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Target {
    /// The proc that listens at this host and port.
    Address(String),
    /// The procs of this process, on this host.
    Process(u32),
}

impl FromStr for Target {
    type Err = SettingError;

    fn from_str(text: &str) -> Result<Self, SettingError> {
        if let Ok(pid) = text.trim().parse() {
            return Ok(Self::Process(pid));
        }

        let expected = "a host and a port, such as node1:4000, or the id of a process";
        parse_address("the address", text)
            .map(Self::Address)
            .map_err(|_| SettingError::new("the address", text, expected))
    }
}

/// What to ask for.
#[derive(Debug, Clone, Copy)]
pub struct Query {
    /// How long each proc may take to answer.
    pub timeout: Duration,
    /// Whether to get the stack of every Python thread, and not only of actors in a long call.
    pub all_stacks: bool,
}

impl Query {
    /// Asks with a proc of its own, which is no member of anything, and stops that again. It must be
    /// polled within a tokio runtime.
    pub async fn run(self, target: &Target) -> Result<Report, BoxError> {
        match target {
            Target::Address(address) => self.at_address(address).await,
            Target::Process(pid) => self.of_process(*pid).await,
        }
    }

    /// The same for a proc of this process.
    pub async fn run_on(self, proc: &Proc) -> Result<Report, BoxError> {
        self.gather(proc, proc.status()).await
    }

    async fn at_address(self, address: &str) -> Result<Report, BoxError> {
        // A secret that the user has given is the one that they mean.
        let is_given = setting("ACTIX_MESH_SECRET", "", |_| Some(()))?.is_some();
        let local = if is_given {
            None
        } else {
            listening_at(address).await
        };

        let builder = match &local {
            Some(local) => Proc::builder().client_of_local(local),
            None => Proc::builder().client_of(address),
        };
        self.visit(builder, address).await
    }

    async fn of_process(self, pid: u32) -> Result<Report, BoxError> {
        let mut whole: Option<Report> = None;

        for local in LocalProc::of_process(pid)? {
            if local.is_suspended() {
                return Err(format!("process {pid} is suspended; SIGCONT lets it go on").into());
            }

            let builder = Proc::builder().client_of_local(&local);
            let report = self
                .visit(builder, &local.id().address().to_string())
                .await?;
            match &mut whole {
                Some(whole) => {
                    whole.procs.extend(report.procs);
                    whole.store = whole.store.take().or(report.store);
                }
                None => whole = Some(report),
            }
        }

        let reason = format!("process {pid} has no proc; `status --list` shows those that have");
        whole.ok_or(reason.into())
    }

    async fn visit(self, mut builder: ProcBuilder, address: &str) -> Result<Report, BoxError> {
        // The job may have been started from the same shell, and have taken that port.
        if let Some(host) = host_without_port("ACTIX_MESH_BIND") {
            builder = builder.bind(host);
        }
        if let Some(host) = host_without_port("ACTIX_MESH_ANNOUNCE") {
            builder = builder.announce(host);
        }

        let rdma = Rdma::default().transports([Transport::Loopback]);
        let proc = builder.plugin(rdma).start().await?;
        let report = self.gather(&proc, proc.status_of(address)).await;

        proc.stop().await;
        report
    }

    async fn gather(self, proc: &Proc, ask: GetStatus) -> Result<Report, BoxError> {
        let procs = match ask.timeout(self.timeout).all_stacks(self.all_stacks).await {
            Err(Error::Io { action, error, .. })
                if error.kind() == ErrorKind::ConnectionRefused =>
            {
                let cure = "is a store being served there? `status --list` shows this host's jobs";
                return Err(format!("can't {action}: {error}; {cure}").into());
            }
            procs => procs?,
        };

        let has_store =
            |proc: &&ProcStatus| proc.actors.iter().any(|one| one.name == Store::SERVED);
        let store = match procs.iter().find(has_store) {
            Some(home) => Some(self.ask_store(proc, home).await?),
            None => None,
        };
        Ok(Report { store, procs })
    }

    async fn ask_store(self, proc: &Proc, home: &ProcStatus) -> Result<Status, BoxError> {
        let store = Store::at(proc, home.id, Store::SERVED)?;
        let address = home.id.address();

        match Deadline::after(self.timeout).run(store.status()).await {
            Some(Ok(status)) => Ok(status),
            Some(Err(error)) => Err(format!("the store at {address} failed: {error}").into()),
            None => {
                Err(format!("the store at {address} didn't answer in {:?}", self.timeout).into())
            }
        }
    }
}

/// The user's proc on this host that announces `address`.
async fn listening_at(address: &str) -> Option<LocalProc> {
    let meant = Vec::from_iter(tokio::net::lookup_host(address).await.ok()?);
    let mut procs = LocalProc::all();
    procs.retain(|proc| meant.contains(&proc.id().address()));

    // Procs in several network namespaces may have one address.
    procs.pop().filter(|_| procs.is_empty())
}

/// The host in the variable `name`, if that has a port too.
fn host_without_port(name: &str) -> Option<String> {
    let address = setting(name, "", |text| parse_address(name, text).ok()).ok()??;
    Some(address.rsplit_once(':')?.0.to_owned())
}

/// The status of a mesh, and of the store that it serves, if any.
#[derive(Debug)]
pub struct Report {
    store: Option<Status>,
    /// Never empty.
    procs: Vec<ProcStatus>,
}

impl Report {
    /// What `status --json` prints.
    pub fn json(&self) -> Value {
        let mut whole = match &self.store {
            Some(store) => store_report::json(store),
            None => json!({"address": self.procs[0].id.address().to_string()}),
        };

        whole["procs"] = self.procs.iter().map(mesh_json::proc).collect();
        whole
    }

    /// What `status` prints.
    pub fn text(&self) -> String {
        let mesh = mesh_text::describe(&self.procs);
        match &self.store {
            Some(store) => format!("{}\n{mesh}", store_report::tables(store)),
            None => mesh,
        }
    }
}
