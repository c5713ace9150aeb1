//! Reads one safetensors file. Each tensor gets memory of its own, so it is aligned wherever it lay in the file.

use std::{fs::File, io::Read, os::unix::fs::FileExt, path::Path};

use actix_rdma::RdmaClient;
use safetensors::tensor::Metadata;

use super::{Checkpoint, MAX_HEADER, impostor, problem, unreadable};
use crate::{Tensor, error::Result, worker::in_parallel};

pub(super) fn load(rdma: &RdmaClient, path: &Path) -> Result<Checkpoint> {
    // Opening a pipe would wait for a writer.
    if !path.metadata().map_err(unreadable(path))?.is_file() {
        return Err(problem(path, "it is not a regular file"));
    }
    let file = File::open(path).map_err(unreadable(path))?;
    let (header, data_start) = read_header(&file, path)?;
    let entries: Vec<_> = header.tensors().into_iter().collect();
    let tensors = in_parallel(&entries, header.data_len(), |(name, info)| {
        let (start, end) = info.data_offsets;
        let mut buffer = rdma.alloc_private(end - start)?;
        file.read_exact_at(&mut buffer, data_start + start as u64)
            .map_err(unreadable(path))?;
        let unknown = || {
            problem(
                path,
                format!(
                    "{name:?} has the dtype {}, which is not supported",
                    info.dtype
                ),
            )
        };
        let tensor = Tensor::new(
            buffer,
            super::dtype::from_safetensors(info.dtype).ok_or_else(unknown)?,
            &info.shape,
        );
        Ok((
            name.clone(),
            tensor.map_err(|error| problem(path, format!("{name:?}: {error}")))?,
        ))
    })?;
    let metadata = header.metadata().clone().into_iter().flatten().collect();
    Ok(Checkpoint {
        tensors: tensors.into_iter().collect(),
        metadata,
        ..Checkpoint::default()
    })
}

fn read_header(file: &File, path: &Path) -> Result<(Metadata, u64)> {
    let len = file.metadata().map_err(unreadable(path))?.len();
    let truncated = |needed: u64| {
        problem(
            path,
            format!("it is truncated: {len} bytes of at least {needed}; download it again"),
        )
    };
    let mut start = Vec::new();
    file.take(64)
        .read_to_end(&mut start)
        .map_err(unreadable(path))?;
    let plausible = start
        .split_first_chunk()
        .map(|(size, json)| (u64::from_le_bytes(*size), json.trim_ascii_start()));
    let plausible = plausible.filter(|(size, json)| {
        *size <= MAX_HEADER && json.first().is_none_or(|first| *first == b'{')
    });
    let Some((header_len, _)) = plausible else {
        return Err(match impostor(&start) {
            None if len < 8 => truncated(8),
            known => problem(path, known.unwrap_or("it is not a safetensors file")),
        });
    };
    let data_start = 8 + header_len;
    if len < data_start {
        return Err(truncated(data_start));
    }
    let mut json = vec![0; header_len as usize];
    file.read_exact_at(&mut json, 8).map_err(unreadable(path))?;
    let header: Metadata = serde_json::from_slice(&json)
        .map_err(|error| problem(path, format!("its safetensors header is invalid: {error}")))?;
    match data_start.saturating_add(header.data_len() as u64) {
        needed if len < needed => Err(truncated(needed)),
        needed if len > needed => Err(problem(
            path,
            format!(
                "it has {} bytes more than its header says; download it again",
                len - needed
            ),
        )),
        _ => Ok((header, data_start)),
    }
}
