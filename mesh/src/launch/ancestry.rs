//! Finds the launcher among this process's ancestors.
//!
//! The launcher's descendants are allowed to trace this process. Its parent won't do for that: it
//! may be a login shell with `RANK` set by hand, whose descendants are all that the user runs.

use std::{fs, os::unix::ffi::OsStrExt};

use super::environment::rank_variables;

/// The programs that start ranks, as the kernel names them.
const LAUNCHERS: [&str; 10] = [
    "mpirun",
    "mpiexec",
    "orterun",
    "orted",
    "prterun",
    "prted",
    "mpirun.openmpi",
    "mpiexec.openmpi",
    "hydra_pmi_proxy",
    "slurmstepd",
];
/// torchrun is a Python program under many names, and is told by this variable that it sets.
const TORCHRUN_VARIABLE: &str = "TORCHELASTIC_RUN_ID";

/// Whether the process was started with this environment variable.
fn has_variable(process: u32, name: &str) -> bool {
    let environment = fs::read(format!("/proc/{process}/environ")).unwrap_or_default();
    let prefix = format!("{name}=");

    let mut entries = environment.split(|byte| *byte == 0);
    entries.any(|entry| entry.starts_with(prefix.as_bytes()))
}

fn status_field(process: u32, name: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix(name))?;
    Some(value.trim().to_owned())
}

fn is_python(process: u32) -> bool {
    let program = fs::read_link(format!("/proc/{process}/exe")).unwrap_or_default();
    let name = program.file_name().unwrap_or_default();
    name.as_bytes().starts_with(b"python")
}

/// The nearest ancestor that lacks a variable which this process was started with, and so is the
/// one that set it.
fn setter_of(variable: &str) -> Option<u32> {
    if !has_variable(std::process::id(), variable) {
        return None;
    }

    let mut ancestor = std::os::unix::process::parent_id();
    while has_variable(ancestor, variable) {
        ancestor = status_field(ancestor, "PPid:")?.parse().ok()?;
    }

    // Every process descends from init, so that is no launcher.
    (ancestor > 1).then_some(ancestor)
}

/// The process that started this job's ranks on this host, if it is a launcher that we know.
pub(crate) fn launcher_pid() -> Option<u32> {
    if let Some(torchrun) = setter_of(TORCHRUN_VARIABLE) {
        return is_python(torchrun).then_some(torchrun);
    }

    let is_launcher = |process: &u32| {
        status_field(*process, "Name:").is_some_and(|name| LAUNCHERS.contains(&name.as_str()))
    };
    rank_variables().filter_map(setter_of).find(is_launcher)
}
