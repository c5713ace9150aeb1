//! Sets torchrun's environment variables in the Python procs of a mesh.

use actix_mesh::{Error, ProcMesh, Shape, ValueMesh};
use futures_util::future::try_join_all;
use pyo3::prelude::*;

use super::{
    error::CallError,
    places::Place,
    recipes::{Recipes, set_variables, undelivered_variables},
};
use crate::{error::OrRaise, future::Future, process::proc, procs::Procs};

/// `dimensions` are those of the Python mesh, which `procs` doesn't know. `keep_in` is empty, or
/// has each rank's list of recipes.
#[pyfunction]
pub(super) fn set_torchrun_env(
    py: Python<'_>,
    procs: &Procs,
    dimensions: Vec<(String, usize)>,
    keep_in: Vec<PyRef<'_, Recipes>>,
) -> PyResult<Future> {
    let proc = proc(py)?;
    let ids = procs.mesh(py)?.values().to_vec();
    let laid_out = Shape::new(dimensions).and_then(|shape| ValueMesh::new(shape, ids));
    let procs = ProcMesh::new(proc, laid_out.map_err(Error::from).or_raise(py)?);
    let keep_in = Vec::from_iter(keep_in.iter().map(|list| Recipes::clone(list)));

    let set_all = async move {
        let place = |rank| procs.shape().point(rank).ok().map(Place);

        let env = procs.torchrun_env().await.map_err(|error| match error {
            Error::Send(error) => {
                let failed = error.actor().proc();
                let rank = procs.values().iter().position(|id| *id == failed);
                undelivered_variables(error, rank.and_then(place))
            }
            other => CallError::Refused(other.to_string()),
        })?;

        let mut sets = Vec::new();
        for (rank, variables) in env.into_values().into_iter().enumerate() {
            if let Some(list) = keep_in.get(rank) {
                list.keep_torchrun_env(variables.clone());
            }
            sets.push(set_variables(
                proc,
                procs.values()[rank],
                place(rank),
                variables,
            ));
        }
        try_join_all(sets).await
    };
    Future::spawn(py, set_all, crate::convert::none)
}
