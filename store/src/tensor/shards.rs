//! Several shards of one tensor in one state dict.

/// What follows the tensor's own name. No model has it in a name.
const MARK: char = '\0';

/// The key for the shard number `index` of the tensor `name`, in a [`StateDict`](crate::StateDict)
/// that has several shards of it. Publishers, subscribers and puts and gets of state dicts all take
/// such an entry as a part of `name`.
///
/// ```
/// use actix_tensor_store::{Dtype, StateDict, Tensor, shard_key};
///
/// // The second of two ranks has its half of the gate rows, and then its half of the up rows.
/// let fused = Tensor::new(vec![0; 4 * 8], Dtype::U8, &[4, 8])?;
/// let gate = fused.slice(&[0..2, 0..8])?.shard_of(&[8, 8], &[2, 0])?;
/// let up = fused.slice(&[2..4, 0..8])?.shard_of(&[8, 8], &[6, 0])?;
///
/// let model = StateDict::from([(shard_key("gate_up", 0), gate), (shard_key("gate_up", 1), up)]);
/// # Ok::<(), actix_tensor_store::Error>(())
/// ```
pub fn shard_key(name: &str, index: usize) -> String {
    format!("{name}{MARK}{index}")
}

/// The name of the tensor that a state dict's key is for. It undoes [`shard_key`].
pub fn name_of(key: &str) -> &str {
    match key.rsplit_once(MARK) {
        Some((name, index)) if index.parse::<usize>().is_ok() => name,
        _ => key,
    }
}

/// The same for several keys. The names are sorted, and none comes twice.
pub(crate) fn names_of<'a>(keys: impl IntoIterator<Item = &'a String>) -> Vec<String> {
    let mut names = Vec::from_iter(keys.into_iter().map(|key| name_of(key).to_owned()));
    names.sort_unstable();
    names.dedup();
    names
}
