//! What reading and writing both need to know of the safetensors format.
//!
//! A file has the length of its header as a little-endian `u64`, then the header as JSON, and then
//! the tensors' bytes with no gaps.

use actix_mesh_dtype::Dtype;

/// The bytes before the header, which give its length.
pub(super) const LENGTH_BYTES: u64 = 8;
/// The format's own limit on the header's length.
pub(super) const MAX_HEADER: u64 = 100_000_000;

/// Converts between our element types and those of safetensors, which have the same names. Either
/// side may gain a type that the other lacks, and that one converts to `None`.
macro_rules! conversions {
    ($($name:ident),*) => {
        pub(super) fn to_safetensors(dtype: Dtype) -> Option<safetensors::Dtype> {
            match dtype {
                $(Dtype::$name => Some(safetensors::Dtype::$name),)*
                _ => None,
            }
        }

        pub(super) fn from_safetensors(dtype: safetensors::Dtype) -> Option<Dtype> {
            match dtype {
                $(safetensors::Dtype::$name => Some(Dtype::$name),)*
                _ => None,
            }
        }
    };
}

conversions! {
    BOOL, U8, I8, U16, I16, U32, I32, U64, I64, F16, BF16, F32, F64, C64,
    F4, F6_E2M3, F6_E3M2, F8_E5M2, F8_E4M3, F8_E8M0, F8_E4M3FNUZ, F8_E5M2FNUZ
}
