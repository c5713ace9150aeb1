//! The arithmetic of reductions, on plain bytes.

mod kernels;
mod mean;
mod simd;

use std::fmt;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use self::{
    kernels::{Bitwise, Combine, Number},
    mean::{Mean, Widen},
};
use crate::Dtype;

/// How a reduction combines the ranks' elements.
///
/// The integer types can be reduced, and so can `F16`, `BF16`, `F32` and `F64`. Reducing any other
/// [`Dtype`] fails on every rank as [`Error::Invalid`](crate::Error::Invalid).
///
/// Integers wrap. A NaN in any input gives NaN, for `Min` and `Max` too, and -0 counts as less than
/// +0.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Reduction {
    /// The sum.
    Sum,
    /// The product.
    Product,
    /// The least.
    Min,
    /// The greatest.
    Max,
    /// The sum divided by the number of ranks. Integers and `f16` are summed in a wider type, so
    /// they can't overflow. Integers round towards zero.
    Average,
    /// Bitwise and, of integers.
    BitAnd,
    /// Bitwise or, of integers.
    BitOr,
    /// Bitwise exclusive or, of integers.
    BitXor,
}

impl fmt::Display for Reduction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// Why a type lacks a reduction.
#[derive(Debug, thiserror::Error)]
pub(crate) enum NoKernel {
    #[error("{0} needs integers, not {1}")]
    NotInteger(Reduction, Dtype),
    #[error("{0} can be moved but not reduced; {cure}", cure = cure(*.0))]
    NotReducible(Dtype),
}

/// How to reduce a type that has no kernels.
fn cure(dtype: Dtype) -> &'static str {
    match dtype {
        Dtype::BOOL => "view it as U8, where Max is a logical or and Min a logical and",
        Dtype::C64 => "for a sum or an average, view it as twice as many F32",
        _ => "convert it to F16, BF16 or F32 first",
    }
}

/// One reduction of one type. It is commutative to the bit, so two ranks that swap their operands
/// agree.
#[derive(Clone, Copy)]
pub(crate) struct Kernel {
    /// The bytes in one of the elements that `combine` takes. For an average, that can be more
    /// than in the array's own.
    pub width: usize,
    pub combine: Combine,
    /// For an average, what is done before and after the sum.
    pub mean: Option<Mean>,
}

impl Kernel {
    pub fn new(dtype: Dtype, reduction: Reduction) -> Result<Self, NoKernel> {
        // The second type is the one in which an average is summed.
        let kernel = match dtype {
            Dtype::U8 => Self::integer::<u8, i64>(reduction),
            Dtype::U16 => Self::integer::<u16, i64>(reduction),
            Dtype::U32 => Self::integer::<u32, i64>(reduction),
            Dtype::U64 => Self::integer::<u64, i128>(reduction),
            Dtype::I8 => Self::integer::<i8, i64>(reduction),
            Dtype::I16 => Self::integer::<i16, i64>(reduction),
            Dtype::I32 => Self::integer::<i32, i64>(reduction),
            Dtype::I64 => Self::integer::<i64, i128>(reduction),
            Dtype::F16 => Self::arithmetic::<f16, f32>(reduction),
            Dtype::BF16 => Self::arithmetic::<bf16, bf16>(reduction),
            Dtype::F32 => Self::arithmetic::<f32, f32>(reduction),
            Dtype::F64 => Self::arithmetic::<f64, f64>(reduction),
            _ => return Err(NoKernel::NotReducible(dtype)),
        };

        kernel.ok_or(NoKernel::NotInteger(reduction, dtype))
    }

    /// Integers have the bitwise reductions as well as the arithmetic ones.
    fn integer<T: Number + Widen<Wide>, Wide: Number>(reduction: Reduction) -> Option<Self> {
        match reduction {
            Reduction::BitAnd => Some(Self::of::<T>(Bitwise::AND)),
            Reduction::BitOr => Some(Self::of::<T>(Bitwise::OR)),
            Reduction::BitXor => Some(Self::of::<T>(Bitwise::XOR)),
            _ => Self::arithmetic::<T, Wide>(reduction),
        }
    }

    /// `None` for a bitwise reduction.
    fn arithmetic<T: Number + Widen<Wide>, Wide: Number>(reduction: Reduction) -> Option<Self> {
        match reduction {
            Reduction::Sum => Some(Self::of::<T>(T::SUM)),
            Reduction::Product => Some(Self::of::<T>(T::PRODUCT)),
            Reduction::Min => Some(Self::of::<T>(T::LEAST)),
            Reduction::Max => Some(Self::of::<T>(T::GREATEST)),
            Reduction::Average => Some(Self {
                mean: Some(Mean::of::<T, Wide>()),
                ..Self::of::<Wide>(Wide::SUM)
            }),
            Reduction::BitAnd | Reduction::BitOr | Reduction::BitXor => None,
        }
    }

    fn of<T>(combine: Combine) -> Self {
        Self {
            width: size_of::<T>(),
            combine,
            mean: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ARITHMETIC: [Reduction; 4] = [
        Reduction::Sum,
        Reduction::Product,
        Reduction::Min,
        Reduction::Max,
    ];

    fn combined(dtype: Dtype, reduction: Reduction, a: &[u8], b: &[u8]) -> Vec<u8> {
        let mut into = a.to_vec();
        (Kernel::new(dtype, reduction).unwrap().combine)(&mut into, b);
        into
    }

    #[test]
    fn any_bits_combine_alike_in_either_order_and_at_any_position() {
        let mut rng = fastrand::Rng::with_seed(7);
        for dtype in [Dtype::F16, Dtype::BF16, Dtype::F32, Dtype::F64] {
            // Few byte values make for many NaNs, infinities and zeros of both signs.
            let mut bytes = || -> Vec<u8> {
                (0..dtype.size() * 5003)
                    .map(|_| [0, 0, 0x80, 0x7f, 0xff, 0x7c, rng.u8(..)][rng.usize(..7)])
                    .collect()
            };
            let a = bytes();
            let b = bytes();

            for reduction in ARITHMETIC {
                let whole = combined(dtype, reduction, &a, &b);
                let pairs = a.chunks(dtype.size()).zip(b.chunks(dtype.size()));
                let swapped: Vec<u8> = pairs
                    .flat_map(|(a, b)| combined(dtype, reduction, b, a))
                    .collect();
                assert!(whole == swapped, "{reduction} of {dtype}");
            }
        }
    }

    #[test]
    fn nan_wins_and_zeros_are_ordered() {
        let of = |reduction, a: f32, b: f32| {
            let bytes = combined(Dtype::F32, reduction, &a.to_ne_bytes(), &b.to_ne_bytes());
            f32::from_ne_bytes(bytes.try_into().unwrap())
        };

        for reduction in ARITHMETIC {
            assert!(of(reduction, 1.0, f32::NAN).is_nan());
        }
        assert!(of(Reduction::Min, 0.0, -0.0).is_sign_negative());
        assert!(of(Reduction::Max, -0.0, 0.0).is_sign_positive());
    }
}
