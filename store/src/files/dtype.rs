//! Our element types as safetensors has them. The names are the same.

use crate::Dtype;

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

conversions!(
    BOOL,
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    U64,
    I64,
    F16,
    BF16,
    F32,
    F64,
    C64,
    F4,
    F6_E2M3,
    F6_E3M2,
    F8_E5M2,
    F8_E4M3,
    F8_E8M0,
    F8_E4M3FNUZ,
    F8_E5M2FNUZ
);
