//! Lets the regions that are made of one object, call after call, share their NIC registrations.
//!
//! For host memory the engine does that alone. A GPU's driver doesn't tell when memory is freed, so
//! `actix_mesh._registrations` keeps those with the tensor's storage. That happens only in a
//! process that has a NIC to use.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use actix_mesh_runtime::PerProcess;
use actix_rdma::{Rdma, Region, Transport};
use pyo3::{prelude::*, sync::PyOnceLock};

use crate::{callback::call, process};

/// A group may run on another proc than the process's own.
static A_GROUP_HAS_VERBS: AtomicBool = AtomicBool::new(false);

/// The registrations of one range of a GPU's memory. It doesn't keep that memory alive.
#[pyclass(frozen, weakref, module = "actix_mesh._native")]
pub(super) struct Registrations(actix_rdma::Registrations);

#[pymethods]
impl Registrations {
    #[new]
    fn new() -> Self {
        Self(actix_rdma::Registrations::default())
    }
}

/// To be called with the transports of each new group.
pub(crate) fn note_transports(transports: &[Transport]) {
    if transports.contains(&Transport::Verbs) {
        A_GROUP_HAS_VERBS.store(true, Relaxed);
    }
}

fn has_verbs() -> bool {
    static OWN_PROC_HAS_VERBS: PerProcess<bool> = PerProcess::new();

    let own = process::started().is_some_and(|proc| {
        *OWN_PROC_HAS_VERBS.get_or_init(|| {
            Rdma::of(proc).is_ok_and(|rdma| rdma.transports().contains(&Transport::Verbs))
        })
    });
    own || A_GROUP_HAS_VERBS.load(Relaxed)
}

/// Has a new region of `object` share the registrations of earlier and later ones.
pub(super) fn keep(region: Region, object: &Bound<'_, PyAny>) -> PyResult<Region> {
    static KEPT_FOR: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

    if !region.is_on_device() {
        return Ok(region.keeping_registrations());
    }
    if !has_verbs() {
        return Ok(region);
    }

    let kept_for = KEPT_FOR.import(object.py(), "actix_mesh._registrations", "kept_for")?;
    let kept = call(kept_for, (object, region.as_ptr().addr(), region.len()))?;
    Ok(match kept.extract::<Option<Bound<'_, Registrations>>>()? {
        Some(kept) => region.with_registrations(&kept.get().0),
        None => region,
    })
}
