//! Spawns procs, on this host or on others. `_spawning.py` is the Python half.

use std::{collections::HashMap, fmt};

use actix_mesh::{Error, Proc, ProcId, ProcMesh, Shape, SpawnProcs, ValueMesh};
use actix_mesh_runtime::PerProcess;
use futures_util::{
    FutureExt, TryFutureExt, TryStreamExt,
    future::{BoxFuture, ok},
    stream::FuturesUnordered,
};
use parking_lot::Mutex;
use pyo3::prelude::*;

use super::{
    environments::{GetEnvironments, Variables},
    own::proc,
};
use crate::{
    convert::{parse_ids, printed_ids},
    error::{OrRaise, Raise, exception},
    future::Future,
};

type Dimensions = Vec<(String, usize)>;

/// How many procs this one is spawning now, by the first id of their host.
static STARTING: PerProcess<Mutex<HashMap<ProcId, usize>>> = PerProcess::new();

/// Counts some procs as starting, until it is dropped.
struct Starting {
    totals: &'static Mutex<HashMap<ProcId, usize>>,
    host: ProcId,
    count: usize,
}

impl Starting {
    fn new(host: ProcId, count: usize) -> Self {
        let totals = STARTING.get_or_init(Mutex::default);
        let host = host.first();

        *totals.lock().entry(host).or_default() += count;
        Self {
            totals,
            host,
            count,
        }
    }

    fn on(host: ProcId) -> usize {
        let totals = STARTING.get_or_init(Mutex::default).lock();
        totals.get(&host.first()).copied().unwrap_or(0)
    }
}

impl Drop for Starting {
    fn drop(&mut self) {
        let mut totals = self.totals.lock();
        let left = totals.remove(&self.host).unwrap_or(0) - self.count;
        if left > 0 {
            totals.insert(self.host, left);
        }
    }
}

/// The procs that this one has running or starting on its own host. Those of a spawn that is half
/// done may count twice.
#[pyfunction]
pub(super) fn spawned_procs(py: Python<'_>) -> PyResult<usize> {
    let proc = proc(py)?;
    Ok(Starting::on(proc.id()) + proc.stats().children)
}

/// The cores that this process may use, by its affinity and its container's quota.
#[pyfunction]
pub(super) fn usable_cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Gives the ids of the new procs: all of them, or only that of `rank`. `env` has each one's
/// variables, or one set for all. They end with `actor`, if one is named.
#[pyfunction]
pub(super) fn spawn_procs(
    py: Python<'_>,
    dimensions: Dimensions,
    env: Vec<Variables>,
    actor: Option<&str>,
    rank: Option<usize>,
) -> PyResult<Future> {
    let proc = proc(py)?;

    // The spawn itself reports a bad shape.
    let size = Shape::new(dimensions.clone()).map_or(1, |shape| shape.size());
    let starting = Starting::new(proc.id(), if rank.is_some() { 1 } else { size });

    let spawn = owned_by(proc.spawn(dimensions), actor)
        .env_with(move |point| env[point.rank() % env.len()].clone());
    let spawned = async move {
        let _starting = starting;
        start(spawn, rank).await
    };
    Future::spawn(py, spawned, |_, ids| Ok(ids))
}

/// The same, with `dimensions` on each of the `hosts`. Each host makes its procs' variables from the
/// user's `changes` and the `spawners` own.
#[pyfunction]
pub(super) fn spawn_on_hosts(
    py: Python<'_>,
    hosts: (Dimensions, Vec<String>),
    dimensions: Dimensions,
    changes: Vec<Variables>,
    spawners: Variables,
    actor: Option<&str>,
    rank: Option<usize>,
) -> PyResult<Future> {
    let proc = proc(py)?;
    let ids = parse_ids(&hosts.1)?;
    let hosts = Shape::new(hosts.0).and_then(|shape| ValueMesh::new(shape, ids));
    let hosts = ProcMesh::new(proc, hosts.map_err(Error::from).or_raise(py)?);
    let per_host = Shape::new(dimensions.clone()).map_err(Error::from);
    let per_host = per_host.or_raise(py)?.size();

    // Each host's procs are a run of ranks.
    let (firsts, procs) = match rank {
        Some(rank) => (rank..rank + 1, 1),
        None => (0..hosts.values().len() * per_host, per_host),
    };
    let mut starting = Vec::new();
    let answers = FuturesUnordered::new();
    for first in firsts.step_by(procs) {
        let host = hosts.values()[first / per_host];
        let changes = match changes.len() {
            1 => changes.clone(),
            _ => changes[first..first + procs].to_vec(),
        };
        let request = GetEnvironments {
            procs,
            changes,
            spawners: spawners.clone(),
        };

        let answer = ask(py, proc, host, request)?
            .map_ok(move |env| (first / per_host, env))
            .map_err(move |reason| SpawnError::Host(first, reason));
        answers.push(answer);
        starting.push(Starting::new(host, procs));
    }

    let spawn = owned_by(proc.spawn(dimensions), actor).on(&hosts);
    let spawned = async move {
        let _starting = starting;
        let by_host: HashMap<usize, Vec<Variables>> = answers.try_collect().await?;

        let spawn = spawn.env_with(move |point| {
            let env = &by_host[&(point.rank() / per_host)];
            env[point.rank() % env.len()].clone()
        });
        start(spawn, rank).await.map_err(SpawnError::Mesh)
    };
    Future::spawn(py, spawned, |_, ids| Ok(ids))
}

/// Puts the request to `host`, which may be this proc.
fn ask(
    py: Python<'_>,
    proc: &'static Proc,
    host: ProcId,
    mut request: GetEnvironments,
) -> PyResult<BoxFuture<'static, Result<Vec<Variables>, String>>> {
    if host.is_same_proc(proc.id()) {
        return Ok(ok(request.answer(py)?).boxed());
    }

    // Those share its cores too, and it can't count them yet.
    request.procs += Starting::on(host);
    Ok(request.ask(proc, host).boxed())
}

fn owned_by(spawn: SpawnProcs, actor: Option<&str>) -> SpawnProcs {
    match actor {
        Some(actor) => spawn.owned_by(actor),
        None => spawn,
    }
}

async fn start(spawn: SpawnProcs, rank: Option<usize>) -> Result<Vec<String>, Error> {
    match rank {
        Some(rank) => Ok(vec![spawn.at_rank(rank).await?.to_string()]),
        None => Ok(printed_ids(&spawn.await?)),
    }
}

enum SpawnError {
    /// The host of this rank gave no variables, for this reason.
    Host(usize, String),
    Mesh(Error),
}

impl fmt::Display for SpawnError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host(rank, reason) => write!(f, "proc {rank} didn't start: {reason}"),
            Self::Mesh(error) => error.fmt(f),
        }
    }
}

impl Raise for SpawnError {
    fn raise(&self, py: Python<'_>) -> PyErr {
        match self {
            Self::Host(..) => exception(py, "SpawnError", self),
            Self::Mesh(error) => error.raise(py),
        }
    }
}
