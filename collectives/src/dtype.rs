//! Element types.

use std::fmt;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// A Rust type that an [`Array`](crate::Array) can hold.
pub trait Element: sealed::Plain {
    /// Its name at run time.
    const DTYPE: Dtype;
}

pub(crate) mod sealed {
    /// A value that is its native-endian bytes, at any alignment.
    pub trait Plain: Copy + Default + 'static {
        fn load(bytes: &[u8]) -> Self;
        fn store(self, bytes: &mut [u8]);
    }
}

macro_rules! plain {
    ($($type:ty),*) => {$(
        impl sealed::Plain for $type {
            #[inline(always)]
            fn load(bytes: &[u8]) -> Self {
                Self::from_ne_bytes(bytes.try_into().expect("one element's bytes"))
            }

            #[inline(always)]
            fn store(self, bytes: &mut [u8]) {
                bytes.copy_from_slice(&self.to_ne_bytes());
            }
        }
    )*};
}

macro_rules! dtypes {
    ($($name:ident = $type:ident),*) => {
        /// The type of an array's elements. They are stored in the host's byte order.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum Dtype {
            $(#[doc = concat!("`", stringify!($type), "`")] $name,)*
        }

        impl Dtype {
            /// The bytes in one element.
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$name => size_of::<$type>(),)*
                }
            }
        }

        impl fmt::Display for Dtype {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self {
                    $(Self::$name => stringify!($type),)*
                })
            }
        }

        plain!($($type),*);
        $(impl Element for $type {
            const DTYPE: Dtype = Dtype::$name;
        })*
    };
}

dtypes!(
    U8 = u8,
    U16 = u16,
    U32 = u32,
    U64 = u64,
    I8 = i8,
    I16 = i16,
    I32 = i32,
    I64 = i64,
    F16 = f16,
    BF16 = bf16,
    F32 = f32,
    F64 = f64
);
// Averages of 64-bit integers are summed in this.
plain!(i128);
