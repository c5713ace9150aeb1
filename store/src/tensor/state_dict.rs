//! Tensors by name, some of which may be tied: they are the same view of the same memory.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use actix_mesh_runtime::in_parallel;
use actix_rdma::{Exposure, RdmaClient, Region};

use super::view::Tensor;
use crate::{error::Result, geometry::Layout};

/// Tensors by name.
pub type StateDict = BTreeMap<String, Tensor>;

/// A state dict in which tied tensors appear once.
pub(crate) struct DistinctTensors {
    /// For each tensor, all the names that it has.
    pub names: Vec<Vec<String>>,
    pub tensors: Arc<[Tensor]>,
}

impl DistinctTensors {
    pub fn of(state_dict: &StateDict) -> Self {
        let mut names: Vec<Vec<String>> = Vec::new();
        let mut tensors = Vec::new();
        let mut index_by_view = HashMap::new();

        for (name, tensor) in state_dict {
            // Empty tensors have no memory to be told apart by, so their names do that.
            let name_if_empty = (tensor.byte_len() == 0).then_some(name);
            let view = (tensor.region().as_ptr(), &tensor.layout, name_if_empty);

            let index = *index_by_view.entry(view).or_insert(tensors.len());
            if index == tensors.len() {
                tensors.push(tensor.clone());
                names.push(Vec::new());
            }
            names[index].push(name.clone());
        }

        Self {
            names,
            tensors: tensors.into(),
        }
    }

    pub fn layouts(&self) -> impl Iterator<Item = &Layout> {
        self.tensors.iter().map(|tensor| &tensor.layout)
    }

    /// Whether these are exposures of exactly the tensors' memory, in the same order.
    pub fn are_exposed_by(&self, exposures: &[Exposure<Region>]) -> bool {
        let extent = |region: &Region| (region.as_ptr(), region.len());

        let own = self.tensors.iter().map(Tensor::region).map(extent);
        let exposed = exposures.iter().map(Exposure::region).map(extent);
        own.eq(exposed)
    }
}

/// Packed copies of the tensors, in one allocation of private host memory. Those that are tied
/// stay tied.
///
/// Use it where the tensors must be free to change while a put or a save of their present values
/// goes on.
pub fn copy_of(rdma: &RdmaClient, state_dict: &StateDict) -> Result<StateDict> {
    let DistinctTensors { names, tensors } = DistinctTensors::of(state_dict);

    // One allocation gets huge pages, which most tensors are too small for.
    let padded_len = |tensor: &Tensor| tensor.byte_len().next_multiple_of(64);
    let bytes = tensors
        .iter()
        .map(padded_len)
        .fold(0, usize::saturating_add);
    let memory = Region::from(rdma.alloc_private(bytes)?);

    let mut copies = Vec::new();
    let mut pieces = Vec::new();
    let mut start = 0;
    for (index, tensor) in tensors.iter().enumerate() {
        let packed = tensor.layout.repacked(tensor.dtype());
        copies.push(Tensor::over(&memory, start, packed)?);
        pieces.extend(tensor.pieces().into_iter().map(|piece| (index, piece)));
        start += padded_len(tensor);
    }

    in_parallel(&pieces, bytes, |(index, piece)| {
        copies[*index].copy_block_from(&tensors[*index], piece)
    })?;

    let mut copied = StateDict::new();
    for (names, copy) in names.into_iter().zip(copies) {
        for name in names {
            copied.insert(name, copy.clone());
        }
    }
    Ok(copied)
}
