//! Finds rank 0, and gets the mesh from it.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::{Duration, Instant},
};

use super::{
    Launcher,
    registry::{Arrive, Member, Registry},
};
use crate::{
    ActorId, Cause, Error, JoinError, Proc, ProcId, ProcMesh, SettingError, Shape, ValueMesh,
    net::{Endpoint, Listener},
};

pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Where a job's ranks meet.
#[derive(Clone, Copy)]
pub(crate) struct Rendezvous {
    pub address: SocketAddr,
    pub across_hosts: bool,
    pub deadline: Instant,
}

/// Whether an id is that of a rank that has no proc yet, since it is still learning its own address.
pub(super) fn is_provisional(id: ProcId) -> bool {
    id.address().port() == 0
}

impl Rendezvous {
    /// For a proc that no launcher started.
    pub fn none() -> Self {
        Self {
            address: (Ipv4Addr::LOCALHOST, 0).into(),
            across_hosts: false,
            deadline: Instant::now(),
        }
    }

    /// Whether this is rank 0's host, and its name doesn't tell the address at which other hosts reach it.
    pub fn hides_own_address(&self) -> bool {
        self.across_hosts && self.address.ip().is_loopback()
    }

    pub fn address_to_bind(&self) -> SocketAddr {
        SocketAddr::new(self.host_to_bind(), self.address.port())
    }

    /// Loopback for a job on one host, and else every interface.
    pub fn host_to_bind(&self) -> IpAddr {
        match self.address.ip() {
            loopback if !self.across_hosts => loopback,
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        }
    }

    pub async fn locate(
        launcher: &Launcher,
        given: Option<Endpoint>,
        patience: Duration,
    ) -> Result<Self, Error> {
        let endpoint = match (given, &launcher.first_host, launcher.one_host) {
            (Some(endpoint), ..) => endpoint,
            (None, _, Some(true)) | (None, None, None) => Endpoint {
                host: "127.0.0.1".into(),
                port: None,
            },
            (None, Some(host), _) => Endpoint::parse("MASTER_ADDR", host)?,
            (None, None, Some(false)) => {
                let expected =
                    "rank 0's host, since this job spans hosts and its launcher doesn't name one";
                return Err(SettingError::new("ACTIX_MESH_RENDEZVOUS", "", expected).into());
            }
        };
        let endpoint = Endpoint {
            port: endpoint.port.or(Some(launcher.port)),
            ..endpoint
        };
        let address = resolve(endpoint.clone(), patience).await?;
        // A host's own name often resolves to loopback there, and to a real address everywhere else.
        let named_loopback = endpoint.host == "localhost"
            || endpoint
                .host
                .parse()
                .is_ok_and(|ip: IpAddr| ip.is_loopback());
        let across_hosts =
            !named_loopback && (!address.ip().is_loopback() || launcher.one_host != Some(true));
        Ok(Self {
            address,
            across_hosts,
            deadline: Instant::now() + patience,
        })
    }
}

/// Keeps trying, because Kubernetes publishes a pod's name only once the pod runs.
async fn resolve(endpoint: Endpoint, patience: Duration) -> Result<SocketAddr, Error> {
    let (found, resolved) = tokio::sync::oneshot::channel();
    let (address, deadline) = (endpoint.to_string(), Instant::now() + patience);
    let look = move || loop {
        match endpoint.resolve() {
            Err(_) if Instant::now() < deadline && !found.is_closed() => {
                std::thread::sleep(5 * RETRY_PAUSE)
            }
            result => return drop(found.send(result)),
        }
    };
    std::thread::Builder::new()
        .spawn(look)
        .map_err(Error::io("start a thread"))?;
    let resolved = resolved.await.map_err(std::io::Error::other).flatten();
    resolved.map_err(|error| {
        JoinError::NoRankZero {
            address,
            reason: error.to_string(),
        }
        .into()
    })
}

