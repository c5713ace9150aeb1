//! Checks that ranks which put the same elements gave them the same values, before all but one
//! copy is dropped.
//!
//! The copies may be on different volumes, so they are compared by checksums that the volumes make.

use std::{
    collections::{HashMap, hash_map::Entry},
    rc::Rc,
};

use actix_mesh::ActorId;
use futures_util::future::try_join_all;

use super::{
    account::Blob,
    catalog::Items,
    protocol::Scope,
    volume::{BlobPart, Checksums},
};
use crate::{
    error::{Error, Result},
    geometry::Block,
};

/// Elements that two ranks have both put.
struct Overlap<'a> {
    name: &'a str,
    blobs: [&'a Blob; 2],
    block: Block,
}

/// One blob's copy of an overlap.
#[derive(Clone, Copy)]
struct Replica<'a> {
    name: &'a str,
    blob: &'a Blob,
    block: &'a Block,
}

/// The blob's id, and the block. Overlaps that have a replica in common need its checksum once.
type ReplicaId<'a> = (u64, &'a Block);

impl Overlap<'_> {
    fn replicas(&self) -> [Replica<'_>; 2] {
        self.blobs.map(|blob| Replica {
            name: self.name,
            blob,
            block: &self.block,
        })
    }
}

impl<'a> Replica<'a> {
    fn id(&self) -> ReplicaId<'a> {
        (self.blob.id(), self.block)
    }
}

/// Fails if any replicas differ. Each item's shards must be known to be of one tensor, and to
/// cover it.
pub(super) async fn compare(scope: &Scope, joined: &Items) -> Result<()> {
    // Values that are no tensors have been compared already, by their digests.
    let mut overlaps = Vec::new();
    for (name, item) in joined {
        if item.is_tensor() {
            find_overlaps(name, &item.blobs, &mut overlaps);
        }
    }

    let checksums = checksums(scope, &overlaps).await?;

    for overlap in &overlaps {
        let [one, other] = overlap.replicas();
        if checksums[&one.id()] != checksums[&other.id()] {
            let ranks = [one.blob.rank, other.blob.rank];
            return Err(Error::ranks_disagree(&scope.label(overlap.name), ranks));
        }
    }
    Ok(())
}

fn find_overlaps<'a>(name: &'a str, blobs: &'a [Rc<Blob>], overlaps: &mut Vec<Overlap<'a>>) {
    let mut add = |one: &'a Blob, other: &'a Blob| {
        if let Some(block) = one.layout.grid.block.intersect(&other.layout.grid.block) {
            let blobs = [one, other];
            overlaps.push(Overlap { name, blobs, block });
        }
    };

    // Blobs of the very same block are each compared with the first of them.
    let mut first_by_block: HashMap<&Block, &Blob> = HashMap::new();
    let mut distinct: Vec<&Blob> = Vec::new();
    for blob in blobs {
        match first_by_block.entry(&blob.layout.block) {
            Entry::Occupied(first) => add(first.get(), blob),
            Entry::Vacant(first) => {
                first.insert(blob);
                distinct.push(blob);
            }
        }
    }

    // Blocks that cover a tensor overlap only if they have more elements than it does. That spares
    // the usual put the search through all pairs.
    let in_blocks: usize = distinct.iter().map(|blob| blob.layout.block.len()).sum();
    let in_tensor: usize = blobs[0].layout.global.iter().product();
    if in_blocks > in_tensor {
        for (index, one) in distinct.iter().enumerate() {
            for other in &distinct[index + 1..] {
                add(one, other);
            }
        }
    }
}

/// The checksum of every replica. Each volume is asked once.
async fn checksums<'a>(
    scope: &Scope,
    overlaps: &'a [Overlap<'a>],
) -> Result<HashMap<ReplicaId<'a>, u32>> {
    let mut by_volume: HashMap<&ActorId, HashMap<ReplicaId, Replica>> = HashMap::new();
    for replica in overlaps.iter().flat_map(Overlap::replicas) {
        let on_volume = by_volume.entry(replica.blob.volume().id()).or_default();
        on_volume.insert(replica.id(), replica);
    }

    let questions = by_volume
        .into_values()
        .map(|replicas| ask_volume(scope, replicas.into_values().collect()));
    let answers = try_join_all(questions).await?;
    Ok(answers.into_iter().flatten().collect())
}

/// Asks for the checksums of `replicas`, which are all on one volume. There is at least one.
async fn ask_volume<'a>(
    scope: &Scope,
    replicas: Vec<Replica<'a>>,
) -> Result<Vec<(ReplicaId<'a>, u32)>> {
    let part = |replica: &Replica| BlobPart {
        blob: replica.blob.id(),
        layout: replica.blob.layout.clone(),
        block: replica.block.clone(),
    };
    let question = Checksums(replicas.iter().map(part).collect());

    let volume = replicas[0].blob.volume();
    let checksums = match volume.send(question).await {
        Ok(answer) => answer?,
        Err(error) => {
            return Err(Error::PutFailed {
                key: scope.label(replicas[0].name),
                volume: volume.id().clone().into(),
                reason: error.fault().to_string(),
            });
        }
    };
    Ok(replicas.iter().map(Replica::id).zip(checksums).collect())
}
