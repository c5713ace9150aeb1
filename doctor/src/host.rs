//! The limits and permissions that transports depend on.

use std::{
    fs::{self, File},
    path::Path,
    process::{Command, Stdio},
};

use actix_rdma::cuda;
use rustix::process::{Resource, getrlimit};
use serde::Serialize;

/// How much memory this process may lock, and so register with a NIC.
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
        const ADVICE: &str = "verbs can register no more than this; raise it with \
            `ulimit -l unlimited`, `memlock` in /etc/security/limits.conf, or Docker's \
            `--ulimit memlock=-1`";
        const CAP_IPC_LOCK: u64 = 1 << 14;

        let limit = getrlimit(Resource::Memlock).current;
        let exempt = effective_capabilities().is_some_and(|mask| mask & CAP_IPC_LOCK != 0);
        let is_limited = limit.is_some() && !exempt;

        Self {
            limit,
            exempt,
            advice: is_limited.then_some(ADVICE),
        }
    }
}

/// This process's capabilities, with a bit for each.
fn effective_capabilities() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let mask = status
        .lines()
        .find_map(|line| line.strip_prefix("CapEff:"))?;
    u64::from_str_radix(mask.trim(), 16).ok()
}

/// Whether registrations of memory that `alloc` didn't make can be kept from one op to the next.
#[derive(Debug, Serialize)]
pub struct KeptRegistrations {
    pub possible: bool,
    /// Why not.
    pub problem: Option<String>,
    pub advice: Option<&'static str>,
}

impl KeptRegistrations {
    pub fn find() -> Self {
        const ADVICE: &str = "on verbs, Python will register host memory for each op; use memory \
            from alloc or an RDMAAction, or allow userfaultfd in the container's seccomp profile";

        let problem = actix_rdma::can_watch_pages().err();
        Self {
            possible: problem.is_none(),
            advice: problem.is_some().then_some(ADVICE),
            problem,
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
        const IF_DENIED: &str = "foreign memory will take the next transport; use memory from \
            alloc, set kernel.yama.ptrace_scope to 1, or give the container CAP_SYS_PTRACE";
        const IF_RESTRICTED: &str = "only among procs of one launcher; between others, foreign \
            memory takes the next transport";

        let allowed = can_open_a_child();
        let ptrace_scope = ptrace_scope();

        let advice = if allowed == Some(false) {
            Some(IF_DENIED)
        } else if ptrace_scope == Some(1) {
            // That scope always allows a process's own child, which is all that was tried.
            Some(IF_RESTRICTED)
        } else {
            None
        };

        Self {
            allowed,
            ptrace_scope,
            advice,
        }
    }
}

fn ptrace_scope() -> Option<u8> {
    let text = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").ok()?;
    text.trim().parse().ok()
}

/// Opening a process's memory takes the same permission as copying from it.
fn can_open_a_child() -> Option<bool> {
    let mut child = Command::new("/bin/sh")
        .args(["-c", "read line"])
        .stdin(Stdio::piped())
        .spawn()
        .ok()?;

    let has_opened = File::open(format!("/proc/{}/mem", child.id())).is_ok();

    // This closes its input, which ends it.
    child.wait().ok()?;
    Some(has_opened)
}

/// The GPUs, and the means for a NIC to reach them.
#[derive(Debug, Serialize)]
pub struct Cuda {
    pub driver: Option<cuda::DriverInfo>,
    /// Why there is no driver.
    pub problem: Option<String>,
    /// Whether the kernel module that registers GPU memory without a dmabuf is loaded.
    pub peer_memory: bool,
}

impl Cuda {
    /// This starts the driver, if there is one.
    pub fn find() -> Self {
        const PEER_MEMORY_MODULES: [&str; 2] =
            ["/sys/module/nvidia_peermem", "/sys/module/nv_peer_mem"];

        let probed = cuda::probe();
        let is_loaded = |module| Path::new(module).exists();

        Self {
            problem: probed.as_ref().err().map(ToString::to_string),
            driver: probed.ok(),
            peer_memory: PEER_MEMORY_MODULES.into_iter().any(is_loaded),
        }
    }

    pub fn has_gpu(&self) -> bool {
        match &self.driver {
            Some(driver) => !driver.gpus.is_empty(),
            None => false,
        }
    }
}
