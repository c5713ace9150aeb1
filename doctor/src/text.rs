//! The report, for people.

use std::fmt::{self, Formatter};

use actix_rdma::{DevicePort, PathReport, PortInUse};

use crate::{
    host::{CrossProcess, Cuda, KeptRegistrations, LockedMemory},
    peer::{Peer, PeerTrial},
    report::Report,
    trial::{Status, Trial},
};

impl fmt::Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if self.ports.is_empty() {
            writeln!(f, "RDMA ports: none")?;
        } else {
            writeln!(f, "RDMA ports:")?;
        }
        for port in &self.ports {
            write_port(f, port)?;
        }
        write_ports_in_use(f, "Ports in use", &self.ports_in_use)?;

        write_locked_memory(f, &self.locked_memory)?;
        write_kept_registrations(f, &self.kept_registrations)?;
        write_cross_process(f, &self.cross_process)?;
        write_cuda(f, &self.cuda)?;

        writeln!(f, "Transfers within this process:")?;
        for trial in &self.transfers {
            write_trial(f, trial)?;
        }

        if let Some(problem) = &self.bad_setting {
            writeln!(f, "No proc starts with these settings: {problem}")?;
        }

        match &self.peer {
            Some(peer) => write_peer(f, peer),
            None => Ok(()),
        }
    }
}

fn write_port(f: &mut Formatter<'_>, port: &DevicePort) -> fmt::Result {
    let state = if port.active { "active" } else { "down" };
    let fabric = match port.lid {
        Some(lid) => format!("InfiniBand, LID {lid}"),
        None => "RoCE".to_owned(),
    };
    let speed = speed(port.speed_mbps);
    writeln!(f, "  {port}: {state}, {fabric}, {speed}, MTU {}", port.mtu)?;

    for gid in &port.gids {
        write!(f, "    GID {gid}")?;
        if port.default_gid() == Some(*gid) {
            write!(f, ", the default")?;
        }
        if gid.foreign {
            write!(f, ", of another network namespace")?;
        }
        writeln!(f)?;
    }
    Ok(())
}

fn write_ports_in_use(f: &mut Formatter<'_>, title: &str, ports: &[PortInUse]) -> fmt::Result {
    if ports.is_empty() {
        return Ok(());
    }

    writeln!(f, "{title}:")?;
    for port in ports {
        let class = |value: Option<u8>| value.map_or("not set".to_owned(), |set| set.to_string());
        writeln!(
            f,
            "  {}: {}, traffic class {}, service level {}, pkey {:#06x} at index {}, GID {}",
            port.name,
            speed(port.speed_mbps),
            class(port.traffic_class),
            class(port.service_level),
            port.pkey,
            port.pkey_index,
            port.gid,
        )?;
    }
    Ok(())
}

fn write_locked_memory(f: &mut Formatter<'_>, locked: &LockedMemory) -> fmt::Result {
    write!(f, "Locked memory: ")?;
    match locked.limit.map(|bytes| bytes >> 10) {
        None => writeln!(f, "unlimited")?,
        Some(kib) if locked.exempt => writeln!(f, "{kib} KiB, from which this user is exempt")?,
        Some(kib) => writeln!(f, "{kib} KiB")?,
    }

    write_note(f, locked.advice)
}

fn write_kept_registrations(f: &mut Formatter<'_>, kept: &KeptRegistrations) -> fmt::Result {
    let possible = if kept.possible { "yes" } else { "no" };
    writeln!(f, "Registrations kept between ops: {possible}")?;

    write_note(f, kept.problem.as_deref())?;
    write_note(f, kept.advice)
}

fn write_cross_process(f: &mut Formatter<'_>, access: &CrossProcess) -> fmt::Result {
    let allowed = match access.allowed {
        Some(true) => "allowed",
        Some(false) => "denied",
        None => "not known",
    };
    write!(f, "Cross-process access: {allowed}")?;
    if let Some(scope) = access.ptrace_scope {
        write!(f, " (ptrace_scope {scope})")?;
    }
    writeln!(f)?;

    write_note(f, access.advice)
}

