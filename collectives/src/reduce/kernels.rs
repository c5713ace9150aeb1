//! Element-wise loops, written without branches so that the compiler vectorises them.

use half::{bf16, f16, slice::HalfFloatSliceExt};

use super::simd::with_simd;
use crate::element::sealed::Plain;

/// Folds the elements of its second argument into those of its first, which is as long.
pub(crate) type Combine = fn(&mut [u8], &[u8]);

/// A type that has the arithmetic reductions.
pub(super) trait Number: Plain {
    const SUM: Combine;
    const PRODUCT: Combine;
    const LEAST: Combine;
    const GREATEST: Combine;
}

/// Replaces each element of `into` with `op` of it and its counterpart in `from`.
#[inline(always)]
fn zip<T: Plain>(into: &mut [u8], from: &[u8], op: impl Fn(T, T) -> T) {
    with_simd(
        #[inline(always)]
        || {
            let ours = into.chunks_exact_mut(size_of::<T>());
            let theirs = from.chunks_exact(size_of::<T>());

            for (ours, theirs) in ours.zip(theirs) {
                op(T::load(ours), T::load(theirs)).store(ours);
            }
        },
    );
}

/// Bitwise reductions don't depend on the integers' width.
pub(super) struct Bitwise;

impl Bitwise {
    pub const AND: Combine = |into, from| zip(into, from, |a: u8, b| a & b);
    pub const OR: Combine = |into, from| zip(into, from, |a: u8, b| a | b);
    pub const XOR: Combine = |into, from| zip(into, from, |a: u8, b| a ^ b);
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Number for $type {
            const SUM: Combine = |into, from| zip(into, from, Self::wrapping_add);
            const PRODUCT: Combine = |into, from| zip(into, from, Self::wrapping_mul);
            const LEAST: Combine = |into, from| zip(into, from, Self::min);
            const GREATEST: Combine = |into, from| zip(into, from, Self::max);
        }
    )*};
}

integers!(u8, u16, u32, u64, i8, i16, i32, i64, i128);

/// Float operations whose bits don't depend on the operands' order: there is one NaN, and -0 is
/// less than +0.
trait Symmetric {
    fn sum(self, other: Self) -> Self;
    fn product(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
}

macro_rules! symmetric {
    ($($type:ty),*) => {$(
        impl Symmetric for $type {
            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                if (self + other).is_nan() { Self::NAN } else { self + other }
            }

            #[inline(always)]
            fn product(self, other: Self) -> Self {
                if (self * other).is_nan() { Self::NAN } else { self * other }
            }

            #[inline(always)]
            fn least(self, other: Self) -> Self {
                // The two picks differ only for zeros of both signs, where `|` keeps the minus.
                let pick = |a: Self, b: Self| if a < b { a } else { b }.to_bits();
                let least = Self::from_bits(pick(self, other) | pick(other, self));

                if self.is_nan() | other.is_nan() { Self::NAN } else { least }
            }

            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                // Likewise, `&` drops the minus.
                let pick = |a: Self, b: Self| if a > b { a } else { b }.to_bits();
                let greatest = Self::from_bits(pick(self, other) & pick(other, self));

                if self.is_nan() | other.is_nan() { Self::NAN } else { greatest }
            }
        }
    )*};
}

symmetric!(f32, f64);

/// Computes in `f32`. That has more than twice the digits of either half type, so rounding twice
/// gives the correctly rounded result.
#[inline(always)]
fn zip_bf16(into: &mut [u8], from: &[u8], op: impl Fn(f32, f32) -> f32) {
    // The conversions of `half` branch on NaN, which keeps the loop scalar. These need not, since
    // the one NaN that `op` gives survives rounding.
    let widen = |bits: u16| f32::from_bits(u32::from(bits) << 16);
    let round_to_even = |bits: u32| {
        let is_odd = (bits >> 16) & 1;
        (bits.wrapping_add(0x7fff + is_odd) >> 16) as u16
    };

    zip(into, from, |a, b| {
        round_to_even(op(widen(a), widen(b)).to_bits())
    });
}

/// Computes in `f32` too. It goes block by block, because only the slice conversions of `half` use
/// the processor's own instructions.
#[inline(always)]
fn zip_f16(into: &mut [u8], from: &[u8], op: impl Fn(f32, f32) -> f32) {
    const BLOCK: usize = 512;

    let mut halves = [f16::ZERO; BLOCK];
    let mut ours = [0.0; BLOCK];
    let mut theirs = [0.0; BLOCK];

    for (into, from) in into.chunks_mut(2 * BLOCK).zip(from.chunks(2 * BLOCK)) {
        let count = into.len() / 2;
        let halves = &mut halves[..count];
        let ours = &mut ours[..count];
        let theirs = &mut theirs[..count];

        // The bytes may be unaligned, so they pass through `halves` on their way in and out.
        for (bytes, wide) in [(&*into, &mut *ours), (from, &mut *theirs)] {
            for (half, bytes) in halves.iter_mut().zip(bytes.chunks_exact(2)) {
                *half = f16::load(bytes);
            }
            halves.convert_to_f32_slice(wide);
        }

        for (ours, theirs) in ours.iter_mut().zip(theirs) {
            *ours = op(*ours, *theirs);
        }

        halves.convert_from_f32_slice(ours);
        for (half, bytes) in halves.iter().zip(into.chunks_exact_mut(2)) {
            half.store(bytes);
        }
    }
}

macro_rules! floats {
    ($($type:ty: $zip:expr),*) => {$(
        impl Number for $type {
            const SUM: Combine = |into, from| $zip(into, from, Symmetric::sum);
            const PRODUCT: Combine = |into, from| $zip(into, from, Symmetric::product);
            const LEAST: Combine = |into, from| $zip(into, from, Symmetric::least);
            const GREATEST: Combine = |into, from| $zip(into, from, Symmetric::greatest);
        }
    )*};
}

floats!(f16: zip_f16, bf16: zip_bf16, f32: zip::<f32>, f64: zip::<f64>);
