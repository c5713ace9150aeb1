//! What a version has in it, for a subscriber that doesn't know beforehand.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use actix_mesh_dtype::Dtype;

use super::manifest::Manifest;

/// One published tensor, whole, however the trainer's ranks have it cut.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorInfo {
    /// Its published names, of which a tied tensor has several.
    pub names: Vec<String>,
    /// Its type after the publisher's cast.
    pub dtype: Dtype,
    /// Its whole shape.
    pub shape: Vec<usize>,
}

/// Every tensor that any rank has a part of, in the order of their names.
pub(super) fn catalog(manifests: &[Arc<Manifest>]) -> Vec<TensorInfo> {
    let mut seen = HashSet::new();
    let mut layouts = BTreeMap::new();

    let parts = manifests.iter().flat_map(|manifest| &manifest.parts);
    for part in parts.filter(|part| !part.is_rounded) {
        let unseen = part.names.iter().filter(|name| seen.insert(*name));
        let names: Vec<_> = unseen.cloned().collect();

        if !names.is_empty() {
            layouts.insert(names, &part.layout);
        }
    }

    let tensors = layouts.into_iter().map(|(names, layout)| TensorInfo {
        names,
        dtype: layout.dtype,
        shape: layout.global.clone(),
    });
    tensors.collect()
}
