"""`context()`: what running code can learn of its actor, and do with it."""

import os
from typing import Any

from . import _context, _native
from ._meshes import ActorMesh, ProcMesh
from ._shape import Point
from ._singles import proc_with_id


class Context:
    """The running actor."""

    def __init__(self, name: str, point: Point, endpoints: list[str]) -> None:
        self.name = name
        self.point = point
        """Its place in the mesh that it was spawned on."""
        self._endpoints = endpoints

    @property
    def proc(self) -> ProcMesh:
        """Its proc, as a mesh of one."""
        return proc_with_id(_native.own_proc_id())

    @property
    def actor(self) -> Any:
        """Itself, as an `ActorMesh` of one. Send it to those who should call back."""
        return ActorMesh(self.proc, self.name, self._endpoints, self.point.sizes, [self.point.rank])

    def stop(self) -> None:
        """Has the actor stop after the messages that it has been sent so far."""
        ActorMesh.stop(self.actor)

    def __repr__(self) -> str:
        return f"Context({self.name!r} at {self.point!r})"


def context() -> Context:
    """The running actor's name, place, proc and own mesh. It raises outside actors."""
    scope = _context.current.get()
    if scope.name is None or scope.server is None or scope.process != os.getpid():
        raise RuntimeError("this thread is no actor's; pass it the context, or run it in contextvars.copy_context()")
    return Context(scope.name, scope.point, list(scope.server.endpoints))
