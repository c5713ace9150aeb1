//! The Rust types that stand for a [`Dtype`].

use half::{bf16, f16};

use crate::Dtype;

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

macro_rules! elements {
    ($($name:ident = $type:ident),*) => {$(
        plain!($type);

        impl Element for $type {
            const DTYPE: Dtype = Dtype::$name;
        }
    )*};
}

elements!(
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
