//! One party's process, as the run starts it, speaks to it and ends it.

use std::{
    os::{
        fd::OwnedFd,
        unix::{net::UnixStream, process::CommandExt},
    },
    process::{Child, Command, Stdio},
    thread,
};

use actix_mesh::BoxError;
use actix_mesh_integration::process::Process;
use tokio::sync::mpsc;

use crate::party::protocol::{self, Event, Ids, Order, Role, SETUP, Setup};

/// An event, with the process that saw it. `None` is that process's end.
pub type Report = (Process, Option<Event>);

/// What a process is started with, beside its [`Setup`].
pub struct Surroundings<'a> {
    pub secret: &'a str,
    pub transports: &'a str,
    /// A group of its own, by which the packet filter knows its sockets.
    pub group: Option<u32>,
    pub reports: mpsc::UnboundedSender<Report>,
}

/// Dropping it kills the process.
pub struct Member {
    pub role: Role,
    pub group: Option<u32>,
    /// As it last told them.
    pub ids: Option<Ids>,
    /// How many answers it owes. The first is that it has started.
    pub owed: usize,
    child: Child,
    socket: UnixStream,
}

impl Member {
    pub fn start(setup: &Setup, surroundings: Surroundings) -> Result<Self, BoxError> {
        let (socket, theirs) = UnixStream::pair()?;

        let mut command = Command::new(std::env::current_exe()?);
        command
            .env(SETUP, serde_json::to_string(setup)?)
            .env("ACTIX_MESH_SECRET", surroundings.secret)
            .env("ACTIX_RDMA_TRANSPORTS", surroundings.transports)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null());
        if cfg!(test) {
            command.args(["the_promises_hold_under_faults", "--exact", "--nocapture"]);
        }
        if let Some(group) = surroundings.group {
            command.gid(group);
        }

        let events = protocol::receive(socket.try_clone()?);
        let member = Self {
            role: setup.role,
            group: surroundings.group,
            ids: None,
            owed: 1,
            child: command.spawn()?,
            socket,
        };

        let process = member.process();
        let reports = surroundings.reports;
        thread::spawn(move || {
            let mut until_end = events.map(Some).chain([None]);
            until_end.all(|event| reports.send((process, event)).is_ok())
        });
        Ok(member)
    }

    pub fn process(&self) -> Process {
        Process(self.child.id())
    }

    pub fn send(&self, order: &Order) {
        protocol::send(&self.socket, order);
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
