//! The types of elements.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! dtypes {
    ($($name:ident: $bits:literal),* $(,)?) => {
        /// The type of a tensor's elements, named as in safetensors.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[allow(non_camel_case_types)]
        #[non_exhaustive]
        pub enum Dtype {
            $(#[doc = concat!($bits, " bits.")] $name,)*
        }

        impl Dtype {
            /// An element's size in bits.
            pub fn bitsize(self) -> usize {
                match self {
                    $(Self::$name => $bits,)*
                }
            }

            pub(crate) fn in_file(self) -> safetensors::Dtype {
                match self {
                    $(Self::$name => safetensors::Dtype::$name,)*
                }
            }

            pub(crate) fn from_file(dtype: safetensors::Dtype) -> Option<Self> {
                match dtype {
                    $(safetensors::Dtype::$name => Some(Self::$name),)*
                    _ => None,
                }
            }
        }
    };
}

// Their order is their number on the wire, so new ones go last.
dtypes! {
    BOOL: 8,
    U8: 8,
    I8: 8,
    U16: 16,
    I16: 16,
    U32: 32,
    I32: 32,
    U64: 64,
    I64: 64,
    F16: 16,
    BF16: 16,
    F32: 32,
    F64: 64,
    C64: 64,
    F4: 4,
    F6_E2M3: 6,
    F6_E3M2: 6,
    F8_E5M2: 8,
    F8_E4M3: 8,
    F8_E8M0: 8,
    F8_E4M3FNUZ: 8,
    F8_E5M2FNUZ: 8,
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