fn write_cuda(f: &mut Formatter<'_>, cuda: &Cuda) -> fmt::Result {
    const IF_STAGED: &str = "verbs will stage its memory; GPUDirect needs NVIDIA's open kernel \
        modules or nvidia-peermem";

    let Some(driver) = &cuda.driver else {
        writeln!(f, "CUDA: none")?;
        return write_note(f, cuda.problem.as_deref());
    };
    let version = &driver.version;
    let peer_memory = yes_or_no(cuda.peer_memory);
    writeln!(f, "CUDA: {version}, peer memory module: {peer_memory}")?;

    for gpu in &driver.gpus {
        writeln!(
            f,
            "  cuda:{}: {} at {}, {} MiB, dmabuf: {}, GPUDirect: {}",
            gpu.index,
            gpu.name,
            gpu.pci_address,
            gpu.memory >> 20,
            yes_or_no(gpu.dmabuf),
            yes_or_no(gpu.gpu_direct),
        )?;

        let nic_can_reach = gpu.dmabuf || (gpu.gpu_direct && cuda.peer_memory);
        if !nic_can_reach {
            write_note(f, Some(IF_STAGED))?;
        }
    }
    Ok(())
}

fn write_trial(f: &mut Formatter<'_>, trial: &Trial) -> fmt::Result {
    let way = match &trial.port {
        Some(port) => format!("{} {port}", trial.transport),
        None => trial.transport.to_owned(),
    };
    let memory = trial.memory.name();
    let status = status(trial.status);

    write!(f, "  {way:16} {memory:10} {status}")?;
    if let Some(path) = trial.path {
        write!(f, " ({path})")?;
    }
    writeln!(f)?;

    write_note(f, trial.problem.as_deref())
}

fn write_peer(f: &mut Formatter<'_>, peer: &Peer) -> fmt::Result {
    write_ports_in_use(f, "The other doctor's ports in use", &peer.ports_in_use)?;

    if !peer.paths.is_empty() {
        writeln!(f, "Verbs paths:")?;
    }
    for path in &peer.paths {
        write_path(f, path)?;
    }

    writeln!(f, "Transfers of {} bytes with {}:", peer.size, peer.address)?;
    for trial in &peer.transfers {
        write_peer_trial(f, trial)?;
    }
    match &peer.problem {
        Some(problem) => writeln!(f, "  FAILED: {problem}"),
        None => Ok(()),
    }
}

fn write_path(f: &mut Formatter<'_>, path: &PathReport) -> fmt::Result {
    let state = match (&path.problem, path.chosen) {
        (Some(_), _) => "doesn't work",
        (None, true) => "works, and large ops take it",
        (None, false) => "works",
    };
    let ends = format!("{} to {}", path.local.name, path.remote.name);
    writeln!(f, "  {ends}: {}, {state}", speed(path.speed_mbps))?;

    write_note(f, path.problem.as_deref())
}

fn write_peer_trial(f: &mut Formatter<'_>, trial: &PeerTrial) -> fmt::Result {
    let way = match (&trial.port, &trial.remote_port) {
        (Some(local), Some(remote)) => format!("{} {local} to {remote}", trial.transport),
        _ => trial.transport.to_owned(),
    };
    let memory = format!("{} to {}", trial.memory.name(), trial.remote_memory.name());

    write!(f, "  {way:28} {memory:22} {}", status(trial.status))?;
    if let (Some(read), Some(write)) = (trial.read_rate, trial.write_rate) {
        write!(f, ", read {}, write {}", rate(read), rate(write))?;
    }
    if let Some(path) = trial.path {
        write!(f, " ({path})")?;
    }
    writeln!(f)?;

    write_note(f, trial.problem.as_deref())
}

fn status(status: Status) -> &'static str {
    match status {
        Status::Ok => "ok",
        Status::Missing => "missing",
        Status::Failed => "FAILED",
    }
}

fn speed(megabits: Option<u32>) -> String {
    match megabits {
        Some(megabits) => format!("{} Gb/s", f64::from(megabits) / 1000.0),
        None => "speed not known".to_owned(),
    }
}

/// In bits, as links' speeds are.
fn rate(bytes_per_second: f64) -> String {
    format!("{:.2} Gb/s", bytes_per_second * 8e-9)
}

/// Writes advice or a problem, if there is any, under the line that it is about.
fn write_note(f: &mut Formatter<'_>, note: Option<&str>) -> fmt::Result {
    match note {
        Some(note) => writeln!(f, "      {note}"),
        None => Ok(()),
    }
}

fn yes_or_no(answer: bool) -> &'static str {
    if answer { "yes" } else { "no" }
}
