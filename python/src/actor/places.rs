//! Names actors as their users know them: by their name and their rank.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use actix_mesh::{Error, Point, Shape};
use pyo3::prelude::*;

use crate::error::OrRaise;

/// How many ranks a timeout lists.
const LISTED: usize = 8;

/// Where some actors are in the mesh that they were spawned on. A slice keeps those ranks, since
/// they are what `current_rank` and the procs' output show.
pub(super) struct Places {
    name: String,
    shape: Shape,
    ranks: Vec<usize>,
}

impl Places {
    pub fn new(
        py: Python<'_>,
        name: &str,
        dimensions: Vec<(String, usize)>,
        ranks: Vec<usize>,
    ) -> PyResult<Arc<Self>> {
        let shape = Shape::new(dimensions).map_err(Error::from).or_raise(py)?;
        let name = name.to_owned();
        Ok(Arc::new(Self { name, shape, ranks }))
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The place of the actor that has this index here.
    pub fn get(&self, index: usize) -> Option<Place> {
        self.shape.point(*self.ranks.get(index)?).ok().map(Place)
    }

    /// Says that `method` has not returned on the actors that have these indices.
    pub fn awaited(&self, method: &str, mut indices: impl Iterator<Item = usize>) -> String {
        let listed = indices.by_ref().take(LISTED);
        let places = listed.filter_map(|index| Some(self.get(index)?.to_string()));
        let places = Vec::from_iter(places).join(", and at ");

        let name = &self.name;
        match indices.count() {
            _ if places.is_empty() => format!("{method}() of actor {name:?}"),
            0 => format!("{method}() of actor {name:?} at {places}"),
            more => format!("{method}() of actor {name:?} at {places}, and at {more} more ranks"),
        }
    }
}

/// One actor's place.
#[derive(Clone)]
pub(super) struct Place(pub Point);

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (rank {})", self.0, self.0.rank())
    }
}

/// Which actors have answered a request that went to all of them.
#[derive(Clone)]
pub(super) struct Answers(Arc<[AtomicBool]>);

impl Answers {
    pub fn new(count: usize) -> Self {
        Self((0..count).map(|_| AtomicBool::new(false)).collect())
    }

    pub fn note(&self, index: usize) {
        self.0[index].store(true, Relaxed);
    }

    pub fn missing(&self) -> impl Iterator<Item = usize> {
        (0..self.0.len()).filter(|index| !self.0[*index].load(Relaxed))
    }
}
