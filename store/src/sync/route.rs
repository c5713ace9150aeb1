//! A subscriber's plan for one set of publishers. It is made once, and serves every pull from them.

use std::{
    collections::{HashMap, hash_map::Entry},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
    sync::Arc,
};

use actix_mesh::{ProcId, RemoteAddr};
use actix_rdma::Handle;

use super::{
    manifest::{Grant, Manifest, Part},
    source::Source,
};
use crate::{
    Error, StateDict, Tensor,
    error::Result,
    geometry::Block,
    tensor::untie,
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

/// The tensors that a subscriber fills.
pub(super) struct Destination {
    /// Of each tensor: more than one if they are tied.
    names: Vec<Vec<String>>,
    pub tensors: Arc<[Tensor]>,
    may_cast: bool,
}

impl Destination {
    pub fn new(tensors: &StateDict, may_cast: bool) -> Result<Self> {
        tensors
            .iter()
            .try_for_each(|(name, tensor)| tensor.check_destination(name))?;
        let (names, tensors): (_, Vec<_>) = untie(tensors).into_iter().unzip();
        Ok(Self {
            names,
            tensors: tensors.into(),
            may_cast,
        })
    }

    pub fn layout(&self) -> u64 {
        fingerprint((
            &self.names,
            self.tensors
                .iter()
                .map(|tensor| &tensor.layout)
                .collect::<Vec<_>>(),
        ))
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
    pub ranks: Vec<RemoteAddr<Source>>,
    pub manifests: Vec<Arc<Manifest>>,
    pub tensors: Arc<[Tensor]>,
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
        dest: &Destination,
        (ranks, manifests): (Vec<RemoteAddr<Source>>, Vec<Arc<Manifest>>),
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
            tensors: dest.tensors.clone(),
            shares: Vec::new(),
            moves: Vec::new(),
            echoes: Vec::new(),
            chunks: Vec::new(),
        };
        (route.shares, route.echoes) = route.share_out(dest, &is_far)?;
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
            &self.tensors[share.dest].layout,
            moves,
        );
    }

    #[expect(clippy::type_complexity)]
    fn share_out(
        &self,
        dest: &Destination,
        is_far: &[bool],
    ) -> Result<(Vec<Share>, Vec<(usize, usize)>)> {
        let mut published = HashMap::<_, Vec<_>>::new();
        for source in 0..self.sources.len() {
            self.part(source)
                .names
                .iter()
                .for_each(|name| published.entry(name).or_default().push(source));
        }
        let (mut shares, mut echoes, mut read, spread) =
            (Vec::new(), Vec::new(), HashMap::new(), fresh_id() as usize);
        for (index, (names, tensor)) in dest.names.iter().zip(&*dest.tensors).enumerate() {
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
            let needed = share_out(name, (index, &tensor.layout), &offers, dest.may_cast)?;
            match read.entry((sources, tensor.dtype() as u32, &tensor.layout.block)) {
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
        let total: usize = self.tensors.iter().map(Tensor::byte_len).sum();
        let limit = (total / CHUNKS).clamp(CHUNK_BYTES.0, CHUNK_BYTES.1);
        let (mut chunks, mut chunk) = (Vec::new(), Chunk::default());
        for shares in self.shares.chunk_by(|one, next| one.dest == next.dest) {
            let (dest, layout) = (shares[0].dest, &self.tensors[shares[0].dest].layout);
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

    pub fn checksum(&self, chunk: &Chunk) -> Result<u32> {
        let mut sum = crc32fast::Hasher::new();
        for (dest, block) in &chunk.pieces {
            sum.update(&self.tensors[*dest].gather(block)?);
        }
        Ok(sum.finalize())
    }

    pub fn checksums(&self) -> Result<Vec<u32>> {
        in_parallel(
            &self.chunks,
            self.chunks.iter().map(|chunk| chunk.len).sum(),
            |chunk| self.checksum(chunk),
        )
    }

    pub fn has_echoes(&self) -> bool {
        !self.echoes.is_empty()
    }

    pub fn echo(&self) -> Result<()> {
        self.echoes
            .iter()
            .try_for_each(|(read, twin)| self.tensors[*twin].copy_from(&self.tensors[*read]))
    }
}
