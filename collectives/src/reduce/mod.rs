//! The arithmetic of reductions, on plain bytes.

mod lanes;
mod mean;
mod vector;

use std::fmt;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use self::lanes::{Bits, Combine, Number};
pub(crate) use self::mean::Mean;
use crate::Dtype;

/// How a reduction combines the ranks' elements.
///
/// Integers wrap. A NaN in any input gives NaN, for `Min` and `Max` too, and -0 counts as less than +0.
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
    /// The sum divided by the number of ranks. Integers and `f16` are summed in a wider type, so they can't
    /// overflow. Integers round towards zero.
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

/// One reduction of one type. It is commutative to the bit, so two ranks that swap their operands agree.
#[derive(Clone, Copy)]
pub(crate) struct Kernel {
    /// The bytes in one of the elements that `combine` takes.
    pub width: usize,
    /// Folds its second argument into its first.
    pub combine: Combine,
    pub mean: Option<Mean>,
}

impl Kernel {
    /// `None` for a bitwise reduction of floats.
    pub fn new(dtype: Dtype, reduction: Reduction) -> Option<Self> {
        match dtype {
            Dtype::U8 => integer::<u8, i64>(reduction),
            Dtype::U16 => integer::<u16, i64>(reduction),
            Dtype::U32 => integer::<u32, i64>(reduction),
            Dtype::U64 => integer::<u64, i128>(reduction),
            Dtype::I8 => integer::<i8, i64>(reduction),
            Dtype::I16 => integer::<i16, i64>(reduction),
            Dtype::I32 => integer::<i32, i64>(reduction),
            Dtype::I64 => integer::<i64, i128>(reduction),
            Dtype::F16 => number::<f16, f32>(reduction),
            Dtype::BF16 => number::<bf16, bf16>(reduction),
            Dtype::F32 => number::<f32, f32>(reduction),
            Dtype::F64 => number::<f64, f64>(reduction),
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

fn number<T: Number + mean::Widen<Wide>, Wide: Number>(reduction: Reduction) -> Option<Kernel> {
    Some(match reduction {
        Reduction::Sum => Kernel::of::<T>(T::SUM),
        Reduction::Product => Kernel::of::<T>(T::PRODUCT),
        Reduction::Min => Kernel::of::<T>(T::LEAST),
        Reduction::Max => Kernel::of::<T>(T::GREATEST),
        Reduction::Average => Kernel {
            mean: Some(Mean::of::<T, Wide>()),
            ..Kernel::of::<Wide>(Wide::SUM)
        },
        Reduction::BitAnd | Reduction::BitOr | Reduction::BitXor => return None,
    })
}

fn integer<T: Number + mean::Widen<Wide>, Wide: Number>(reduction: Reduction) -> Option<Kernel> {
    match reduction {
        Reduction::BitAnd => Some(Kernel::of::<T>(Bits::AND)),
        Reduction::BitOr => Some(Kernel::of::<T>(Bits::OR)),
        Reduction::BitXor => Some(Kernel::of::<T>(Bits::XOR)),
        arithmetic => number::<T, Wide>(arithmetic),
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
            let (a, b) = (bytes(), bytes());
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
            f32::from_ne_bytes(
                combined(Dtype::F32, reduction, &a.to_ne_bytes(), &b.to_ne_bytes())
                    .try_into()
                    .unwrap(),
            )
        };
        assert!(
            ARITHMETIC
                .iter()
                .all(|&reduction| of(reduction, 1.0, f32::NAN).is_nan())
        );
        assert!(of(Reduction::Min, 0.0, -0.0).is_sign_negative());
        assert!(of(Reduction::Max, -0.0, 0.0).is_sign_positive());
    }
}
