//! Quantises matrices to 8-bit floats, in square blocks that each have a scale.
//!
//! The format is that of DeepSeek-V3's and Qwen3's FP8 checkpoints. The arithmetic is that of the
//! quantiser in `transformers`, step by step in `f32`, so that the bits are the same.

use actix_mesh_dtype::Dtype;

use super::view::Tensor;
use crate::{
    cast::{is_castable, widen},
    error::{Error, Result},
    geometry::{Block, Layout},
};

/// A block's rows, and its columns.
const SIDE: usize = 128;
/// A strip is one row of at most this many blocks, which fits in a core's cache.
const STRIP_BLOCKS: usize = 4;
/// The largest finite `F8_E4M3`.
const LARGEST: f32 = 448.0;

/// The name that a tensor's scales are published under.
pub(crate) fn scales_name(name: &str) -> String {
    format!("{name}_scale_inv")
}

/// The layouts of the quantised elements of a shard, and of its scales. Errors call it `name`.
pub(crate) fn layouts(name: &str, source: &Layout) -> Result<(Layout, Layout)> {
    let refuse = |reason: String| Error::mismatch(name, reason);
    let Layout { global, block, .. } = source;

    if !is_castable(source.dtype) || global.len() < 2 {
        return Err(refuse(format!(
            "only matrices of F32, BF16 or F16 can be quantised, and it is {} of shape {global:?}; \
             leave it out of those that are chosen for FP8",
            source.dtype
        )));
    }

    let mut scales_global = global.clone();
    for dim in matrix_dims(block) {
        let is_border = |at: usize| at.is_multiple_of(SIDE) || at == global[dim];
        let range = block.range(dim);

        let is_aligned = is_border(range.start) && is_border(range.end);
        if !is_aligned && !block.is_empty() {
            return Err(refuse(format!(
                "this rank's part {block} cuts through FP8's blocks of {SIDE} x {SIDE}; shard it \
                 at multiples of {SIDE}, or publish it whole from an iterator"
            )));
        }
        scales_global[dim] = global[dim].div_ceil(SIDE);
    }

    let scales = Layout::packed(Dtype::F32, &scales_global, scales_of(block)).map_err(refuse)?;
    Ok((source.repacked(Dtype::F8_E4M3), scales))
}

/// The last two. Those before them count matrices, such as experts'.
fn matrix_dims(block: &Block) -> [usize; 2] {
    let dims = block.shape.len();
    [dims - 2, dims - 1]
}

/// Where the scales of some whole blocks are.
fn scales_of(block: &Block) -> Block {
    let mut scales = block.clone();
    for dim in matrix_dims(block) {
        scales.offset[dim] /= SIDE;
        scales.shape[dim] = scales.shape[dim].div_ceil(SIDE);
    }

    // An empty shard may lie anywhere.
    if block.is_empty() {
        scales.shape.fill(0);
    }
    scales
}

/// Cuts a shard that [`layouts`] has accepted into strips.
pub(crate) fn strips(shard: &Block) -> Vec<Block> {
    let mut steps = vec![1; shard.shape.len()];
    let [rows, columns] = matrix_dims(shard);
    steps[rows] = SIDE;
    steps[columns] = SIDE * STRIP_BLOCKS;

    let cuts = steps.iter().enumerate();
    let cuts = cuts.map(|(dim, step)| shard.range(dim).step_by(*step).collect());
    shard.cut_at(&Vec::from_iter(cuts))
}

