//! The types of a tensor's elements. The tensor store and the collectives both export this one
//! [`Dtype`].

use std::fmt;

use serde::{Deserialize, Serialize};

/// The type of a tensor's elements, named and printed as in safetensors.
// The variants' order is their number on the wire, so new ones go last.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(non_camel_case_types)]
#[non_exhaustive]
pub enum Dtype {
    /// A truth value, in one byte.
    BOOL,
    /// `u8`.
    U8,
    /// `i8`.
    I8,
    /// `u16`.
    U16,
    /// `i16`.
    I16,
    /// `u32`.
    U32,
    /// `i32`.
    I32,
    /// `u64`.
    U64,
    /// `i64`.
    I64,
    /// An IEEE half-precision float.
    F16,
    /// A bfloat16: the upper half of an `f32`.
    BF16,
    /// `f32`.
    F32,
    /// `f64`.
    F64,
    /// A complex number made of two `f32`.
    C64,
    /// A 4-bit float, packed two to a byte.
    F4,
    /// A 6-bit float with 2 bits of exponent.
    F6_E2M3,
    /// A 6-bit float with 3 bits of exponent.
    F6_E3M2,
    /// An 8-bit float with 5 bits of exponent.
    F8_E5M2,
    /// An 8-bit float with 4 bits of exponent.
    F8_E4M3,
    /// An 8-bit power of two, used as a scale.
    F8_E8M0,
    /// Like `F8_E4M3`, with no negative zero.
    F8_E4M3FNUZ,
    /// Like `F8_E5M2`, with no infinity and no negative zero.
    F8_E5M2FNUZ,
}

impl Dtype {
    /// An element's size in bits.
    pub const fn bitsize(self) -> usize {
        match self {
            Self::F4 => 4,
            Self::F6_E2M3 | Self::F6_E3M2 => 6,
            Self::BOOL | Self::U8 | Self::I8 => 8,
            Self::F8_E5M2 | Self::F8_E4M3 | Self::F8_E8M0 => 8,
            Self::F8_E4M3FNUZ | Self::F8_E5M2FNUZ => 8,
            Self::U16 | Self::I16 | Self::F16 | Self::BF16 => 16,
            Self::U32 | Self::I32 | Self::F32 => 32,
            Self::U64 | Self::I64 | Self::F64 | Self::C64 => 64,
        }
    }

    /// An element's size in bytes, rounded up. The 4-bit and 6-bit types are packed, so measure
    /// arrays of those with [`bitsize`](Self::bitsize).
    pub const fn size(self) -> usize {
        self.bitsize().div_ceil(8)
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
