//! Checks that ranks which put the same elements gave them the same values, before all but one copy is dropped.

use std::{
    collections::{HashMap, hash_map::Entry},
    rc::Rc,
};

use actix_mesh::ActorId;
use futures_util::future::try_join_all;

use super::{
    catalog::Items,
    protocol::Scope,
    space::Blob,
    volume::{Checksums, Stretch},
};
use crate::{Error, error::Result, geometry::Block};

/// Elements that two ranks have both put.
struct Overlap<'a> {
    name: &'a str,
    blobs: [&'a Blob; 2],
    block: Block,
}

/// The shards of each item are known to be of one tensor, and to cover it.
pub(super) async fn compare(scope: &Scope, joined: &Items) -> Result<()> {
    let mut overlaps = Vec::new();
    for (name, item) in joined {
        if item.digest.is_none() {
            find_overlaps(name, &item.blobs, &mut overlaps);
        }
    }

    let sums = checksums(scope, &overlaps).await?;
    for Overlap { name, blobs, block } in &overlaps {
        let [one, other] = blobs.map(|blob| sums[&(blob.id(), block)]);
        if one != other {
            let ranks = blobs.map(|blob| blob.rank);
            return Err(Error::ranks_disagree(&scope.label(name), ranks));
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

    // Replicas of one box are each held against the first.
    let mut firsts: HashMap<&Block, &Blob> = HashMap::new();
    let mut distinct: Vec<&Blob> = Vec::new();
    for blob in blobs {
        match firsts.entry(&blob.layout.block) {
            Entry::Occupied(first) => add(first.get(), blob),
            Entry::Vacant(first) => distinct.push(first.insert(&**blob)),
        }
    }

    // Boxes that cover a tensor overlap only if they have more elements than it.
    let elements: usize = distinct.iter().map(|blob| blob.layout.block.len()).sum();
    if elements > blobs[0].layout.global.iter().product() {
        for (index, one) in distinct.iter().enumerate() {
            distinct[index + 1..]
                .iter()
                .for_each(|other| add(one, other));
        }
    }
}

/// By blob and block. Each volume is asked once.
async fn checksums<'a>(
    scope: &Scope,
    overlaps: &'a [Overlap<'a>],
) -> Result<HashMap<(u64, &'a Block), u32>> {
    let mut by_volume: HashMap<&ActorId, HashMap<_, _>> = HashMap::new();
    for overlap in overlaps {
        for blob in overlap.blobs {
            let wanted = by_volume.entry(blob.volume().id()).or_default();
            wanted.insert((blob.id(), &overlap.block), (blob, overlap.name));
        }
    }

    let mut answers = Vec::new();
    for wanted in by_volume.into_values() {
        let (keys, blobs): (Vec<_>, Vec<_>) = wanted.into_iter().unzip();
        let stretches = keys
            .iter()
            .zip(&blobs)
            .map(|((id, block), (blob, _))| Stretch {
                blob: *id,
                layout: blob.layout.clone(),
                block: Block::clone(block),
            });
        let (blob, name) = blobs[0];
        let answer = blob.volume().send(Checksums(stretches.collect()));
        answers.push(async move {
            let sums = answer.await.map_err(|error| Error::PutFailed {
                key: scope.label(name),
                volume: blob.volume().id().clone().into(),
                reason: error.fault().to_string(),
            })??;
            Ok::<_, Error>(keys.into_iter().zip(sums))
        });
    }
    Ok(try_join_all(answers).await?.into_iter().flatten().collect())
}
