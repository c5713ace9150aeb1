"""Which actor the running code belongs to."""

import itertools
import os
from contextvars import ContextVar

from ._shape import Point

_numbers = itertools.count()

HOME_VARIABLE = "ACTIX_MESH_HOME"
home: str | None = os.environ.pop(HOME_VARIABLE, None)
"""The proc whose store this one uses, if not its own: its spawner's home, or a launcher's rank 0."""


class Scope:
    """An actor, or the part of a process that is outside any."""

    def __init__(self, name: str | None, point: Point) -> None:
        self.name, self.point = name, point
        self.number = next(_numbers)
        """Never reused, unlike a name."""


outside = Scope(None, Point({"hosts": 1}, 0))
current: ContextVar[Scope] = ContextVar("actix_mesh_scope", default=outside)
is_spawned = False
"""In a spawned proc, only actors have a rank."""
