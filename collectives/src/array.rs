//! Memory with an element type.

use std::ops::Range;

use actix_rdma::Region;

use crate::{Dtype, Element, Error};

/// A [`Region`] and the type of its elements: what collectives work on. Clones and slices share the
/// memory.
///
/// ```
/// let array = actix_collectives::Array::from_slice(&[1.0f32, 2.0, 3.0]);
/// assert_eq!(array.slice(1..3)?.to_vec::<f32>()?, [2.0, 3.0]);
/// # Ok::<(), actix_collectives::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Array {
    region: Region,
    dtype: Dtype,
}

impl Array {
    /// Views memory, at any alignment, as elements in the host's byte order. It must hold a whole
    /// number of them.
    ///
    /// The packed types, whose elements have 4 or 6 bits, are refused: view them as
    /// [`Dtype::U8`]. Any other type can be moved, but not all have a
    /// [`Reduction`](crate::Reduction).
    pub fn new(memory: impl Into<Region>, dtype: Dtype) -> Result<Self, Error> {
        let region = memory.into();

        // Lengths and slices are counted in elements, so each element needs bytes of its own.
        let bits = dtype.bitsize();
        if bits != 8 * dtype.size() {
            return Err(Error::array(format!(
                "an array can't hold {dtype}, whose elements are packed in {bits} bits each; \
                 move its bytes as U8, or convert it to F32 to reduce it"
            )));
        }

        let len = region.len();
        match len % dtype.size() {
            0 => Ok(Self { region, dtype }),
            _ => Err(Error::array(format!(
                "{len} bytes are not a whole number of {dtype} elements"
            ))),
        }
    }

    /// A copy of `values`.
    pub fn from_slice<T: Element>(values: &[T]) -> Self {
        let mut bytes = vec![0; size_of_val(values)];
        for (value, element) in values.iter().zip(bytes.chunks_exact_mut(size_of::<T>())) {
            value.store(element);
        }

        Self {
            region: bytes.into(),
            dtype: T::DTYPE,
        }
    }

    /// A copy of the elements, which must be of type `T`.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>, Error> {
        if T::DTYPE != self.dtype {
            return Err(Error::array(format!(
                "the array holds {}, not {}",
                self.dtype,
                T::DTYPE
            )));
        }

        let bytes = self
            .region
            .to_vec()
            .map_err(|error| Error::array(error.to_string()))?;
        Ok(bytes.chunks_exact(size_of::<T>()).map(T::load).collect())
    }

    /// A view of a range of the elements.
    pub fn slice(&self, range: Range<usize>) -> Result<Self, Error> {
        let start = range.start.saturating_mul(self.dtype.size());
        let end = range.end.saturating_mul(self.dtype.size());

        let Ok(region) = self.region.slice(start..end) else {
            return Err(Error::array(format!(
                "the range {range:?} is not within {} elements",
                self.len()
            )));
        };

        Ok(Self {
            region,
            dtype: self.dtype,
        })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.region.len() / self.dtype.size()
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.region.is_empty()
    }

    /// The elements' type.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// Its memory.
    pub fn region(&self) -> &Region {
        &self.region
    }
}

impl From<Region> for Array {
    /// An array of bytes.
    fn from(region: Region) -> Self {
        Self {
            region,
            dtype: Dtype::U8,
        }
    }
}

impl AsRef<Region> for Array {
    fn as_ref(&self) -> &Region {
        &self.region
    }
}

impl From<&Array> for Region {
    fn from(array: &Array) -> Self {
        array.region.clone()
    }
}
