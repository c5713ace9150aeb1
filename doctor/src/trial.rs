//! Real transfers between two procs in this process, on one forced transport at a time.

use std::time::Duration;

use actix_mesh::{BoxError, Proc};
use actix_rdma::{
    DevicePort, Error, Rdma, RdmaClient, ReasonKind, Region, Transport, cuda::DeviceBuffer,
};
use serde::Serialize;

const LEN: usize = 1 << 20;
const DEADLINE: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    /// This machine lacks the transport.
    Missing,
    Failed,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(into = "&str")]
pub enum Memory {
    Allocated,
    Foreign,
    Gpu,
}

impl From<Memory> for &str {
    fn from(memory: Memory) -> Self {
        ["allocated", "foreign", "cuda:0"][memory as usize]
    }
}

impl Memory {
    fn holding(self, rdma: &RdmaClient, bytes: &[u8]) -> Result<Region, Error> {
        let region: Region = match self {
            Self::Allocated => rdma.alloc(bytes.len())?.into(),
            Self::Foreign => vec![0; bytes.len()].into(),
            Self::Gpu => DeviceBuffer::zeroed(0, bytes.len())?.into(),
        };
        region.write_at(0, bytes).map(|()| region)
    }
}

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

pub fn run_all(ports: &[DevicePort], has_gpu: bool) -> Vec<Trial> {
    let mut plans = Vec::new();
    for &transport in Transport::ALL {
        plans.push((transport, None, Memory::Allocated));
        plans.extend((transport == Transport::Shm).then_some((transport, None, Memory::Foreign)));
        plans.extend(has_gpu.then_some((transport, None, Memory::Gpu)));
        // Striping would hide one bad port among good ones.
        let active: Vec<_> = ports.iter().filter(|port| port.active).collect();
        if transport == Transport::Verbs && active.len() > 1 {
            plans.extend(
                active
                    .iter()
                    .map(|port| (transport, Some(port.to_string()), Memory::Allocated)),
            );
        }
    }
    let run = |(transport, port, memory): (Transport, Option<String>, Memory)| {
        let settings = Rdma::default().transports([transport]).timeout(DEADLINE);
        let settings = port
            .iter()
            .fold(settings, |settings, port| settings.devices([port]));
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build();
        let outcome = runtime
            .map_err(BoxError::from)
            .and_then(|runtime| runtime.block_on(attempt(settings, transport, memory)));
        let (status, path, problem) = match outcome {
            Ok(path) => (
                Status::Ok,
                Some(path).filter(|_| memory == Memory::Gpu),
                None,
            ),
            Err(error) => {
                let (status, problem) = judge(&error);
                (status, None, Some(problem))
            }
        };
        Trial {
            transport: transport.name(),
            port,
            memory,
            status,
            path,
            problem,
        }
    };
    // The caller may be inside a runtime, where no other can block.
    let ran =
        std::thread::scope(|scope| scope.spawn(|| plans.into_iter().map(run).collect()).join());
    ran.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// The transport's own reason, without the advice to allow others: here one is forced on purpose.
fn judge(error: &BoxError) -> (Status, String) {
    let reasons = error.downcast_ref::<Error>().map(Error::reasons);
    match reasons {
        Some([reason]) if reason.kind == ReasonKind::Absent => {
            (Status::Missing, reason.text.clone())
        }
        Some([reason]) => (Status::Failed, reason.text.clone()),
        _ => (Status::Failed, error.to_string()),
    }
}

async fn attempt(
    settings: Rdma,
    transport: Transport,
    memory: Memory,
) -> Result<&'static str, BoxError> {
    let secret = format!("{:x}{:x}", getrandom::u64()?, getrandom::u64()?);
    let builder = Proc::builder()
        .bind("127.0.0.1")
        .announce("127.0.0.1")
        .tls(false)
        .secret(&secret)
        .plugin(settings);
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

async fn read_and_write(
    owner: &Proc,
    requester: &Proc,
    memory: Memory,
) -> Result<&'static str, BoxError> {
    let (owner, requester) = (Rdma::of(owner)?, Rdma::of(requester)?);
    let [theirs, ours] = [(); 2].map(|()| {
        std::iter::repeat_with(|| fastrand::u8(..))
            .take(LEN)
            .collect::<Vec<_>>()
    });
    let exposure = owner
        .expose_writable(memory.holding(&owner, &theirs)?)
        .await
        .map_err(Error::from)?;
    let handle = exposure.handle();
    let (read, done) = requester
        .read(&handle, memory.holding(&requester, &ours)?)
        .start()
        .await
        .map_err(Error::from)?;
    requester
        .write(&handle, memory.holding(&requester, &ours)?)
        .await
        .map_err(Error::from)?;
    if read.to_vec()? != theirs || exposure.region().to_vec()? != ours {
        return Err("wrong bytes arrived; don't use this transport, and check the IOMMU and PCIe ACS settings".into());
    }
    Ok(done.path().name())
}
