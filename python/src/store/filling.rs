//! The memory that gets and pulls are writing to now.
//!
//! Until they end, it holds a mix of old and new values, so it must not be put, saved or published.

use std::{ops::Range, sync::Arc};

use actix_mesh_runtime::PerProcess;
use actix_tensor_store::{StateDict, Tensor};
use parking_lot::Mutex;
use pyo3::{exceptions::PyValueError, prelude::*};

/// Addresses, sorted, with those that overlap merged.
type Ranges = Arc<[Range<usize>]>;

/// An entry for each get or pull that is running.
static FILLING: PerProcess<Mutex<Vec<Ranges>>> = PerProcess::new();

fn addresses(tensor: &Tensor) -> Range<usize> {
    let start = tensor.region().as_ptr().addr();
    start..start + tensor.region().len()
}

/// Lists some tensors until it is dropped.
pub(super) struct Filling(Ranges);

impl Filling {
    pub fn of<'a>(tensors: impl Iterator<Item = &'a Tensor>) -> Self {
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
            let filling = FILLING.get_or_init(Mutex::default);
            filling.lock().push(ranges.clone());
        }
        Self(ranges)
    }

    /// Keeps the tensors listed until `work` has ended or is dropped.
    pub async fn during<T>(self, work: impl Future<Output = T>) -> T {
        work.await
    }
}

impl Drop for Filling {
    fn drop(&mut self) {
        if !self.0.is_empty()
            && let Some(filling) = FILLING.get()
        {
            filling.lock().retain(|other| !Arc::ptr_eq(other, &self.0));
        }
    }
}

/// Fails if any of the tensors is being filled.
pub(super) fn check_settled(tensors: &StateDict) -> PyResult<()> {
    let Some(filling) = FILLING.get() else {
        return Ok(());
    };
    let filling = filling.lock().clone();

    for ranges in filling {
        for (name, tensor) in tensors {
            if overlaps(&ranges, addresses(tensor)) {
                return Err(PyValueError::new_err(format!(
                    "{name:?} is being filled by a get or a pull; wait for that to end first"
                )));
            }
        }
    }
    Ok(())
}

fn overlaps(ranges: &Ranges, other: Range<usize>) -> bool {
    // Only the first range that ends after `other` starts needs a look.
    let next = ranges.partition_point(|range| range.end <= other.start);
    !other.is_empty()
        && ranges
            .get(next)
            .is_some_and(|range| range.start < other.end)
}
