//! Reads one safetensors file. Each tensor gets memory of its own, so it is aligned wherever it
//! lay in the file.

use std::{collections::BTreeMap, fs::File, io::Read, os::unix::fs::FileExt, path::Path};

use actix_mesh_runtime::in_parallel;
use actix_rdma::RdmaClient;
use safetensors::tensor::{Metadata, TensorInfo};

use super::{
    diagnose::{file_error, recognize_wrong_file, unreadable},
    format::{LENGTH_BYTES, MAX_HEADER, from_safetensors},
};
use crate::{
    error::{Error, Result},
    progress::Tracker,
    tensor::{StateDict, Tensor},
};

/// Enough of a file's start to tell what kind of file it is.
const PEEK_BYTES: u64 = 64;

/// What one file has.
pub(super) struct Contents {
    pub tensors: StateDict,
    pub metadata: BTreeMap<String, String>,
}

pub(super) fn load(rdma: &RdmaClient, path: &Path, progress: &Tracker) -> Result<Contents> {
    let file = OpenFile::open(path)?;
    let data_start = file.find_data_start()?;
    let header = file.read_header(data_start)?;
    progress.advance(data_start as usize);

    let entries: Vec<_> = header.tensors().into_iter().collect();
    let tensors = in_parallel(&entries, header.data_len(), |(name, info)| {
        let tensor = file.read_tensor(rdma, data_start, name, info, progress)?;
        Ok::<_, Error>((name.clone(), tensor))
    })?;

    Ok(Contents {
        tensors: tensors.into_iter().collect(),
        metadata: header.metadata().clone().into_iter().flatten().collect(),
    })
}

struct OpenFile<'a> {
    file: File,
    path: &'a Path,
    len: u64,
}

impl<'a> OpenFile<'a> {
    fn open(path: &'a Path) -> Result<Self> {
        // Opening a pipe would wait for a writer.
        if !path.metadata().map_err(unreadable(path))?.is_file() {
            return Err(file_error(path, "it is not a regular file"));
        }

        let file = File::open(path).map_err(unreadable(path))?;
        let len = file.metadata().map_err(unreadable(path))?.len();
        Ok(Self { file, path, len })
    }

    /// Where the header ends and the tensors' bytes begin.
    fn find_data_start(&self) -> Result<u64> {
        let mut start = Vec::new();
        let mut peek = (&self.file).take(PEEK_BYTES);
        peek.read_to_end(&mut start)
            .map_err(unreadable(self.path))?;

        if let Some(header_len) = plausible_header_len(&start) {
            return Ok(LENGTH_BYTES + header_len);
        }

        Err(match recognize_wrong_file(&start) {
            Some(reason) => file_error(self.path, reason),
            None if self.len < LENGTH_BYTES => self.truncated(LENGTH_BYTES),
            None => file_error(self.path, "it is not a safetensors file"),
        })
    }

    /// Parses the header, and checks that the file is exactly as long as that says.
    fn read_header(&self, data_start: u64) -> Result<Metadata> {
        if self.len < data_start {
            return Err(self.truncated(data_start));
        }

        let mut json = vec![0; (data_start - LENGTH_BYTES) as usize];
        self.read_at(LENGTH_BYTES, &mut json)?;
        let header: Metadata = serde_json::from_slice(&json).map_err(|error| {
            file_error(
                self.path,
                format!("its safetensors header is invalid: {error}"),
            )
        })?;

        let expected_len = data_start.saturating_add(header.data_len() as u64);
        if self.len < expected_len {
            return Err(self.truncated(expected_len));
        }
        if self.len > expected_len {
            let extra = self.len - expected_len;
            let reason =
                format!("it has {extra} bytes more than its header says; download it again");
            return Err(file_error(self.path, reason));
        }
        Ok(header)
    }

    fn read_tensor(
        &self,
        rdma: &RdmaClient,
        data_start: u64,
        name: &str,
        info: &TensorInfo,
        progress: &Tracker,
    ) -> Result<Tensor> {
        let (start, end) = info.data_offsets;
        let mut buffer = rdma.alloc_private(end - start)?;

        let mut offset = data_start + start as u64;
        for part in buffer.chunks_mut(progress.step()) {
            self.read_at(offset, part)?;
            offset += part.len() as u64;
            progress.advance(part.len());
        }

        let Some(dtype) = from_safetensors(info.dtype) else {
            let reason = format!(
                "{name:?} has the dtype {}, which is not supported",
                info.dtype
            );
            return Err(file_error(self.path, reason));
        };
        Tensor::new(buffer, dtype, &info.shape)
            .map_err(|error| file_error(self.path, format!("{name:?}: {error}")))
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.file
            .read_exact_at(buffer, offset)
            .map_err(unreadable(self.path))
    }

    fn truncated(&self, needed: u64) -> Error {
        let len = self.len;
        let reason =
            format!("it is truncated: {len} bytes of at least {needed}; download it again");
        file_error(self.path, reason)
    }
}

/// The header's length, if a safetensors file could begin with `start`.
fn plausible_header_len(start: &[u8]) -> Option<u64> {
    let (length, json) = start.split_first_chunk()?;
    let header_len = u64::from_le_bytes(*length);

    let may_be_json = matches!(json.trim_ascii_start(), [] | [b'{', ..]);
    (header_len <= MAX_HEADER && may_be_json).then_some(header_len)
}
