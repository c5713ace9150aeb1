//! The steps before and after the sum that makes an average.

use half::{bf16, f16};

use crate::element::sealed::Plain;

/// A type whose average is summed in `Wide`.
pub(super) trait Widen<Wide>: Plain {
    fn widen(self) -> Wide;
    fn mean(sum: Wide, ranks: usize) -> Self;
}

macro_rules! by_cast {
    ($($type:ty => $wide:ty),*) => {$(
        impl Widen<$wide> for $type {
            #[inline(always)]
            fn widen(self) -> $wide {
                self.into()
            }

            #[inline(always)]
            fn mean(sum: $wide, ranks: usize) -> Self {
                (sum / ranks as $wide) as Self
            }
        }
    )*};
}

by_cast!(u8 => i64, u16 => i64, u32 => i64, u64 => i128);
by_cast!(i8 => i64, i16 => i64, i32 => i64, i64 => i128);
by_cast!(f32 => f32, f64 => f64);

impl Widen<f32> for f16 {
    fn widen(self) -> f32 {
        self.to_f32()
    }

    fn mean(sum: f32, ranks: usize) -> Self {
        Self::from_f32(sum / ranks as f32)
    }
}

// It has the range of an `f32`, so a wider sum would overflow no later.
impl Widen<bf16> for bf16 {
    fn widen(self) -> bf16 {
        self
    }

    fn mean(sum: bf16, ranks: usize) -> Self {
        Self::from_f32(sum.to_f32() / ranks as f32)
    }
}

/// The two conversions of one type.
#[derive(Clone, Copy)]
pub(crate) struct Mean {
    /// Fills its first argument with the second's elements, widened.
    pub widen: fn(&mut [u8], &[u8]),
    /// Fills its first argument with the second's sums, divided by the third.
    pub divide: fn(&mut [u8], &[u8], usize),
}

impl Mean {
    pub(super) fn of<T: Widen<Wide>, Wide: Plain>() -> Self {
        Self {
            widen: |into, from| map(into, from, T::widen),
            divide: |into, from, ranks| map(into, from, |sum| T::mean(sum, ranks)),
        }
    }
}

/// Fills `into` with `op` of each element of `from`.
#[inline(always)]
fn map<A: Plain, B: Plain>(into: &mut [u8], from: &[u8], op: impl Fn(A) -> B) {
    let outputs = into.chunks_exact_mut(size_of::<B>());
    let inputs = from.chunks_exact(size_of::<A>());

    for (output, input) in outputs.zip(inputs) {
        op(A::load(input)).store(output);
    }
}
