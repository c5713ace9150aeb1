//! One value for each point of a shape.

use serde::{Deserialize, Deserializer, Serialize, de};

use super::{
    selection::Selection,
    shape::{Point, Shape},
};
use crate::ShapeError;

/// One value for each point of a shape, such as the replies to a cast.
///
/// ```
/// # use actix_mesh::{Shape, ValueMesh};
/// let shape = Shape::new([("hosts", 2), ("gpus", 2)])?;
/// let losses = ValueMesh::new(shape, vec![0.1, 0.2, 0.3, 0.4])?;
/// assert_eq!(losses.item(&[("hosts", 1), ("gpus", 0)])?, &0.3);
/// assert_eq!(losses.slice("gpus", 1)?.values(), [0.2, 0.4]);
/// # Ok::<(), actix_mesh::ShapeError>(())
/// ```
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct ValueMesh<T> {
    shape: Shape,
    values: Vec<T>,
}

impl<T> ValueMesh<T> {
    /// `values` are in rank order, one for each rank.
    pub fn new(shape: Shape, values: Vec<T>) -> Result<Self, ShapeError> {
        let count = values.len();
        if count != shape.size() {
            return Err(ShapeError(format!(
                "{count} values don't fill a mesh of {shape}"
            )));
        }

        Ok(Self { shape, values })
    }

    /// The dimensions.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The values in rank order.
    pub fn values(&self) -> &[T] {
        &self.values
    }

    /// The values in rank order.
    pub fn into_values(self) -> Vec<T> {
        self.values
    }

    /// The value at these coordinates. A dimension of size 1 may be left out.
    pub fn item(&self, coordinates: &[(&str, usize)]) -> Result<&T, ShapeError> {
        Ok(&self.values[self.shape.rank(coordinates)?])
    }

    /// Each point with its value.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (Point, &T)> {
        self.shape.points().zip(&self.values)
    }

    /// Converts each value.
    pub fn map<U>(self, convert: impl FnMut(T) -> U) -> ValueMesh<U> {
        ValueMesh {
            shape: self.shape,
            values: self.values.into_iter().map(convert).collect(),
        }
    }

    /// Keeps part of one dimension. The dimension stays, and its coordinates start again at 0.
    pub fn slice(&self, dimension: &str, selection: impl Selection) -> Result<Self, ShapeError>
    where
        T: Clone,
    {
        let (shape, ranks) = self.shape.slice(dimension, selection)?;
        let values = ranks.into_iter().map(|rank| self.values[rank].clone());

        Ok(Self {
            shape,
            values: values.collect(),
        })
    }

    /// The same shape with other values, one for each of these.
    pub(super) fn with_values<U>(&self, values: Vec<U>) -> ValueMesh<U> {
        ValueMesh::new(self.shape.clone(), values).expect("one for each rank")
    }

    pub(super) fn replace(&mut self, rank: usize, value: T) -> Result<(), ShapeError> {
        let point = self.shape.point(rank)?;
        self.values[point.rank()] = value;
        Ok(())
    }
}

impl<T, E> ValueMesh<Result<T, E>> {
    /// Every rank's value, or the lowest rank's error.
    pub fn transpose(self) -> Result<ValueMesh<T>, E> {
        Ok(ValueMesh {
            shape: self.shape,
            values: self.values.into_iter().collect::<Result<_, _>>()?,
        })
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for ValueMesh<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Unchecked<T> {
            shape: Shape,
            values: Vec<T>,
        }

        let Unchecked { shape, values } = Unchecked::deserialize(deserializer)?;
        Self::new(shape, values).map_err(de::Error::custom)
    }
}
