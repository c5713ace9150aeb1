//! Safetensors files.

mod dtype;
mod locate;
mod read;
mod write;

use std::{collections::BTreeMap, fmt::Display, path::Path};

use actix_rdma::RdmaClient;

use crate::{Error, StateDict, error::Result};

/// The format's own limit.
const MAX_HEADER: u64 = 100_000_000;

/// The tensors of a safetensors file, or of all the files of a sharded one. Loading and saving block the thread.
///
/// ```
/// use actix_tensor_store::{Checkpoint, Dtype, StateDict, Tensor};
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// # let proc = actix_mesh::Proc::builder().plugin(actix_rdma::Rdma::default()).start().await?;
/// # let rdma = actix_rdma::Rdma::of(&proc)?;
/// # let folder = tempfile::tempdir()?;
/// let bias = Tensor::from_bytes(&rdma, Dtype::U8, &[3], &[1, 2, 3])?;
/// Checkpoint::from(StateDict::from([("bias".into(), bias)])).save(folder.path().join("model.safetensors"))?;
///
/// let loaded = Checkpoint::load(&rdma, folder.path())?;
/// assert_eq!(loaded.tensors["bias"].to_vec()?, [1, 2, 3]);
/// # Ok(()) }
/// ```
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Checkpoint {
    /// The tensors.
    pub tensors: StateDict,
    /// The text that the header has beside them.
    pub metadata: BTreeMap<String, String>,
    /// That of each file that was loaded. `metadata` is their union, in which a later file's entries win.
    pub metadata_by_file: Vec<BTreeMap<String, String>>,
}

impl Checkpoint {
    /// Reads a safetensors file, a sharded index, or a folder with one of either, into host memory that is the
    /// caller's own, across a fork too.
    pub fn load(rdma: &RdmaClient, path: impl AsRef<Path>) -> Result<Self> {
        let mut whole = Self::default();
        for (file, listed) in locate::shards(path.as_ref())? {
            let mut shard = read::load(rdma, &file)?;
            for name in listed {
                let lacking = || {
                    problem(
                        &file,
                        format!(
                            "it lacks {name:?}, which the index says it has; download both again"
                        ),
                    )
                };
                let tensor = shard.tensors.remove(&name).ok_or_else(lacking)?;
                whole.tensors.insert(name, tensor);
            }
            // Where several shards have a tensor, the index decides.
            for (name, unlisted) in shard.tensors {
                whole.tensors.entry(name).or_insert(unlisted);
            }
            whole.metadata.extend(shard.metadata.clone());
            whole.metadata_by_file.push(shard.metadata);
        }
        Ok(whole)
    }

    /// Writes one safetensors file. Whatever fails, `path` holds what it held before, or all of the new file.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        write::save(self, path.as_ref())
    }
}

impl From<StateDict> for Checkpoint {
    fn from(tensors: StateDict) -> Self {
        Self {
            tensors,
            ..Self::default()
        }
    }
}

fn problem(path: &Path, reason: impl Display) -> Error {
    // A file's own text can be in the reason, and must not break the line.
    Error::File {
        path: path.to_owned(),
        reason: reason.to_string().replace(char::is_control, " "),
    }
}

fn unreadable(path: &Path) -> impl Fn(std::io::Error) -> Error {
    move |error| match error.kind() {
        std::io::ErrorKind::NotFound if path.is_symlink() => {
            problem(path, "it is a link to nothing; download it again")
        }
        std::io::ErrorKind::NotFound => problem(path, "there is no such file or folder"),
        _ => problem(path, format!("it can't be read: {error}")),
    }
}

/// Recognises what people get in place of the file that they wanted.
fn impostor(start: &[u8]) -> Option<&'static str> {
    const KNOWN: [(&[u8], &str); 6] = [
        (
            b"version https://git-lfs",
            "it is a Git LFS pointer, not the file itself; run `git lfs pull`",
        ),
        (
            b"PK\x03\x04",
            "it is a zip archive, such as torch.save writes, not a safetensors file; convert it",
        ),
        (
            b"GGUF",
            "it is a GGUF file, not a safetensors file; convert it",
        ),
        (b"\x1f\x8b\x08", "it is compressed with gzip; unpack it"),
        (
            b"<!doctype",
            "it is a web page, not the file itself; download the raw file",
        ),
        (
            b"<html",
            "it is a web page, not the file itself; download the raw file",
        ),
    ];
    let start = start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(start);
    let begins = |magic: &[u8]| {
        start
            .get(..magic.len())
            .is_some_and(|start| start.eq_ignore_ascii_case(magic))
    };
    match KNOWN.iter().find(|(magic, _)| begins(magic)) {
        None if start.is_empty() => Some("it is empty; download it again"),
        found => found.map(|(_, reason)| *reason),
    }
}
