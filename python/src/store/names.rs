//! The store's rules for names, for what Python syncs by itself.

use pyo3::prelude::*;

#[pyfunction]
pub(super) fn shard_key(name: &str, index: usize) -> String {
    actix_tensor_store::shard_key(name, index)
}

#[pyfunction]
pub(super) fn name_of(key: &str) -> &str {
    actix_tensor_store::name_of(key)
}

#[pyfunction]
pub(super) fn match_names(own: Vec<String>, published: Vec<String>) -> Vec<Option<String>> {
    let own: Vec<_> = own.iter().map(String::as_str).collect();
    let published: Vec<_> = published.iter().map(String::as_str).collect();

    let matches = actix_tensor_store::match_names(&own, &published).into_iter();
    matches.map(|name| name.map(str::to_owned)).collect()
}

#[pyfunction]
pub(super) fn plain_names(published: Vec<String>) -> Vec<Option<String>> {
    let published: Vec<_> = published.iter().map(String::as_str).collect();
    actix_tensor_store::plain_names(&published)
}