/// The elements and the scales of one strip of `source`, each as a shard of its whole.
pub(crate) fn quantize(source: &Tensor, strip: &Block) -> Result<(Tensor, Tensor)> {
    let values = widen(&source.gather(strip)?, source.dtype());
    let [_, last] = matrix_dims(strip);
    let columns = strip.shape[last];

    // Without its sign, a float's bits are in the order of its size, and a NaN's come last.
    let mut largest = [0; STRIP_BLOCKS];
    for row in values.chunks(columns) {
        for (values, largest) in row.chunks(SIDE).zip(&mut largest) {
            let sizes = values.iter().map(|value| value.abs().to_bits() as i32);
            *largest = sizes.fold(*largest, i32::max);
        }
    }
    let factors = largest.map(|bits| factor_for(f32::from_bits(bits as u32)));

    let mut bytes = vec![0; values.len()];
    for (row, bytes) in values.chunks(columns).zip(bytes.chunks_mut(columns)) {
        for ((values, bytes), factor) in row.chunks(SIDE).zip(bytes.chunks_mut(SIDE)).zip(factors) {
            for (value, byte) in values.iter().zip(bytes) {
                *byte = to_e4m3(value * factor);
            }
        }
    }

    let scales = scales_of(strip);
    let inverses = factors[..scales.len()].iter().map(|factor| factor.recip());
    let inverses: Vec<_> = inverses.flat_map(f32::to_le_bytes).collect();

    let whole_scales = scales_of(&Block::whole(source.global_shape())).shape;
    Ok((
        Tensor::new(bytes, Dtype::F8_E4M3, &strip.shape)?
            .shard_of(source.global_shape(), &strip.offset)?,
        Tensor::new(inverses, Dtype::F32, &scales.shape)?
            .shard_of(&whole_scales, &scales.offset)?,
    ))
}

/// What a block's elements are multiplied by, given the largest. Torch divides a number by a tensor
/// in these two steps. A block of zeros, or of numbers too small to scale, is left as it is.
fn factor_for(largest: f32) -> f32 {
    let factor = largest.recip() * LARGEST;
    if factor.is_finite() { factor } else { 1.0 }
}

/// Rounds to the nearest even, and gives the largest finite number for anything beyond it.
#[inline(always)]
fn to_e4m3(value: f32) -> u8 {
    const NAN: u32 = 0x7f;
    const SMALLEST_NORMAL: f32 = 1.0 / 64.0;
    /// The `f32`s just above this are as far apart as the subnormal numbers are.
    const GRID: f32 = 16384.0;
    const DROPPED_BITS: u32 = 20;
    const BIAS_DIFFERENCE: u32 = (127 - 7) << 23;

    let size = value.abs();
    let size = if size < LARGEST { size } else { LARGEST };

    let subnormal = (size + GRID).to_bits() - GRID.to_bits();
    let rebiased = size.to_bits().wrapping_sub(BIAS_DIFFERENCE);
    let nearly_half = (1 << (DROPPED_BITS - 1)) - 1;
    let normal =
        rebiased.wrapping_add(nearly_half + (rebiased >> DROPPED_BITS & 1)) >> DROPPED_BITS;

    let finite = if size < SMALLEST_NORMAL {
        subnormal
    } else {
        normal
    };
    let unsigned = if value.is_nan() { NAN } else { finite };
    (unsigned | value.to_bits() >> 31 << 7) as u8
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value_of(code: u8) -> f32 {
        let fraction = f32::from(code & 7) / 8.0;
        match code >> 3 {
            0 => fraction / 64.0,
            exponent => (1.0 + fraction) * 2f32.powi(i32::from(exponent) - 7),
        }
    }

    #[test]
    fn each_value_goes_to_its_nearest_code_and_a_tie_to_the_even_one() {
        for code in 0..0x7e {
            let middle = value_of(code).midpoint(value_of(code + 1));

            assert_eq!(to_e4m3(value_of(code)), code);
            assert_eq!(to_e4m3(-value_of(code)), code | 0x80);
            assert_eq!(to_e4m3(middle.next_down()), code);
            assert_eq!(to_e4m3(middle), code.next_multiple_of(2));
            assert_eq!(to_e4m3(middle.next_up()), code + 1);
        }

        let extremes = [LARGEST, 1e9, f32::NEG_INFINITY, f32::NAN];
        assert_eq!(extremes.map(to_e4m3), [0x7e, 0x7e, 0xfe, 0x7f]);
    }
}
