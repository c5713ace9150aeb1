//! The memory that gets and pulls are writing to now. It holds no one value, so it is not put, saved or published.

use std::{ops::Range, sync::Arc};

use actix_tensor_store::{StateDict, Tensor};
use parking_lot::Mutex;
use pyo3::{exceptions::PyValueError, prelude::*};

use crate::process::PerProcess;

/// Addresses, sorted, with those that overlap merged.
type Ranges = Arc<[Range<usize>]>;

static FILLING: PerProcess<Mutex<Vec<Ranges>>> = PerProcess::new();

fn addresses(tensor: &Tensor) -> Range<usize> {
    let start = tensor.region().as_ptr().addr();
    start..start + tensor.region().len()
}

/// Lists some tensors until it is dropped.
pub(super) struct Filling(Ranges);

impl Filling {
    pub fn of<'a>(py: Python<'_>, tensors: impl Iterator<Item = &'a Tensor>) -> Self {
        let mut ranges: Vec<_> = tensors
            .map(addresses)
            .filter(|range| !range.is_empty())
            .collect();
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, merged| {
            let overlaps = next.start < merged.end;
            if overlaps {
                merged.end = merged.end.max(next.end);
            }
            overlaps
        });

        let ranges = Ranges::from(ranges);
        if !ranges.is_empty() {
            FILLING
                .get_or_init(py, Mutex::default)
                .lock()
                .push(ranges.clone());
        }
        Self(ranges)
    }

    pub async fn during<T>(self, work: impl Future<Output = T>) -> T {
        work.await
    }
}

impl Drop for Filling {
    fn drop(&mut self) {
        if let Some(filling) = FILLING.get().filter(|_| !self.0.is_empty()) {
            filling.lock().retain(|other| !Arc::ptr_eq(other, &self.0));
        }
    }
}

pub(super) fn check_settled(tensors: &StateDict) -> PyResult<()> {
    let filling = FILLING.get().map(|filling| filling.lock().clone());
    for ranges in filling.unwrap_or_default() {
        for (name, tensor) in tensors {
            let own = addresses(tensor);
            let next = ranges.partition_point(|range| range.end <= own.start);
            if !own.is_empty() && ranges.get(next).is_some_and(|range| range.start < own.end) {
                return Err(PyValueError::new_err(format!(
                    "{name:?} is being filled by a get or a pull; wait for that to end first"
                )));
            }
        }
    }
    Ok(())
}
