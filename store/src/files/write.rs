//! Writes one safetensors file, a piece at a time.
//!
//! The bytes go to a temporary file in the same folder, which takes the place of the old file only
//! once all of it is on disk.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    fs::{File, Permissions},
    io::{self, BufWriter, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use safetensors::tensor::{Metadata, TensorInfo};
use tempfile::NamedTempFile;

use super::{
    diagnose::file_error,
    format::{MAX_HEADER, to_safetensors},
};
use crate::{
    error::{Error, Result},
    progress::Tracker,
    tensor::{StateDict, Tensor},
};

pub(super) fn save(
    tensors: &StateDict,
    metadata: &BTreeMap<String, String>,
    path: &Path,
    progress: &Tracker,
) -> Result<()> {
    // The widest come first, so that each is aligned for readers that map the file.
    let mut tensors: Vec<_> = tensors.iter().collect();
    tensors.sort_by_key(|(_, tensor)| Reverse(tensor.dtype().bitsize()));
    let header = encode_header(&tensors, metadata)?;
    progress.begin(|| tensors.iter().map(|(_, tensor)| tensor.byte_len()).sum());

    let failed = |error: io::Error| file_error(path, format!("it can't be written: {error}"));
    let draft = create_draft(path).map_err(failed)?;

    let mut out = BufWriter::new(draft.as_file());
    let header_len = header.len() as u64;
    out.write_all(&header_len.to_le_bytes()).map_err(failed)?;
    out.write_all(&header).map_err(failed)?;
    for (_, tensor) in tensors {
        for piece in tensor.pieces() {
            let bytes = tensor.gather(&piece)?;
            out.write_all(&bytes).map_err(failed)?;
            progress.advance(bytes.len());
        }
    }
    out.flush().map_err(failed)?;
    drop(out);

    replace_durably(draft, path).map_err(failed)
}

fn folder_of(path: &Path) -> &Path {
    match path.parent() {
        Some(folder) if !folder.as_os_str().is_empty() => folder,
        _ => Path::new("."),
    }
}

/// A temporary file beside `path`, with the permissions of the file that it is to replace.
fn create_draft(path: &Path) -> io::Result<NamedTempFile> {
    let permissions = match path.metadata() {
        Ok(old) => old.permissions(),
        Err(_) => Permissions::from_mode(0o666),
    };

    tempfile::Builder::new()
        .permissions(permissions)
        .tempfile_in(folder_of(path))
}

/// Renames `draft` to `path`. The syncs see to it that a crash leaves the old file or the new.
fn replace_durably(draft: NamedTempFile, path: &Path) -> io::Result<()> {
    draft.as_file().sync_all()?;
    draft.persist(path)?;
    File::open(folder_of(path))?.sync_all()
}

/// The header of a file that has these tensors in this order.
fn encode_header(
    tensors: &[(&String, &Tensor)],
    metadata: &BTreeMap<String, String>,
) -> Result<Vec<u8>> {
    let mut entries = Vec::new();
    let mut start = 0;
    for &(name, tensor) in tensors {
        entries.push((name.clone(), describe(name, tensor, start)?));
        start += tensor.byte_len();
    }

    let text = (!metadata.is_empty()).then(|| metadata.clone().into_iter().collect());
    let header = Metadata::new(text, entries).map_err(|error| Error::Invalid(error.to_string()))?;
    let mut json =
        serde_json::to_vec(&header).map_err(|error| Error::Invalid(error.to_string()))?;

    // The padding aligns the tensors' bytes.
    json.resize(json.len().next_multiple_of(8), b' ');

    let size = json.len();
    if size as u64 > MAX_HEADER {
        return Err(Error::Invalid(format!(
            "the names and metadata take {size} bytes, and safetensors allows {MAX_HEADER}; save \
             large values as tensors"
        )));
    }
    Ok(json)
}

/// The header's entry for a tensor whose bytes begin at `start`, if a file can hold that tensor.
fn describe(name: &str, tensor: &Tensor, start: usize) -> Result<TensorInfo> {
    if tensor.shape() != tensor.global_shape() {
        let reason = "it is one shard; put all in the store, and save what a get returns";
        return Err(Error::mismatch(name, reason));
    }
    if name == "__metadata__" {
        let reason = "safetensors keeps that name for itself; rename the tensor";
        return Err(Error::mismatch(name, reason));
    }
    let Some(dtype) = to_safetensors(tensor.dtype()) else {
        let reason = format!("safetensors has no dtype {}; convert it", tensor.dtype());
        return Err(Error::mismatch(name, reason));
    };

    Ok(TensorInfo {
        dtype,
        shape: tensor.shape().to_vec(),
        data_offsets: (start, start + tensor.byte_len()),
    })
}
