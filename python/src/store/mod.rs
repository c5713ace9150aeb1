//! The Rust half of `actix_mesh.store`.
//!
//! Python flattens state dicts and pickles what is no tensor. So this half sees only names, views
//! of memory, and bytes.

mod checkpoint;
mod error;
mod filling;
mod keyed;
mod limit;
mod names;
mod progress;
mod publisher;
mod subscriber;
mod tensor;

use pyo3::prelude::*;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<tensor::View>()?;
    module.add_class::<keyed::Store>()?;
    module.add_class::<progress::Progress>()?;
    module.add_class::<publisher::Publisher>()?;
    module.add_class::<subscriber::Subscriber>()?;
    module.add_class::<subscriber::Reserved>()?;
    module.add_function(wrap_pyfunction!(names::shard_key, module)?)?;
    module.add_function(wrap_pyfunction!(names::name_of, module)?)?;
    module.add_function(wrap_pyfunction!(names::match_names, module)?)?;
    module.add_function(wrap_pyfunction!(names::plain_names, module)?)?;
    module.add_function(wrap_pyfunction!(tensor::copy_views, module)?)?;
    module.add_function(wrap_pyfunction!(checkpoint::save_checkpoint, module)?)?;
    module.add_function(wrap_pyfunction!(checkpoint::load_checkpoint, module)?)
}
