//! Python objects to bytes and back. Small plain data skips the set-up that the general pickler
//! needs.

use bytes::Bytes;
use pyo3::{
    prelude::*,
    sync::PyOnceLock,
    types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple},
};

use crate::callback::call;

/// Looking through more objects than this costs more than it saves. It also ends the search in a
/// cycle.
const PLAIN_OBJECTS: usize = 64;

/// Whether the value holds only built-in types, in no more than `budget` objects.
fn is_plain(value: &Bound<'_, PyAny>, budget: &mut usize) -> bool {
    let Some(left) = budget.checked_sub(1) else {
        return false;
    };
    *budget = left;

    if let Ok(tuple) = value.cast_exact::<PyTuple>() {
        tuple.iter().all(|item| is_plain(&item, budget))
    } else if let Ok(dict) = value.cast_exact::<PyDict>() {
        dict.iter()
            .all(|(key, item)| is_plain(&key, budget) && is_plain(&item, budget))
    } else if let Ok(list) = value.cast_exact::<PyList>() {
        list.iter().all(|item| is_plain(&item, budget))
    } else {
        value.is_none()
            || value.is_exact_instance_of::<PyInt>()
            || value.is_exact_instance_of::<PyBytes>()
            || value.is_exact_instance_of::<PyString>()
            || value.is_exact_instance_of::<PyFloat>()
            || value.is_exact_instance_of::<PyBool>()
    }
}

pub(crate) fn dumps(value: &Bound<'_, PyAny>) -> PyResult<Bytes> {
    static PLAIN: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    static GENERAL: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

    let mut budget = PLAIN_OBJECTS;
    let dumps = if is_plain(value, &mut budget) {
        PLAIN.import(value.py(), "_pickle", "dumps")?
    } else {
        GENERAL.import(value.py(), "actix_mesh._pickling", "dumps")?
    };

    let pickled = call(dumps, (value,))?;
    Ok(Bytes::copy_from_slice(
        pickled.cast::<PyBytes>()?.as_bytes(),
    ))
}

/// Python's own `loads`.
pub(crate) fn loader(py: Python<'_>) -> PyResult<&Bound<'_, PyAny>> {
    static LOADS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    LOADS.import(py, "_pickle", "loads")
}

pub(crate) fn loads<'py>(py: Python<'py>, pickled: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    call(loader(py)?, (PyBytes::new(py, pickled),))
}
