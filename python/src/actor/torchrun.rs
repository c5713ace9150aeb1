//! Sets torchrun's environment variables in the Python procs of a mesh.

use actix_mesh::{ActorId, Error, ProcMesh, SendError, Shape, ValueMesh};
use futures_util::future::try_join_all;
use pyo3::prelude::*;

use super::{error::CallError, places::Place};
use crate::{
    error::OrRaise,
    future::Future,
    hosting::{HOST, Host, SetTorchrunEnv},
    process::proc,
    procs::Procs,
};

/// `dimensions` are those of the Python mesh, which `procs` doesn't know.
#[pyfunction]
pub(super) fn set_torchrun_env(
    py: Python<'_>,
    procs: &Procs,
    dimensions: Vec<(String, usize)>,
) -> PyResult<Future> {
    let proc = proc(py)?;
    let ids = procs.mesh(py)?.values().to_vec();
    let laid_out = Shape::new(dimensions).and_then(|shape| ValueMesh::new(shape, ids));
    let procs = ProcMesh::new(proc, laid_out.map_err(Error::from).or_raise(py)?);

    let set_all = async move {
        let env = procs.torchrun_env().await.map_err(|error| match error {
            Error::Send(error) => undelivered(&procs, error),
            other => CallError::Refused(other.to_string()),
        })?;

        let procs = &procs;
        let targets = procs.values().iter().zip(env.into_values());
        let sets = targets.map(|(&target, variables)| async move {
            let host = proc.addr::<Host>(ActorId::new(target, HOST));
            let reply = host.send(SetTorchrunEnv { variables }).await;
            reply
                .map_err(|error| undelivered(procs, error))?
                .map_err(|reason| CallError::Refused(format!("on {target}: {reason}")))
        });
        try_join_all(sets).await
    };
    Future::spawn(py, set_all, crate::convert::none)
}

fn undelivered(procs: &ProcMesh, error: SendError) -> CallError {
    let actor = error.actor().clone();
    let rank = procs.values().iter().position(|id| *id == actor.proc());
    let point = rank.and_then(|rank| procs.shape().point(rank).ok());

    CallError::Send {
        error,
        actor,
        endpoint: "set_torchrun_env".to_owned(),
        place: point.map(Place),
    }
}
