//! Conversions between float types, rounded to the nearest even as torch does.

use std::borrow::Cow;

use actix_mesh_dtype::Dtype;
use half::{bf16, f16};

/// Whether it is one of the types that convert to each other.
pub(crate) fn is_castable(dtype: Dtype) -> bool {
    matches!(dtype, Dtype::F32 | Dtype::BF16 | Dtype::F16)
}

/// Converts packed elements, by way of `F32`. `from` and `to` must be equal, or both castable.
pub(crate) fn cast(bytes: Cow<'_, [u8]>, from: Dtype, to: Dtype) -> Cow<'_, [u8]> {
    if from == to {
        return bytes;
    }

    let wide = match from {
        Dtype::BF16 => map_elements(&bytes, bf16_to_f32).into(),
        Dtype::F16 => map_elements(&bytes, f16_to_f32).into(),
        _ => bytes,
    };

    match to {
        Dtype::BF16 => map_elements(&wide, f32_to_bf16).into(),
        Dtype::F16 => map_elements(&wide, f32_to_f16).into(),
        _ => wide,
    }
}

fn map_elements<const FROM: usize, const TO: usize>(
    bytes: &[u8],
    convert: impl Fn([u8; FROM]) -> [u8; TO],
) -> Vec<u8> {
    let (elements, _) = bytes.as_chunks();
    let converted: Vec<_> = elements.iter().map(|element| convert(*element)).collect();
    converted.into_flattened()
}

/// A bfloat16 is the upper half of an `f32`.
#[inline]
fn bf16_to_f32([low, high]: [u8; 2]) -> [u8; 4] {
    [0, 0, low, high]
}

#[inline]
fn f16_to_f32(bytes: [u8; 2]) -> [u8; 4] {
    f16::from_le_bytes(bytes).to_f32().to_le_bytes()
}

#[inline]
fn f32_to_bf16(bytes: [u8; 4]) -> [u8; 2] {
    bf16::from_f32(f32::from_le_bytes(bytes)).to_le_bytes()
}

#[inline]
fn f32_to_f16(bytes: [u8; 4]) -> [u8; 2] {
    f16::from_f32(f32::from_le_bytes(bytes)).to_le_bytes()
}
