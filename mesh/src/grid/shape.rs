//! Named dimensions, and points in them.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};

use super::selection::Selection;
use crate::{ShapeError, limits::MAX_RANKS};

/// Named dimensions with sizes, such as `hosts=2, gpus=4`. Ranks count through them with the last
/// changing fastest.
///
/// ```
/// let shape = actix_mesh::Shape::new([("hosts", 2), ("gpus", 4)])?;
/// assert_eq!((shape.size(), shape.point(5)?.to_string()), (8, "hosts=1, gpus=1".into()));
/// # Ok::<(), actix_mesh::ShapeError>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "Vec<(String, usize)>")]
pub struct Shape(Arc<[(String, usize)]>);

impl Shape {
    /// Fails on a repeated name, a size of zero, or more than 2^20 ranks.
    pub fn new<S: Into<String>>(
        dimensions: impl IntoIterator<Item = (S, usize)>,
    ) -> Result<Self, ShapeError> {
        let dimensions: Arc<[(String, usize)]> = dimensions
            .into_iter()
            .map(|(name, size)| (name.into(), size))
            .collect();

        let mut ranks = 1usize;
        for (index, (name, size)) in dimensions.iter().enumerate() {
            let is_repeated = dimensions[..index].iter().any(|(other, _)| other == name);
            if is_repeated {
                return Err(ShapeError(format!("the dimension {name:?} is named twice")));
            }

            ranks = ranks.saturating_mul(*size);
            if !(1..=MAX_RANKS).contains(&ranks) {
                return Err(ShapeError(format!(
                    "the dimension {name:?} has size {size}, but a mesh has 1 to {MAX_RANKS} ranks"
                )));
            }
        }
        Ok(Self(dimensions))
    }

    /// Each dimension's name and size.
    pub fn dimensions(&self) -> impl ExactSizeIterator<Item = (&str, usize)> + DoubleEndedIterator {
        self.0.iter().map(|(name, size)| (name.as_str(), *size))
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.dimensions().map(|(_, size)| size).product()
    }

    /// Every point, in rank order.
    pub fn points(&self) -> impl ExactSizeIterator<Item = Point> + use<> {
        let shape = self.clone();
        (0..self.size()).map(move |rank| Point {
            shape: shape.clone(),
            rank,
        })
    }

    /// The point of a rank.
    pub fn point(&self, rank: usize) -> Result<Point, ShapeError> {
        if rank >= self.size() {
            return Err(ShapeError(format!(
                "there is no rank {rank} in a mesh of {self}"
            )));
        }

        Ok(Point {
            shape: self.clone(),
            rank,
        })
    }

    /// The rank at these coordinates. A dimension of size 1 may be left out.
    pub fn rank(&self, coordinates: &[(&str, usize)]) -> Result<usize, ShapeError> {
        for (name, index) in coordinates {
            self.check(name, *index)?;
        }

        let mut rank = 0;
        for (name, size) in self.dimensions() {
            let index = match coordinates.iter().find(|(given, _)| *given == name) {
                Some((_, index)) => *index,
                None if size == 1 => 0,
                None => {
                    let reason = format!("give an index for {name:?} too: the mesh is {self}");
                    return Err(ShapeError(reason));
                }
            };
            rank = rank * size + index;
        }
        Ok(rank)
    }

    fn axis(&self, name: &str) -> Result<Axis, ShapeError> {
        let mut dimensions = self.dimensions();
        let Some((_, size)) = dimensions.find(|(known, _)| *known == name) else {
            return Err(ShapeError(format!(
                "there is no dimension {name:?} in a mesh of {self}"
            )));
        };

        // Those that are left come after it, and so change faster.
        let stride = dimensions.map(|(_, size)| size).product();
        Ok(Axis { size, stride })
    }

    fn check(&self, name: &str, index: usize) -> Result<(), ShapeError> {
        if index >= self.axis(name)?.size {
            return Err(ShapeError(format!(
                "{name}={index} is out of range in a mesh of {self}"
            )));
        }
        Ok(())
    }

