//! Real transfers between two procs in this process, on one forced transport at a time.
//!
//! Each trial starts fresh procs that allow only its transport, so that nothing can fall back to
//! another. It reads random bytes, writes others, and compares both.

use std::{sync::mpsc, time::Duration};

use actix_mesh::{BoxError, Proc};
use actix_mesh_runtime::{block_on, spawn_thread};
use actix_rdma::{
    DevicePort, Error, Path, Rdma, RdmaClient, Reason, ReasonKind, Region, Transport,
    cuda::DeviceBuffer,
};
use serde::{Serialize, Serializer};

/// The bytes that a trial moves each way.
const LEN: usize = 1 << 20;
const DEADLINE: Duration = Duration::from_secs(60);

/// How one trial went.
#[derive(Debug, Serialize)]
pub struct Trial {
    pub transport: &'static str,
    /// The one port that was used, where the settings didn't choose.
    pub port: Option<String>,
    pub memory: Memory,
    pub status: Status,
    /// How device memory was reached.
    pub path: Option<&'static str>,
    /// Why it is missing or failed, and the cure.
    pub problem: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    /// This machine lacks the transport.
    Missing,
    Failed,
}

/// The kind of memory at both ends of a trial.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Memory {
    /// From `alloc`.
    Allocated,
    /// Any other host memory.
    Foreign,
    /// On the first GPU.
    Gpu,
}

impl Memory {
    pub fn name(self) -> &'static str {
        match self {
            Self::Allocated => "allocated",
            Self::Foreign => "foreign",
            Self::Gpu => "cuda:0",
        }
    }

    /// New memory of this kind that holds `bytes`.
    fn holding(self, rdma: &RdmaClient, bytes: &[u8]) -> Result<Region, Error> {
        let region: Region = match self {
            Self::Allocated => rdma.alloc(bytes.len())?.into(),
            Self::Foreign => vec![0; bytes.len()].into(),
            Self::Gpu => DeviceBuffer::zeroed(0, bytes.len())?.into(),
        };

        region.write_at(0, bytes)?;
        Ok(region)
    }
}

