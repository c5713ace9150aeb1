//! Which host each rank of a new mesh is on.

use crate::{Point, ProcId, Shape, ShapeError, ValueMesh};

pub(super) struct Layout {
    /// That of the whole mesh.
    pub shape: Shape,
    per_host: Shape,
    /// With none, all ranks are the owner's own children.
    hosts: Vec<ProcId>,
}

impl Layout {
    pub fn new(per_host: Shape, hosts: Option<&ValueMesh<ProcId>>) -> Result<Self, ShapeError> {
        let Some(hosts) = hosts else {
            return Ok(Self {
                shape: per_host.clone(),
                per_host,
                hosts: Vec::new(),
            });
        };

        let mut dimensions = Vec::new();
        for (index, (name, size)) in hosts.shape().dimensions().enumerate() {
            let is_repeated = per_host.dimensions().any(|(other, _)| other == name);
            if is_repeated && size > 1 {
                return Err(ShapeError(format!(
                    "the hosts have a dimension {name:?} too ({}); \
                     give the new one another name, or first take slice({name:?}, 0)",
                    hosts.shape()
                )));
            }

            // This leaves out the `gpus=1` of a launcher's mesh.
            if size > 1 || (index == 0 && !is_repeated) {
                dimensions.push((name, size));
            }
        }
        dimensions.extend(per_host.dimensions());

        Ok(Self {
            shape: Shape::new(dimensions)?,
            per_host,
            hosts: hosts.values().to_vec(),
        })
    }

    pub fn host_of(&self, point: &Point) -> Option<ProcId> {
        self.hosts.get(point.rank() / self.per_host.size()).copied()
    }

    /// A `gpus` dimension of the hosts' doesn't count, since a slice numbers that anew.
    pub fn gpu_of(&self, point: &Point) -> Option<u32> {
        let on_host = self.per_host.point(point.rank() % self.per_host.size());
        Some(on_host.ok()?.get("gpus")? as u32)
    }
}