    /// The shape of a slice, and the ranks here that it is made of.
    pub(super) fn slice(
        &self,
        name: &str,
        selection: impl Selection,
    ) -> Result<(Self, Vec<usize>), ShapeError> {
        let Axis { size, stride } = self.axis(name)?;

        // One more than fits is enough for the new shape to be refused.
        let mut indices = Vec::new();
        for index in selection.indices(size).take(MAX_RANKS + 1) {
            self.check(name, index)?;
            indices.push(index);
        }

        let dimensions = self.dimensions().map(|(known, size)| {
            let size = if known == name { indices.len() } else { size };
            (known, size)
        });
        let shape = Self::new(dimensions)?;

        // Each point of the dimensions before this one is a block of ranks. Within a block, each
        // index is a run of `stride` ranks.
        let mut ranks = Vec::with_capacity(shape.size());
        for block in (0..self.size()).step_by(size * stride) {
            for index in &indices {
                let start = block + index * stride;
                ranks.extend(start..start + stride);
            }
        }
        Ok((shape, ranks))
    }
}

/// How one dimension runs through the ranks.
struct Axis {
    size: usize,
    /// The difference in rank between neighbours.
    stride: usize,
}

impl TryFrom<Vec<(String, usize)>> for Shape {
    type Error = ShapeError;

    fn try_from(dimensions: Vec<(String, usize)>) -> Result<Self, ShapeError> {
        Self::new(dimensions)
    }
}

fn write_pairs<'a>(
    f: &mut fmt::Formatter<'_>,
    pairs: impl Iterator<Item = (&'a str, usize)>,
) -> fmt::Result {
    let pairs: Vec<_> = pairs
        .map(|(name, number)| format!("{}={number}", name.escape_debug()))
        .collect();
    f.write_str(&pairs.join(", "))
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_pairs(f, self.dimensions())
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Shape({self})")
    }
}

/// A rank and its coordinates.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Point {
    shape: Shape,
    rank: usize,
}

impl Point {
    /// The position among all points of the shape.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The shape that it is a point of.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The coordinate in one dimension, if the shape has it.
    pub fn get(&self, dimension: &str) -> Option<usize> {
        let axis = self.shape.axis(dimension).ok()?;
        Some(self.rank / axis.stride % axis.size)
    }

    /// Each dimension's name and coordinate.
    pub fn coordinates(&self) -> impl Iterator<Item = (&str, usize)> {
        self.shape
            .dimensions()
            .filter_map(|(name, _)| Some((name, self.get(name)?)))
    }
}

impl fmt::Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_pairs(f, self.coordinates())
    }
}

impl fmt::Debug for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Point({self})")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_pick_the_right_ranks() {
        let shape = Shape::new([("hosts", 2), ("zones", 1), ("gpus", 4)]).unwrap();
        assert_eq!(shape.slice("gpus", 1..3).unwrap().1, [1, 2, 5, 6]);
        assert_eq!(shape.slice("hosts", 1).unwrap().1, [4, 5, 6, 7]);
        assert_eq!(
            shape.slice("gpus", 3..).unwrap().0.to_string(),
            "hosts=2, zones=1, gpus=1"
        );
        assert_eq!(shape.rank(&[("gpus", 2), ("hosts", 1)]), Ok(6));
        assert_eq!(
            shape.point(6).unwrap().to_string(),
            "hosts=1, zones=0, gpus=2"
        );
    }

    #[test]
    fn mistakes_are_named() {
        let shape = Shape::new([("hosts", 2), ("gpus", 4)]).unwrap();
        assert!(
            shape
                .slice("gpu", 0)
                .unwrap_err()
                .0
                .contains("hosts=2, gpus=4")
        );
        assert!(
            shape
                .slice("gpus", 0..usize::MAX)
                .unwrap_err()
                .0
                .contains("gpus=4 is out of range")
        );
        assert!(shape.slice("gpus", 2..2).is_err());
        assert!(
            shape
                .rank(&[("gpus", 0)])
                .unwrap_err()
                .0
                .contains("\"hosts\"")
        );
        assert!(Shape::new([("a", 1), ("a", 2)]).is_err());
        assert!(Shape::new([("a", usize::MAX), ("b", 2)]).is_err());
    }
}
