//! Finds rank 0, and gets the mesh from it.

use std::{io, process};

use tokio::time::sleep;

use super::{
    environment::Launcher,
    registry::{Arrive, Member, Registry},
    rendezvous::{RETRY_PAUSE, Rendezvous, is_provisional},
};
use crate::{
    ActorId, Cause, Error, JoinError, Proc, ProcId, ProcMesh, Shape, ShapeError, ValueMesh,
};

/// Gives the mesh of all ranks, once all have arrived.
pub(crate) async fn join(
    proc: &Proc,
    launcher: &Launcher,
    rendezvous: Rendezvous,
) -> Result<ProcMesh, Error> {
    let rank_zero = if launcher.rank == 0 {
        open_registry(proc, launcher, rendezvous).await?
    } else {
        let search = find_rank_zero(proc.borrowed(), rendezvous);
        proc.node.run(search).await?
    };

    let arrival = Arrive {
        member: Member {
            id: proc.id(),
            local_rank: launcher.local_rank,
        },
        rank: launcher.rank,
        world_size: launcher.world_size,
        job: launcher.job.clone(),
        time_left: rendezvous.deadline.left(),
    };
    let registry = proc.addr::<Registry>(ActorId::new(rank_zero, Registry::NAME));
    let members = registry.send(arrival).await??;

    let ids = members.iter().map(|member| member.id).collect();
    let procs = ValueMesh::new(shape_of(&members)?, ids)?;
    Ok(ProcMesh::new(proc, procs))
}

/// Gives the proc that listens at the rendezvous. That is this one, unless another has the port
/// already, whose registry will then say what is wrong.
async fn open_registry(
    proc: &Proc,
    launcher: &Launcher,
    rendezvous: Rendezvous,
) -> Result<ProcId, Error> {
    let registry = Registry::new(launcher.job.clone(), launcher.world_size);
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
async fn find_rank_zero(proc: Proc, rendezvous: Rendezvous) -> Result<ProcId, Error> {
    let mut reason = "no answer".to_owned();

    while let Some(tried) = rendezvous
        .deadline
        .run(proc.connect(rendezvous.address))
        .await
    {
        match tried {
            Err(Error::Io { error, .. }) => reason = error.to_string(),
            Ok(id) if is_provisional(id) => {}
            settled => return settled,
        }
        sleep(RETRY_PAUSE).await;
    }

    let address = rendezvous.address.to_string();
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
pub(crate) async fn lead_or_follow(proc: &Proc, world: &ProcMesh) -> Result<ProcMesh, Error> {
    let leader = world.values()[0];
    if proc.id() == leader {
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
