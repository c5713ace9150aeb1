//! Partitions and resets, made with nftables in a network namespace of the run's own.

use std::{
    io::Write,
    os::unix::process::CommandExt,
    process::{Command, Stdio},
};

use actix_mesh::BoxError;

const ISOLATED: &str = "CHAOS_ISOLATED";

/// Runs the program again in a new namespace that has only loopback, unless this is that run.
pub fn isolate() -> Result<(), BoxError> {
    if std::env::var_os(ISOLATED).is_some() {
        return Ok(());
    }
    let mut command = Command::new("unshare");
    command.args(["--net", "sh", "-c", "ip link set lo up && exec \"$@\"", "sh"]).arg(std::env::current_exe()?);
    Err(format!("can't run unshare: {}", command.args(std::env::args_os().skip(1)).env(ISOLATED, "1").exec()).into())
}

fn nft(script: &str) -> Result<(), BoxError> {
    let mut nft = Command::new("nft").args(["-f", "-"]).stdin(Stdio::piped()).spawn()?;
    nft.stdin.take().ok_or("nft has no input")?.write_all(script.as_bytes())?;
    if nft.wait()?.success() { Ok(()) } else { Err("nft failed".into()) }
}

fn filter(rules: &str) -> Result<(), BoxError> {
    nft(&format!("table inet chaos {{ chain in {{ type filter hook input priority 0; {rules}; }}; }}"))
}

/// Drops every packet of the connections to a port.
pub fn partition(port: u16) -> Result<(), BoxError> {
    filter(&format!("tcp dport {port} drop; tcp sport {port} drop"))
}

/// Resets the open connections to a port. Refusing a new one would say that its proc is dead.
pub fn reset(port: u16) -> Result<(), BoxError> {
    filter(&format!("tcp dport {port} tcp flags & (psh | syn) == psh reject with tcp reset"))
}

pub fn heal() -> Result<(), BoxError> {
    nft("delete table inet chaos")
}
