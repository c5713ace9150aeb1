//! Writes one safetensors file, a piece at a time.

use std::{
    cmp::Reverse,
    fs::{File, Permissions},
    io::{self, BufWriter, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use safetensors::tensor::{Metadata, TensorInfo};

use super::{Checkpoint, MAX_HEADER, problem};
use crate::{Error, Tensor, error::Result};

pub(super) fn save(checkpoint: &Checkpoint, path: &Path) -> Result<()> {
    let mut tensors: Vec<_> = checkpoint.tensors.iter().collect();
    // The widest come first, so that each is aligned for readers that map the file.
    tensors.sort_by_key(|(_, tensor)| Reverse(tensor.dtype().bitsize()));
    let header = header(checkpoint, &tensors)?;

    let failed = |error: io::Error| problem(path, format!("it can't be written: {error}"));
    let folder = path
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."));
    let permissions = path
        .metadata()
        .map_or(Permissions::from_mode(0o666), |old| old.permissions());
    let draft = tempfile::Builder::new()
        .permissions(permissions)
        .tempfile_in(folder)
        .map_err(failed)?;
    let mut out = BufWriter::new(draft.as_file());
    out.write_all(&(header.len() as u64).to_le_bytes())
        .and_then(|()| out.write_all(&header))
        .map_err(failed)?;
    for (_, tensor) in tensors {
        for piece in tensor.pieces() {
            out.write_all(&tensor.gather(&piece)?).map_err(failed)?;
        }
    }
    out.into_inner()
        .map_err(io::IntoInnerError::into_error)
        .and_then(File::sync_all)
        .map_err(failed)?;
    draft
        .persist(path)
        .map_err(|refused| failed(refused.error))?;
    File::open(folder)
        .and_then(|folder| folder.sync_all())
        .map_err(failed)
}

fn header(checkpoint: &Checkpoint, tensors: &[(&String, &Tensor)]) -> Result<Vec<u8>> {
    let (mut entries, mut end) = (Vec::new(), 0);
    for &(name, tensor) in tensors {
        if tensor.shape() != tensor.global_shape() {
            return Err(Error::mismatch(
                name,
                "it is one shard; put all in the store, and save what a get returns",
            ));
        }
        if name == "__metadata__" {
            return Err(Error::mismatch(
                name,
                "safetensors keeps that name for itself; rename the tensor",
            ));
        }
        let data_offsets = (end, end + tensor.byte_len());
        entries.push((
            name.clone(),
            TensorInfo {
                dtype: super::dtype::to_safetensors(tensor.dtype())
                    .expect("safetensors has every type"),
                shape: tensor.shape().to_vec(),
                data_offsets,
            },
        ));
        end = data_offsets.1;
    }
    let text = (!checkpoint.metadata.is_empty())
        .then(|| checkpoint.metadata.clone().into_iter().collect());
    let header = Metadata::new(text, entries).map_err(|error| Error::Invalid(error.to_string()))?;
    let mut json =
        serde_json::to_vec(&header).map_err(|error| Error::Invalid(error.to_string()))?;
    json.resize(json.len().next_multiple_of(8), b' ');
    if json.len() as u64 > MAX_HEADER {
        let size = json.len();
        return Err(Error::Invalid(format!(
            "the names and metadata take {size} bytes, and safetensors allows {MAX_HEADER}; save large values as tensors"
        )));
    }
    Ok(json)
}
