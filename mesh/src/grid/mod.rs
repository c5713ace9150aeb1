//! Meshes: procs, actors and values laid out along named dimensions.

mod actors;
mod host;
mod procs;
mod shape;
mod values;

pub(crate) use self::host::{ActorTypes, Host};
pub use self::{
    actors::{ActorMesh, Cast},
    host::{Place, Spawnable},
    procs::{ProcMesh, SpawnActors},
    shape::{Point, Selection, Shape},
    values::ValueMesh,
};
