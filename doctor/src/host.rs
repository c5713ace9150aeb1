//! The limits and permissions that transports depend on.

use std::{
    fs::{self, File},
    path::Path,
    process::{Command, Stdio},
};

use rustix::process::{Resource, getrlimit};
use serde::Serialize;

const CAP_IPC_LOCK: u32 = 14;

#[derive(Debug, Serialize)]
pub struct LockedMemory {
    /// In bytes. `None` is unlimited.
    pub limit: Option<u64>,
    /// Whether this process may exceed it, as root may.
    pub exempt: bool,
    pub advice: Option<&'static str>,
}

impl LockedMemory {
    pub fn find() -> Self {
        let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
        let capabilities = status
            .lines()
            .find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
        let (limit, exempt) = (
            getrlimit(Resource::Memlock).current,
            capabilities.unwrap_or(0) >> CAP_IPC_LOCK & 1 == 1,
        );
        let advice = "verbs can register no more than this; raise it with `ulimit -l unlimited`, `memlock` in \
                      /etc/security/limits.conf, or Docker's `--ulimit memlock=-1`";
        Self {
            limit,
            exempt,
            advice: (limit.is_some() && !exempt).then_some(advice),
        }
    }
}

/// Whether `shm` can copy memory that `alloc` didn't make, straight from another process.
#[derive(Debug, Serialize)]
pub struct CrossProcess {
    /// `None` if no process could be started to try it on.
    pub allowed: Option<bool>,
    /// Yama's setting, where the kernel has it.
    pub ptrace_scope: Option<u8>,
    pub advice: Option<&'static str>,
}

impl CrossProcess {
    pub fn find() -> Self {
        let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").ok();
        let (allowed, ptrace_scope) = (
            can_open_a_child(),
            scope.and_then(|scope| scope.trim().parse().ok()),
        );
        let advice = match (allowed, ptrace_scope) {
            (Some(false), _) => Some(
                "foreign memory will take the next transport; use memory from alloc, set kernel.yama.ptrace_scope \
                 to 1, or give the container CAP_SYS_PTRACE",
            ),
            (_, Some(1)) => Some(
                "only among procs of one launcher; between others, foreign memory takes the next transport",
            ),
            _ => None,
        };
        Self {
            allowed,
            ptrace_scope,
            advice,
        }
    }
}

/// Opening a process's memory takes the same permission as copying from it.
fn can_open_a_child() -> Option<bool> {
    let mut child = Command::new("/bin/sh")
        .args(["-c", "read line"])
        .stdin(Stdio::piped())
        .spawn()
        .ok()?;
    let opened = File::open(format!("/proc/{}/mem", child.id())).is_ok();
    // This closes its input, which ends it.
    child.wait().ok().map(|_| opened)
}

pub fn has_peer_memory() -> bool {
    ["/sys/module/nvidia_peermem", "/sys/module/nv_peer_mem"]
        .iter()
        .any(|module| Path::new(module).exists())
}
