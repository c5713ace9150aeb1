//! The report, for people.

use std::fmt::{self, Formatter};

use crate::{Report, trial::Status};

fn yes_or_no(answer: bool) -> &'static str {
    if answer { "yes" } else { "no" }
}

fn note(f: &mut Formatter<'_>, note: Option<&str>) -> fmt::Result {
    note.into_iter()
        .try_for_each(|note| writeln!(f, "      {note}"))
}

impl Report {
    fn write_ports(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "RDMA ports:{}",
            if self.ports.is_empty() { " none" } else { "" }
        )?;
        for port in &self.ports {
            let fabric = port
                .lid
                .map_or("RoCE".to_owned(), |lid| format!("InfiniBand, LID {lid}"));
            writeln!(
                f,
                "  {port}: {}, {fabric}, MTU {}",
                if port.active { "active" } else { "down" },
                port.mtu
            )?;
            for gid in &port.gids {
                writeln!(
                    f,
                    "    GID {gid}{}",
                    if port.default_gid() == Some(*gid) {
                        ", the default"
                    } else {
                        ""
                    }
                )?;
            }
        }
        Ok(())
    }

    fn write_host(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (locked, cross) = (&self.locked_memory, &self.cross_process);
        let limit = locked.limit.map_or("unlimited".to_owned(), |bytes| {
            format!("{} KiB", bytes >> 10)
        });
        let exemption = if locked.exempt && locked.limit.is_some() {
            ", from which this user is exempt"
        } else {
            ""
        };
        writeln!(f, "Locked memory: {limit}{exemption}")?;
        note(f, locked.advice)?;
        let allowed = cross.allowed.map_or(
            "not known",
            |allowed| if allowed { "allowed" } else { "denied" },
        );
        let scope = cross
            .ptrace_scope
            .map(|scope| format!(" (ptrace_scope {scope})"))
            .unwrap_or_default();
        writeln!(f, "Cross-process access: {allowed}{scope}")?;
        note(f, cross.advice)
    }

    fn write_cuda(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Some(driver) = &self.cuda.driver else {
            writeln!(f, "CUDA: none")?;
            return note(f, self.cuda.problem.as_deref());
        };
        writeln!(
            f,
            "CUDA: {}, peer memory module: {}",
            driver.version,
            yes_or_no(self.cuda.peer_memory)
        )?;
        for gpu in &driver.gpus {
            let (dmabuf, direct) = (yes_or_no(gpu.dmabuf), yes_or_no(gpu.gpu_direct));
            let (index, name, address, mebibytes) =
                (gpu.index, &gpu.name, &gpu.pci_address, gpu.memory >> 20);
            writeln!(
                f,
                "  cuda:{index}: {name} at {address}, {mebibytes} MiB, dmabuf: {dmabuf}, GPUDirect: {direct}"
            )?;
            let reachable = gpu.dmabuf || gpu.gpu_direct && self.cuda.peer_memory;
            let advice = "verbs will stage its memory; GPUDirect needs NVIDIA's open kernel modules or nvidia-peermem";
            note(f, (!reachable).then_some(advice))?;
        }
        Ok(())
    }

    fn write_transfers(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "Transfers within this process:")?;
        for trial in &self.transfers {
            let way = trial
                .port
                .as_ref()
                .map_or(trial.transport.to_owned(), |port| {
                    format!("{} {port}", trial.transport)
                });
            let status = match trial.status {
                Status::Ok => "ok",
                Status::Missing => "missing",
                Status::Failed => "FAILED",
            };
            let path = trial
                .path
                .map(|path| format!(" ({path})"))
                .unwrap_or_default();
            writeln!(
                f,
                "  {way:16} {:10} {status}{path}",
                <&str>::from(trial.memory)
            )?;
            note(f, trial.problem.as_deref())?;
        }
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.write_ports(f)?;
        self.write_host(f)?;
        self.write_cuda(f)?;
        self.write_transfers(f)
    }
}
