//! Faults of the network: by nftables in a namespace of the run's own, or by netem in the Soft-RoCE
//! guest.

use std::{fs, os::unix::process::CommandExt, process::Command};

use actix_mesh::BoxError;

/// Set in the run that has a namespace of its own.
const ISOLATED: &str = "CHAOS_ISOLATED";

/// Runs the program again in a new namespace that has only loopback, unless this is that run.
pub fn isolate() -> Result<(), BoxError> {
    if std::env::var_os(ISOLATED).is_some() {
        return Ok(());
    }

    // `exec` returns only if it fails.
    let error = Command::new("unshare")
        .args(["--net", "sh", "-c"])
        .args(["ip link set lo up && exec \"$@\"", "sh"])
        .arg(std::env::current_exe()?)
        .args(std::env::args_os().skip(1))
        .env(ISOLATED, "1")
        .exec();
    Err(format!("can't run unshare: {error}").into())
}

/// Keeps the run from touching the network of any other machine.
pub fn check_in_guest() -> Result<(), BoxError> {
    let table = fs::read_to_string("/proc/self/net/dev")?;
    let mut interfaces: Vec<_> = table
        .lines()
        .filter_map(|line| Some(line.split_once(':')?.0.trim()))
        .collect();
    interfaces.sort();

    let is_guest = interfaces == ["lo", "roce0", "roce1", "roce2", "roce3"]
        && std::env::var_os("GUEST_OUT").is_some();
    if !is_guest {
        return Err("--guest works only under integration/softroce/with-softroce".into());
    }
    Ok(())
}

/// Runs a command, which is split at its spaces, with no shell.
fn run(command: &str) -> Result<(), BoxError> {
    let mut words = command.split(' ');
    let program = words.next().unwrap_or_default();

    match Command::new(program).args(words).status() {
        Ok(status) if status.success() => Ok(()),
        Ok(_) => Err(format!("{command} failed").into()),
        Err(error) => Err(format!("can't run {command}: {error}").into()),
    }
}

/// A fault that is in force, as the command that ends it.
#[must_use]
pub struct Damage(String);

impl Damage {
    fn filter(rules: &str) -> Result<Self, BoxError> {
        run(&format!(
            "nft table inet chaos \
             {{ chain in {{ type filter hook input priority 0; {rules}; }}; }}"
        ))?;
        Ok(Self("nft delete table inet chaos".into()))
    }

    /// Drops every packet of the connections to a port.
    pub fn partition(port: u16) -> Result<Self, BoxError> {
        Self::filter(&format!("tcp dport {port} drop; tcp sport {port} drop"))
    }

    /// Drops every packet of every connection, dialled or accepted, of the processes that have these
    /// groups. Only a packet's sender can be told, so that marks its connection for both ways.
    pub fn cut_off(groups: impl Iterator<Item = u32>) -> Result<Self, BoxError> {
        let damage = Self::filter("ct mark 1 drop")?;

        let groups = Vec::from_iter(groups.map(|group| group.to_string())).join(",");
        run(&format!(
            "nft table inet chaos {{ chain out {{ type filter hook output priority 0; \
             meta skgid {{ {groups} }} ct mark set 1; }}; }}"
        ))?;
        Ok(damage)
    }

    /// Resets the open connections to a port. Refusing a new one would say that its proc is dead.
    pub fn reset(port: u16) -> Result<Self, BoxError> {
        Self::filter(&format!(
            "tcp dport {port} tcp flags & (psh | syn) == psh reject with tcp reset"
        ))
    }

    /// Drops all that one of the guest's interfaces sends, which no port reports.
    pub fn black_out(interface: &str) -> Result<Self, BoxError> {
        run(&format!(
            "tc qdisc add dev {interface} root netem loss 100%"
        ))?;
        Ok(Self(format!("tc qdisc del dev {interface} root")))
    }

    /// Takes one of the guest's links down, which both its ports report.
    pub fn cut(interface: &str) -> Result<Self, BoxError> {
        run(&format!("ip link set {interface} down"))?;
        Ok(Self(format!("ip link set {interface} up")))
    }

    pub fn heal(self) -> Result<(), BoxError> {
        run(&self.0)
    }
}
