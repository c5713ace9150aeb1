"""Which actor the running code belongs to, and whose store it uses.

Each actor's thread sets `current` to the actor's `Scope`, and tasks inherit that. All other code is in `outside`.
"""

import itertools
import os
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from ._shape import Point

if TYPE_CHECKING:
    from ._server import Server
    from ._supervisor import Supervisor

_numbers = itertools.count()

HOME_VARIABLE = "ACTIX_MESH_HOME"
home: str | None = os.environ.pop(HOME_VARIABLE, None)
"""The proc whose store this one uses, if not its own: its spawner's home, or a launcher's rank 0."""
STORE_VARIABLE = "ACTIX_MESH_STORE"
_connected_to: str | None = None
"""The address that was given to `connect`, here or by the spawner of an actor."""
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
        self.stores: dict[tuple[str, str, bool], Any] = {}
        """Its clients, by their own proc and their home."""
        self.server: Server | None = None
        """What runs the actor's calls."""


outside = Scope(None, Point({"hosts": 1}, 0))
current: ContextVar[Scope] = ContextVar("actix_mesh_scope", default=outside)
is_spawned = False
"""In a spawned proc, only actors have a rank."""


def supervisor() -> "Supervisor | None":
    """That of the running actor, if it has `__supervise__`."""
    server = current.get().server
    return server.supervisor if server else None


def set_home(proc: str) -> None:
    global home, is_home_inherited
    home = proc
    is_home_inherited = False


def attach(address: str) -> None:
    global _connected_to, is_home_inherited
    _connected_to = address
    is_home_inherited = False


def detach() -> None:
    global _connected_to
    _connected_to = None
    current.get().stores.clear()


def attached_address() -> str | None:
    """The address of the store that this process is attached to, as it was typed."""
    from_variable = os.environ.get(STORE_VARIABLE, "")
    return _connected_to or (from_variable if from_variable.strip(" \t\r\n\ufeff'\"") else None)


def store_home() -> str | None:
    """That address, or else the id of the proc whose store this one uses, if that is not simply its own."""
    return attached_address() or home


def _leave_home() -> None:
    global home, _connected_to, is_home_inherited
    if home is not None or _connected_to is not None:
        is_home_inherited = True
    home = None
    _connected_to = None


os.register_at_fork(after_in_child=_leave_home)
