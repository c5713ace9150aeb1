"""Meshes of one, made from a proc's id."""

from ._meshes import ActorMesh, ProcMesh
from ._shape import checked_sizes


def proc_with_id(proc: str) -> ProcMesh:
    return ProcMesh(checked_sizes({}), [proc])


def actor_on(proc: str, name: str, endpoints: list[str]) -> ActorMesh:
    procs = proc_with_id(proc)
    return ActorMesh(procs, name, endpoints, procs.sizes, [0])
