//! A checkpoint, as its users see it.

use std::{collections::BTreeMap, path::Path};

use actix_rdma::RdmaClient;

use super::{diagnose::file_error, locate, read, write};
use crate::{
    error::Result,
    progress::{Progress, Tracker},
    tensor::StateDict,
};

/// The tensors of a safetensors file, or of all the files of a sharded one. Loading and saving
/// block the thread.
///
/// ```
/// use actix_tensor_store::{Checkpoint, Dtype, StateDict, Tensor};
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// # let proc = actix_mesh::Proc::builder().plugin(actix_rdma::Rdma::default()).start().await?;
/// # let rdma = actix_rdma::Rdma::of(&proc)?;
/// # let folder = tempfile::tempdir()?;
/// let bias = Tensor::from_bytes(&rdma, Dtype::U8, &[3], &[1, 2, 3])?;
/// let checkpoint = Checkpoint::from(StateDict::from([("bias".into(), bias)]));
/// checkpoint.save(folder.path().join("model.safetensors"))?;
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
    /// That of each file that was loaded. `metadata` is their union, in which a later file's
    /// entries win.
    pub metadata_by_file: Vec<BTreeMap<String, String>>,
}

impl Checkpoint {
    /// Reads a safetensors file, a sharded index, or a folder with one of either, into host memory
    /// that is the caller's own, across a fork too.
    pub fn load(rdma: &RdmaClient, path: impl AsRef<Path>) -> Result<Self> {
        Self::read(rdma, path.as_ref(), &Tracker::default())
    }

    /// Like [`load`](Self::load), and another thread can see how much of the files it has read.
    pub fn load_with_progress(
        rdma: &RdmaClient,
        path: impl AsRef<Path>,
        progress: &Progress,
    ) -> Result<Self> {
        Self::read(rdma, path.as_ref(), &Tracker::of(progress))
    }

    fn read(rdma: &RdmaClient, path: &Path, progress: &Tracker) -> Result<Self> {
        let shards = Vec::from_iter(locate::shards(path)?);

        // A file that can't be read fails in its turn, with the reason.
        let files = shards.iter().filter_map(|(file, _)| file.metadata().ok());
        progress.begin(|| files.map(|file| file.len() as usize).sum());

        let mut whole = Self::default();
        for (file, listed) in shards {
            let mut shard = read::load(rdma, &file, progress)?;

            // Where several shards have a tensor, the index decides.
            for name in listed {
                let Some(tensor) = shard.tensors.remove(&name) else {
                    let reason = format!(
                        "it lacks {name:?}, which the index says it has; download both again"
                    );
                    return Err(file_error(&file, reason));
                };
                whole.tensors.insert(name, tensor);
            }
            for (name, unlisted) in shard.tensors {
                whole.tensors.entry(name).or_insert(unlisted);
            }

            whole.metadata.extend(shard.metadata.clone());
            whole.metadata_by_file.push(shard.metadata);
        }

        progress.finish();
        Ok(whole)
    }

    /// Writes one safetensors file. Whatever fails, `path` holds what it held before, or all of
    /// the new file.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        write::save(
            &self.tensors,
            &self.metadata,
            path.as_ref(),
            &Tracker::default(),
        )
    }

    /// Like [`save`](Self::save), and another thread can see how much of the tensors it has
    /// written. After the last byte, it still waits for the disk.
    pub fn save_with_progress(&self, path: impl AsRef<Path>, progress: &Progress) -> Result<()> {
        let progress = Tracker::of(progress);
        write::save(&self.tensors, &self.metadata, path.as_ref(), &progress)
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
