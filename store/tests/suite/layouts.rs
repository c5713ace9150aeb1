//! Random shards, and plain element-by-element slicing to hold the planner against.

use std::ops::Range;

use actix_mesh_integration::data::random;
use actix_tensor_store::{Dtype, Tensor};
use fastrand::Rng;

pub type Ranges = Vec<Range<usize>>;

/// A whole tensor in row-major order.
pub struct Whole {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

/// Where each element of `ranges` is, given the strides.
fn positions(ranges: &Ranges, strides: &[usize]) -> Vec<usize> {
    let mut positions = vec![0];
    for (range, stride) in ranges.iter().zip(strides) {
        let along_dim = |outer| range.clone().map(move |index| outer + index * stride);
        positions = positions.into_iter().flat_map(along_dim).collect();
    }
    positions
}

impl Whole {
    pub fn new(dtype: Dtype, shape: &[usize], seed: u64) -> Self {
        Self {
            dtype,
            shape: shape.to_vec(),
            bytes: random(shape.iter().product::<usize>() * dtype.bitsize() / 8, seed),
        }
    }

    pub fn random(rng: &mut Rng) -> Self {
        let dims = rng.usize(0..=4);
        let longest = [1, 3000, 700, 40, 12][dims];
        let shape: Vec<_> = (0..dims)
            .map(|_| rng.usize(1..=longest) >> rng.usize(0..3))
            .collect();
        Self::new(
            rng.choice([Dtype::U8, Dtype::BF16, Dtype::F32, Dtype::I64])
                .unwrap(),
            &shape,
            rng.u64(..),
        )
    }

    pub fn slice(&self, ranges: &Ranges) -> Vec<u8> {
        let strides: Vec<_> = (0..self.shape.len())
            .map(|dim| self.shape[dim + 1..].iter().product())
            .collect();
        let width = self.dtype.bitsize() / 8;
        positions(ranges, &strides)
            .into_iter()
            .flat_map(|at| &self.bytes[at * width..][..width])
            .copied()
            .collect()
    }

    /// Cuts it into one part for each rank: unevenly, along any dimensions, some parts empty and
    /// some replicated.
    pub fn partition(&self, ranks: usize, rng: &mut Rng) -> Vec<Ranges> {
        let mut parts: Vec<Ranges> = vec![self.shape.iter().map(|size| 0..*size).collect()];
        while parts.len() < ranks {
            let mut twin = rng.choice(&parts).unwrap().clone();
            if !twin.is_empty() && rng.u8(..5) > 0 {
                let dim = rng.usize(..twin.len());
                let index = parts.iter().position(|part| *part == twin).unwrap();
                let cut = rng.usize(twin[dim].start..=twin[dim].end);
                parts[index][dim].end = cut;
                twin[dim].start = cut;
            }
            parts.push(twin);
        }

        rng.shuffle(&mut parts);
        parts
    }
}

/// A shard in memory that is laid out at random, with noise in its gaps.
pub struct Shard {
    pub tensor: Tensor,
    pub ranges: Ranges,
    positions: Vec<usize>,
    noise: Vec<u8>,
}

impl Shard {
    /// It holds only noise.
    pub fn new(whole: &Whole, ranges: Ranges, rng: &mut Rng) -> Self {
        let (offset, shape): (Vec<_>, Vec<_>) = ranges
            .iter()
            .map(|range| (range.start, range.len()))
            .unzip();

        // Unless it is plain, its dimensions lie in any order, with gaps between them.
        let is_plain = rng.bool();
        let mut order: Vec<_> = (0..shape.len()).rev().collect();
        if !is_plain {
            rng.shuffle(&mut order);
        }

        let mut strides = vec![0; shape.len()];
        let mut span = 1;
        for dim in order {
            let gap = if is_plain {
                0
            } else {
                rng.choice([0, 0, 1, span.min(300)]).unwrap()
            };
            strides[dim] = span + gap;
            span = strides[dim] * shape[dim].max(1);
        }

        let noise = random(span * whole.dtype.bitsize() / 8, rng.u64(..));
        let tensor = Tensor::strided(noise.clone(), whole.dtype, &shape, &strides).unwrap();
        let positions = positions(&shape.iter().map(|size| 0..*size).collect(), &strides);
        Self {
            tensor: tensor.shard_of(&whole.shape, &offset).unwrap(),
            ranges,
            positions,
            noise,
        }
    }

    /// What its memory, gaps and all, is when it holds its part of `whole`.
    fn image(&self, whole: &Whole) -> Vec<u8> {
        let mut image = self.noise[..self.tensor.region().len()].to_vec();
        let width = whole.dtype.bitsize() / 8;
        for (at, element) in self
            .positions
            .iter()
            .zip(whole.slice(&self.ranges).chunks(width))
        {
            image[at * width..][..width].copy_from_slice(element);
        }
        image
    }

    pub fn fill(&self, whole: &Whole) {
        self.tensor
            .region()
            .write_at(0, &self.image(whole))
            .unwrap();
    }

    pub fn holds(&self, whole: &Whole) -> bool {
        self.tensor.region().to_vec().unwrap() == self.image(whole)
    }
}
