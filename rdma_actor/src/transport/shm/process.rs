//! The owner's process, as the other end of the kernel's cross-process copies.
//!
//! Those copies name a process by its id. That id may pass to another process once the owner has
//! died, so each copy goes with a [check](Process::check_alive) that the owner still has it.

use std::{io, os::fd::OwnedFd};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
    process::{PTracer, Pid, PidfdFlags, pidfd_open, set_ptracer},
};

use super::socket::FileSocket;
use crate::transport::contract::TransportError;

/// Lets the launcher's other descendants copy to and from this process.
///
/// Under Yama, only a process's ancestors may, unless it names another process.
pub(super) fn allow_copies_within_launch(launcher_pid: u32) {
    // Naming init would let every process in.
    if let Some(launcher) = Pid::from_raw(launcher_pid as i32)
        && !launcher.is_init()
    {
        // With no Yama this fails, and isn't needed.
        let _ = set_ptracer(PTracer::ProcessID(launcher));
    }
}

pub(super) struct Process {
    pub pid: Pid,
    /// It becomes readable when the process ends.
    pidfd: OwnedFd,
}

impl Process {
    /// Opens the process that a socket's credentials name.
    ///
    /// The error is `Broken` if a resource ran out, and otherwise `Unsupported`.
    pub fn open(pid: Option<Pid>) -> Result<Self, TransportError> {
        let Some(pid) = pid else {
            let reason = "the owner is in another process namespace";
            return Err(TransportError::unsupported(reason));
        };

        match pidfd_open(pid, PidfdFlags::empty()) {
            Ok(pidfd) => Ok(Self { pid, pidfd }),
            Err(error @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => {
                Err(TransportError::broken(error))
            }
            Err(error) => {
                let reason = format!("can't open a pidfd: {error}");
                Err(TransportError::unsupported(reason))
            }
        }
    }

    /// Fails unless the id still means the owner.
    ///
    /// A process that runs another program keeps its id, but hangs up on its `socket`.
    pub fn check_alive(&self, socket: &FileSocket) -> io::Result<()> {
        let mut signs_of_end = [
            PollFd::new(&self.pidfd, PollFlags::IN),
            PollFd::new(socket, PollFlags::HUP),
        ];
        let no_wait = Timespec::default();

        match poll(&mut signs_of_end, Some(&no_wait)) {
            Ok(1..) => Err(Errno::SRCH.into()),
            _ => Ok(()),
        }
    }
}
