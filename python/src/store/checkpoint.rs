//! Saves and loads safetensors files.

use std::{collections::BTreeMap, panic::resume_unwind, path::PathBuf};

use actix_tensor_store::Checkpoint;
use pyo3::prelude::*;

use super::{
    progress::Progress,
    tensor::{Views, all_fetched, state_dict},
};
use crate::{convert::none, future::Future, process::rdma_client};

#[pyfunction]
pub(super) fn save_checkpoint(
    py: Python<'_>,
    path: PathBuf,
    views: Views<'_>,
    metadata: BTreeMap<String, String>,
    progress: Option<&Progress>,
) -> PyResult<Future> {
    let mut checkpoint = Checkpoint::from(state_dict(views));
    checkpoint.metadata = metadata;

    let progress = progress.map(|progress| progress.0.clone());
    let save = on_a_thread(move || match progress {
        Some(progress) => checkpoint.save_with_progress(path, &progress),
        None => checkpoint.save(path),
    });
    Future::spawn(py, save, none)
}

/// Gives the tensors, and each file's metadata.
#[pyfunction]
pub(super) fn load_checkpoint(
    py: Python<'_>,
    path: PathBuf,
    progress: Option<&Progress>,
) -> PyResult<Future> {
    let rdma = rdma_client(py)?;
    let progress = progress.map(|progress| progress.0.clone());
    let load = on_a_thread(move || match progress {
        Some(progress) => Checkpoint::load_with_progress(rdma, path, &progress),
        None => Checkpoint::load(rdma, path),
    });

    Future::spawn(py, load, |py, loaded| {
        Ok((all_fetched(py, loaded.tensors)?, loaded.metadata_by_file))
    })
}

/// Keeps file I/O from holding up the background thread's other futures.
async fn on_a_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(output) => output,
        Err(failed) => resume_unwind(failed.into_panic()),
    }
}
