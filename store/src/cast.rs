//! Conversions between float types, rounded to the nearest even as torch does.

use std::borrow::Cow;

use half::{bf16, f16};

use crate::Dtype;

/// The types that convert to each other.
pub(crate) fn is_castable(dtype: Dtype) -> bool {
    matches!(dtype, Dtype::F32 | Dtype::BF16 | Dtype::F16)
}

/// `from` and `to` are equal, or both castable.
pub(crate) fn cast(bytes: Cow<'_, [u8]>, from: Dtype, to: Dtype) -> Cow<'_, [u8]> {
    if from == to {
        return bytes;
    }
    let wide = match from {
        Dtype::BF16 => map(&bytes, |[low, high]| [0, 0, low, high]).into(),
        Dtype::F16 => map(&bytes, |half| {
            f16::from_le_bytes(half).to_f32().to_le_bytes()
        })
        .into(),
        _ => bytes,
    };
    match to {
        Dtype::BF16 => map(&wide, |single| {
            bf16::from_f32(f32::from_le_bytes(single)).to_le_bytes()
        })
        .into(),
        Dtype::F16 => map(&wide, |single| {
            f16::from_f32(f32::from_le_bytes(single)).to_le_bytes()
        })
        .into(),
        _ => wide,
    }
}

fn map<const FROM: usize, const TO: usize>(
    bytes: &[u8],
    convert: impl Fn([u8; FROM]) -> [u8; TO],
) -> Vec<u8> {
    bytes
        .as_chunks()
        .0
        .iter()
        .map(|element| convert(*element))
        .collect::<Vec<_>>()
        .into_flattened()
}
