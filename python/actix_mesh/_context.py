"""Which actor the running code belongs to, and whose store it uses.

Each actor's thread sets `current` to the actor's `Scope`, and tasks inherit that. All other code is in `outside`.
"""

import itertools
import os
from contextvars import ContextVar
from typing import Any

from ._shape import Point

_numbers = itertools.count()

HOME_VARIABLE = "ACTIX_MESH_HOME"
home: str | None = os.environ.pop(HOME_VARIABLE, None)
"""The proc whose store this one uses, if not its own: its spawner's home, or a launcher's rank 0."""
is_home_inherited = False
"""This process is a fork of one that had a store, which is out of its reach."""


class Scope:
    """An actor, or the part of a process that is outside any."""

    def __init__(self, name: str | None, point: Point) -> None:
        self.name = name
        self.point = point
        self.number = next(_numbers)
        """Never reused, unlike a name."""
        self.process = os.getpid()
        """A fork keeps the scope, but not the actor."""
        self.stores: dict[tuple[str, str], Any] = {}
        """Its clients, by their own proc and their home."""


outside = Scope(None, Point({"hosts": 1}, 0))
current: ContextVar[Scope] = ContextVar("actix_mesh_scope", default=outside)
is_spawned = False
"""In a spawned proc, only actors have a rank."""


def set_home(proc: str) -> None:
    global home, is_home_inherited
    home = proc
    is_home_inherited = False


def _leave_home() -> None:
    global home, is_home_inherited
    if home is not None:
        is_home_inherited = True
    home = None


os.register_at_fork(after_in_child=_leave_home)
