//! Which bytes of which publisher each of a subscriber's tensors takes. It is worked out from names and layouts alone.

use std::{
    collections::{HashMap, hash_map::Entry},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
    sync::Arc,
};

use actix_mesh::ProcId;
use actix_rdma::Handle;

use super::{
    agree::Ranks,
    manifest::{Grant, Manifest, Part},
};
use crate::{
    Error, Tensor,
    error::Result,
    geometry::{Block, Layout},
    tensor::Distinct,
    transfer::{Move, Share, share_out},
    worker::{fresh_id, in_parallel},
};

/// A relay passes the model on in about this many chunks, so each hop of a chain adds about that fraction of the time.
const CHUNKS: usize = 256;
const CHUNK_BYTES: (usize, usize) = (128 << 10, 4 << 20);

/// The same in every process of one build.
pub(super) fn fingerprint(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

/// The same for subscribers that have the same tensors and shards.
pub(super) fn layout_of(weights: &Distinct) -> u64 {
    fingerprint((&weights.names, weights.layouts().collect::<Vec<_>>()))
}

/// The tensors that a subscriber fills, without their memory.
pub(super) struct Destination {
    /// Of each tensor: more than one if they are tied.
    names: Vec<Vec<String>>,
    layouts: Vec<Layout>,
    may_cast: bool,
}

impl Destination {
    pub fn new(weights: &Distinct, may_cast: bool) -> Self {
        Self {
            names: weights.names.clone(),
            layouts: weights.layouts().cloned().collect(),
            may_cast,
        }
    }
}

/// A stretch of the destination that is relayed and checksummed as one.
#[derive(Default)]
pub(super) struct Chunk {
    pieces: Vec<(usize, Block)>,
    len: usize,
    pub from_trainer: Vec<Move>,
    /// Its sources are the tensors of a subscriber with the same layout.
    pub from_relay: Vec<Move>,
}

pub(super) struct Route {
    pub ranks: Ranks,
    pub manifests: Vec<Arc<Manifest>>,
    dest: Destination,
    /// For each source: its rank, and its index among that rank's parts.
    pub sources: Vec<(usize, usize)>,
    /// In the order of their destinations.
    pub shares: Vec<Share>,
    pub moves: Vec<Move>,
    /// Pairs of a tensor that is read, and one that is tied to it only in the trainer and so is copied here.
    echoes: Vec<(usize, usize)>,
    /// Empty unless relays or deltas are in use.
    pub chunks: Vec<Chunk>,
    pub relays: bool,
}

impl Route {
    /// With `relays` unset, they are used if any rank is on another host than `home`.
    pub fn plan(
        dest: Destination,
        ranks: Ranks,
        manifests: Vec<Arc<Manifest>>,
        home: ProcId,
        relays: Option<bool>,
    ) -> Result<Self> {
        let is_far: Vec<_> = ranks
            .iter()
            .map(|rank| rank.id().proc().address().ip() != home.address().ip())
            .collect();
        let sources = manifests.iter().enumerate();
        let sources = sources
            .flat_map(|(rank, manifest)| (0..manifest.parts.len()).map(move |part| (rank, part)));
        let mut route = Self {
            relays: relays.unwrap_or(is_far.contains(&true)),
            sources: sources.collect(),
            ranks,
            manifests,
            dest,
            shares: Vec::new(),
            moves: Vec::new(),
            echoes: Vec::new(),
            chunks: Vec::new(),
        };
        (route.shares, route.echoes) = route.share_out(&is_far)?;
        let mut moves = Vec::new();
        route
            .shares
            .iter()
            .for_each(|share| route.plan_share(share, &mut moves));
        route.moves = moves;
        if route.relays || route.has_deltas() {
            route.chunks = route.cut();
        }
        Ok(route)
    }

    /// Whether it leads from these grants to these tensors.
    pub fn fits(&self, grants: &[Grant], weights: &Distinct) -> bool {
        let manifests = self.manifests.iter().map(|manifest| manifest.id);
        manifests.eq(grants.iter().map(|grant| grant.manifest))
            && self.dest.names == weights.names
            && self.dest.layouts.iter().eq(weights.layouts())
    }

    pub fn has_deltas(&self) -> bool {
        self.manifests.iter().any(|manifest| manifest.deltas)
    }

    pub fn part(&self, source: usize) -> &Part {
        let (rank, part) = self.sources[source];
        &self.manifests[rank].parts[part]
    }

    pub fn plan_share(&self, share: &Share, moves: &mut Vec<Move>) {
        share.plan(
            &self.part(share.source).layout,
            &self.dest.layouts[share.dest],
            moves,
        );
    }

    #[expect(clippy::type_complexity)]
    fn share_out(&self, is_far: &[bool]) -> Result<(Vec<Share>, Vec<(usize, usize)>)> {
        let dest = &self.dest;
        let mut published = HashMap::<_, Vec<_>>::new();
        for source in 0..self.sources.len() {
            self.part(source)
                .names
                .iter()
                .for_each(|name| published.entry(name).or_default().push(source));
        }
        let (mut shares, mut echoes, mut read, spread) =
            (Vec::new(), Vec::new(), HashMap::new(), fresh_id() as usize);
        for (index, (names, layout)) in dest.names.iter().zip(&dest.layouts).enumerate() {
            let mut found = names
                .iter()
                .filter_map(|name| published.get_key_value(name));
            let (name, sources) = found
                .next()
                .ok_or_else(|| Error::MissingKey(names[0].clone()))?;
            if let Some((other, _)) = found.find(|(_, others)| *others != sources) {
                return Err(Error::tied_only_here(name, other));
            }
            let mut offers: Vec<_> = sources
                .iter()
                .map(|source| (*source, &self.part(*source).layout))
                .collect();
            // Replicas on this host come first, and among equals each takes its turn.
            offers.rotate_left(spread.wrapping_add(index) % sources.len());
            offers.sort_by_key(|(source, _)| is_far[self.sources[*source].0]);
            let needed = share_out(name, (index, layout), &offers, dest.may_cast)?;
            match read.entry((sources, layout.dtype as u32, &layout.block)) {
                Entry::Occupied(twin) => echoes.push((*twin.get(), index)),
                Entry::Vacant(first) => {
                    first.insert(index);
                    shares.extend(needed);
                }
            }
        }
        Ok((shares, echoes))
    }

    /// Subscribers with the same layout and publishers cut alike.
    fn cut(&self) -> Vec<Chunk> {
        let total: usize = self
            .dest
            .layouts
            .iter()
            .map(|layout| layout.grid.byte_len())
            .sum();
        let limit = (total / CHUNKS).clamp(CHUNK_BYTES.0, CHUNK_BYTES.1);
        let (mut chunks, mut chunk) = (Vec::new(), Chunk::default());
        for shares in self.shares.chunk_by(|one, next| one.dest == next.dest) {
            let (dest, layout) = (shares[0].dest, &self.dest.layouts[shares[0].dest]);
            for block in layout.grid.block.split(limit / layout.grid.width) {
                let len = block.len() * layout.grid.width;
                if chunk.len + len > limit {
                    chunks.push(std::mem::take(&mut chunk));
                }
                for share in shares.iter().filter_map(|share| share.within(&block)) {
                    self.plan_share(&share, &mut chunk.from_trainer);
                }
                Share {
                    source: dest,
                    dest,
                    block: block.clone(),
                }
                .plan(layout, layout, &mut chunk.from_relay);
                chunk.pieces.push((dest, block));
                chunk.len += len;
            }
        }
        chunks.push(chunk);
        chunks
    }

    /// A handle to each source.
    pub fn handles(&self, grants: &[Grant]) -> Result<Vec<Handle>> {
        let mut handles = Vec::with_capacity(self.sources.len());
        self.manifests
            .iter()
            .zip(grants)
            .try_for_each(|(manifest, grant)| manifest.locate(grant, &mut handles))?;
        Ok(handles)
    }

    pub fn has_echoes(&self) -> bool {
        !self.echoes.is_empty()
    }
}

/// A route, and the memory that one pull fills by it.
#[derive(Clone)]
pub(super) struct Target {
    pub route: Arc<Route>,
    pub tensors: Arc<[Tensor]>,
}

impl Target {
    pub fn checksum(&self, chunk: &Chunk) -> Result<u32> {
        let mut sum = crc32fast::Hasher::new();
        for (dest, block) in &chunk.pieces {
            sum.update(&self.tensors[*dest].gather(block)?);
        }
        Ok(sum.finalize())
    }

    pub fn checksums(&self) -> Result<Vec<u32>> {
        let chunks = &self.route.chunks;
        let bytes = chunks.iter().map(|chunk| chunk.len).sum();
        in_parallel(chunks, bytes, |chunk| self.checksum(chunk))
    }

    pub fn echo(&self) -> Result<()> {
        for (read, twin) in &self.route.echoes {
            self.tensors[*twin].copy_from(&self.tensors[*read])?;
        }
        Ok(())
    }
}
