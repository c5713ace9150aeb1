//! Finds rank 0, and gets the mesh from it.

use std::{io, process, sync::Arc};

use actix_mesh_runtime::Deadline;
use tokio::time::sleep;

use super::{
    environment::Launcher,
    membership::Membership,
    registry::{Arrive, Member, Registry},
    rendezvous::{RETRY_PAUSE, Rendezvous, is_provisional},
};
use crate::{
    ActorId, Cause, Error, JoinError, Proc, ProcId, ProcMesh, Shape, ShapeError, ValueMesh,
    net::Endpoint,
};

/// Gives the mesh of all ranks, once all have arrived. `endpoint` is the rendezvous as it was
/// named.
pub(crate) async fn join(
    proc: &Proc,
    launcher: Launcher,
    rendezvous: Rendezvous,
    endpoint: &Endpoint,
) -> Result<ProcMesh, Error> {
    let deadline = rendezvous.deadline;
    let rank_zero = if launcher.rank == 0 {
        open_registry(proc, &launcher, rendezvous).await?
    } else {
        let seeker = proc.borrowed();
        let address = rendezvous.address.to_string();
        let search = async move { find_rank_zero(&seeker, &address, deadline).await };
        proc.node.run(search).await?
    };

    let members = arrive(proc, &launcher, rank_zero, deadline, false).await?;
    let world = lay_out(proc, &members)?;

    Membership::record(
        proc,
        launcher,
        endpoint.to_string(),
        deadline.limit(),
        members,
    );
    Ok(world)
}

/// Registers with rank 0, and gives the members once all have.
pub(super) async fn arrive(
    proc: &Proc,
    launcher: &Launcher,
    rank_zero: ProcId,
    deadline: Deadline,
    is_returning: bool,
) -> Result<Arc<[Member]>, Error> {
    let arrival = Arrive {
        member: Member {
            id: proc.id(),
            local_rank: launcher.local_rank,
        },
        rank: launcher.rank,
        world_size: launcher.world_size,
        job: launcher.job.clone(),
        time_left: deadline.left(),
        is_returning,
    };
    let registry = proc.addr::<Registry>(ActorId::new(rank_zero, Registry::NAME));
    let mut members = registry.send(arrival).await??.to_vec();

    // Rank 0 is listed as the incarnation that it started with, which may be dead to this proc.
    members[0].id = rank_zero;
    Ok(members.into())
}

pub(super) fn lay_out(proc: &Proc, members: &[Member]) -> Result<ProcMesh, ShapeError> {
    let ids = members.iter().map(|member| member.id).collect();
    let procs = ValueMesh::new(shape_of(members)?, ids)?;

    let dimensions = procs.shape().dimensions();
    proc.node
        .roster
        .lock()
        .set_world(dimensions, procs.values());
    Ok(ProcMesh::new(proc, procs))
}

/// Gives the proc that listens at the rendezvous. That is this one, unless another has the port
/// already, whose registry will then say what is wrong.
async fn open_registry(
    proc: &Proc,
    launcher: &Launcher,
    rendezvous: Rendezvous,
) -> Result<ProcId, Error> {
    let registry = Registry::new(proc, &launcher.job, launcher.world_size);
    proc.start_actor(Registry::NAME, || async { Ok(registry) })
        .await?;

    let address = rendezvous.address_to_bind();
    let Err(error) = proc.node.listen_on(&address.into()) else {
        return Ok(proc.id());
    };

    if error.kind() == io::ErrorKind::AddrInUse
        && let Ok(other) = proc.connect(rendezvous.address).await
        && !is_provisional(other)
    {
        return Ok(other);
    }

    let action = format!("listen on {address} (give ACTIX_MESH_RENDEZVOUS another port)");
    Err(Error::io(action)(error))
}

/// Keeps dialling until rank 0 has a proc. It needs the timers of the I/O thread.
pub(super) async fn find_rank_zero(
    proc: &Proc,
    address: &str,
    deadline: Deadline,
) -> Result<ProcId, Error> {
    let mut reason = "no answer".to_owned();

    while let Some(tried) = deadline.run(proc.connect(address)).await {
        match tried {
            Err(Error::Io { error, .. }) => reason = error.to_string(),
            Err(Error::Rejected { reason, .. }) if reason.is_transient() => {}
            Ok(id) if is_provisional(id) => {}
            settled => return settled,
        }
        sleep(RETRY_PAUSE).await;
    }

    let address = address.to_owned();
    Err(JoinError::NoRankZero { address, reason }.into())
}

/// `hosts` by `gpus` if the local ranks count through every host alike, and else only `ranks`.
fn shape_of(members: &[Member]) -> Result<Shape, ShapeError> {
    let ranks = members.len();
    let local_rank = |rank: usize| members[rank].local_rank.unwrap_or(0) as usize;
    let per_host = (0..ranks).map(local_rank).max().unwrap_or(0) + 1;

    let is_even = ranks.is_multiple_of(per_host)
        && (0..ranks).all(|rank| local_rank(rank) == rank % per_host);
    if is_even {
        Shape::new([("hosts", ranks / per_host), ("gpus", per_host)])
    } else {
        Shape::new([("ranks", ranks)])
    }
}

/// On rank 0, gives the other ranks. On those, serves until rank 0 is gone, and ends the process.
///
/// Workers don't wait for a new leader. That would start its program afresh, and find their actors'
/// names taken and their memory full.
pub(crate) async fn lead_or_follow(proc: &Proc, world: &ProcMesh) -> Result<ProcMesh, Error> {
    let leader = world.values()[0];
    if proc.id().is_same_proc(leader) {
        let workers = world.values()[1..].to_vec();
        let shape = Shape::new([("workers", workers.len())])?;
        return Ok(ProcMesh::new(proc, ValueMesh::new(shape, workers)?));
    }

    let cause = proc.ended(leader).await;
    proc.stop().await;

    if matches!(cause, Cause::ShutDown | Cause::LocalStop) {
        process::exit(0);
    }
    eprintln!("actix-mesh: rank 0 is gone: {cause}");
    process::exit(1)
}