pub(crate) async fn meet(
    proc: &Proc,
    launcher: &Launcher,
    meeting: Rendezvous,
) -> Result<ProcMesh, Error> {
    let deadline = meeting.deadline;
    let first = match launcher.rank {
        0 => host(proc, launcher, &meeting).await?,
        _ => find(proc, meeting.address, deadline).await?,
    };
    let arrival = Arrive {
        member: Member {
            id: proc.id(),
            local_rank: launcher.local_rank,
        },
        rank: launcher.rank,
        world_size: launcher.world_size,
        job: launcher.job.clone(),
        patience: deadline.saturating_duration_since(Instant::now()),
    };
    let members = proc
        .addr::<Registry>(ActorId::new(first, Registry::NAME))
        .send(arrival)
        .await??;
    Ok(ProcMesh::new(
        proc,
        ValueMesh::new(
            shape_of(&members)?,
            members.iter().map(|member| member.id).collect(),
        )?,
    ))
}

/// Opens the rendezvous. If another proc has it already, that one is returned, and will say what is wrong.
async fn host(proc: &Proc, launcher: &Launcher, meeting: &Rendezvous) -> Result<ProcId, Error> {
    let registry = Registry::new(launcher.job.clone(), launcher.world_size);
    proc.start_actor(Registry::NAME, || async { Ok(registry) })
        .await?;
    let address = meeting.address_to_bind();
    let bound = {
        let _io = proc.node.io.enter();
        Listener::bind(&address.into()).map(|listener| proc.node.listen(listener))
    };
    let Err(error) = bound else {
        return Ok(proc.id());
    };
    let other = if error.kind() == io::ErrorKind::AddrInUse {
        let other = proc.connect(meeting.address).await.ok();
        other.filter(|other| !is_provisional(*other))
    } else {
        None
    };
    other.ok_or_else(|| {
        Error::io(format!(
            "listen on {address} (give ACTIX_MESH_RENDEZVOUS another port)"
        ))(error)
    })
}

async fn find(proc: &Proc, address: SocketAddr, deadline: Instant) -> Result<ProcId, Error> {
    let proc = proc.borrowed();
    let node = proc.node.clone();
    node.run(async move {
        let mut reason = "no answer".to_owned();
        while let Ok(tried) = tokio::time::timeout_at(deadline.into(), proc.connect(address)).await
        {
            match tried {
                Err(Error::Io { error, .. }) => reason = error.to_string(),
                Ok(first) if is_provisional(first) => {}
                settled => return settled,
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
        Err(JoinError::NoRankZero {
            address: address.to_string(),
            reason,
        }
        .into())
    })
    .await
}

fn shape_of(members: &[Member]) -> Result<Shape, Error> {
    let local_rank = |rank: usize| members[rank].local_rank.unwrap_or(0) as usize;
    let per_host = (0..members.len()).map(local_rank).max().unwrap_or(0) + 1;
    let is_even = members.len().is_multiple_of(per_host)
        && (0..members.len()).all(|rank| local_rank(rank) == rank % per_host);
    Ok(match is_even {
        true => Shape::new([("hosts", members.len() / per_host), ("gpus", per_host)])?,
        false => Shape::new([("ranks", members.len())])?,
    })
}

/// On rank 0, gives the other ranks. On those, serves until rank 0 is gone, and ends the process.
pub(crate) async fn lead_or_follow(proc: &Proc, world: &ProcMesh) -> Result<ProcMesh, Error> {
    let (leader, workers) = (world.values()[0], world.values()[1..].to_vec());
    if proc.id() == leader {
        return Ok(ProcMesh::new(
            proc,
            ValueMesh::new(Shape::new([("workers", workers.len())])?, workers)?,
        ));
    }
    let cause = proc.ended(leader).await;
    proc.stop().await;
    if matches!(cause, Cause::ShutDown | Cause::LocalStop) {
        std::process::exit(0);
    }
    eprintln!("actix-mesh: rank 0 is gone: {cause}");
    std::process::exit(1)
}