impl Serialize for Memory {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

/// Runs every trial that makes sense on this machine, one after another.
pub fn run_all(ports: &[DevicePort], has_gpu: bool) -> Vec<Trial> {
    let active_ports: Vec<_> = ports.iter().filter(|port| port.active).collect();
    let mut trials = Vec::new();

    for &transport in Transport::ALL {
        trials.push(run(transport, None, Memory::Allocated));

        // Only shared memory has another way for memory that `alloc` didn't make.
        if transport == Transport::Shm {
            trials.push(run(transport, None, Memory::Foreign));
        }
        if has_gpu {
            trials.push(run(transport, None, Memory::Gpu));
        }

        // Striping would hide one bad port among good ones.
        if transport == Transport::Verbs && active_ports.len() > 1 {
            for port in &active_ports {
                trials.push(run(transport, Some(port.to_string()), Memory::Allocated));
            }
        }
    }
    trials
}

fn run(transport: Transport, port: Option<String>, memory: Memory) -> Trial {
    let mut plugin = Rdma::default().transports([transport]).timeout(DEADLINE);
    if let Some(port) = &port {
        plugin = plugin.devices([port]);
    }

    let mut trial = Trial {
        transport: transport.name(),
        port,
        memory,
        status: Status::Ok,
        path: None,
        problem: None,
    };
    match attempt_on_own_thread(plugin, transport, memory) {
        Ok(path) if memory == Memory::Gpu => trial.path = Some(path.name()),
        Ok(_) => {}
        Err(error) => {
            trial.status = status_of(&error);
            trial.problem = Some(problem_of(&error));
        }
    }
    trial
}

/// A transport that this machine lacks is no fault. Any other error is.
fn status_of(error: &BoxError) -> Status {
    match sole_reason(error) {
        Some(reason) if reason.kind == ReasonKind::Absent => Status::Missing,
        _ => Status::Failed,
    }
}

/// The transport's own words, if there are any. The whole error would advise allowing other
/// transports, but here one is forced on purpose.
fn problem_of(error: &BoxError) -> String {
    match sole_reason(error) {
        Some(reason) => reason.text.clone(),
        None => error.to_string(),
    }
}

/// Why the forced transport was of no use, if that is what the error is about.
fn sole_reason(error: &BoxError) -> Option<&Reason> {
    match error.downcast_ref::<Error>()?.reasons() {
        [reason] => Some(reason),
        _ => None,
    }
}

/// The caller may be inside a runtime, where no other runtime can block.
fn attempt_on_own_thread(
    plugin: Rdma,
    transport: Transport,
    memory: Memory,
) -> Result<Path, BoxError> {
    let (sender, receiver) = mpsc::channel();
    spawn_thread("rdma-doctor", move || {
        let _ = sender.send(block_on(attempt(plugin, transport, memory)));
    })?;

    match receiver.recv() {
        Ok(Ok(outcome)) => outcome,
        Ok(Err(no_runtime)) => Err(no_runtime.into()),
        Err(_) => Err("the trial panicked; standard error has the message".into()),
    }
}

/// Starts the procs, transfers between them, and stops them. It gives the path that the read took.
async fn attempt(plugin: Rdma, transport: Transport, memory: Memory) -> Result<Path, BoxError> {
    // Nothing else is to reach these procs, whatever the environment says.
    let secret = format!("{:x}{:x}", getrandom::u64()?, getrandom::u64()?);
    let builder = Proc::builder()
        .bind("127.0.0.1")
        .announce("127.0.0.1")
        .tls(false)
        .secret(&secret)
        .plugin(plugin);

    let owner = builder.clone().start().await?;
    let requester = if transport == Transport::Loopback {
        owner.clone()
    } else {
        builder.start().await?
    };

    let outcome = read_and_write(&owner, &requester, memory).await;

    requester.stop().await;
    owner.stop().await;
    outcome
}

async fn read_and_write(owner: &Proc, requester: &Proc, memory: Memory) -> Result<Path, BoxError> {
    let owner = Rdma::of(owner)?;
    let requester = Rdma::of(requester)?;
    let theirs = random_bytes();
    let ours = random_bytes();

    // Each failure is made an `Error`, since that is the type that `sole_reason` looks for.
    let exposing = owner.expose_writable(memory.holding(&owner, &theirs)?);
    let exposure = exposing.await.map_err(Error::from)?;
    let handle = exposure.handle();

    let reading = requester.read(&handle, memory.holding(&requester, &ours)?);
    let (read, completion) = reading.start().await.map_err(Error::from)?;

    let writing = requester.write(&handle, memory.holding(&requester, &ours)?);
    writing.await.map_err(Error::from)?;

    if read.to_vec()? != theirs || exposure.region().to_vec()? != ours {
        let problem = "wrong bytes arrived; don't use this transport, and check the IOMMU and \
                       PCIe ACS settings";
        return Err(problem.into());
    }
    Ok(completion.path())
}

fn random_bytes() -> Vec<u8> {
    let mut bytes = vec![0; LEN];
    fastrand::Rng::new().fill(&mut bytes);
    bytes
}

#[cfg(test)]
mod tests {
    use actix_rdma::ErrorKind;
    use serde_json::json;

    use super::*;

    /// No machine gives every kind of reason, so this makes the error from its serialized form.
    fn error_with_reason(kind: ReasonKind) -> BoxError {
        let serialized = json!({
            "kind": ErrorKind::NoTransport("verbs: its own words".into()),
            "reasons": [{ "transport": "verbs", "kind": kind, "text": "its own words" }],
        });
        serde_json::from_value::<Error>(serialized).unwrap().into()
    }

    #[test]
    fn only_an_absent_transport_is_missing() {
        for (kind, status) in [
            (ReasonKind::Absent, Status::Missing),
            (ReasonKind::Unsupported, Status::Failed),
            (ReasonKind::Broken, Status::Failed),
        ] {
            let error = error_with_reason(kind);

            assert_eq!(status_of(&error), status, "{kind:?}");
            assert_eq!(problem_of(&error), "its own words");
        }
    }

    #[test]
    fn an_error_without_a_reason_is_a_failure_whatever_it_says() {
        let not_attached = ErrorKind::NotAttached("no allowed transport is present".into());
        let errors: [BoxError; 2] = [Error::from(not_attached).into(), "it is absent".into()];

        for error in errors {
            assert_eq!(status_of(&error), Status::Failed);
            assert_eq!(problem_of(&error), error.to_string());
        }
    }
}
