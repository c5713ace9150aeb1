//! The calling side of Python actors: spawning them, and calling their endpoints.

mod endpoint;
mod error;
mod members;
mod places;
mod recipes;
mod spawn;
mod torchrun;

use pyo3::prelude::*;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<members::Actors>()?;
    module.add_class::<recipes::Recipes>()?;
    module.add_class::<endpoint::Endpoint>()?;
    module.add_function(wrap_pyfunction!(torchrun::set_torchrun_env, module)?)?;
    module.add_function(wrap_pyfunction!(spawn::spawn_actors, module)?)
}
