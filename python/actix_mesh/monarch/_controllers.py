"""Actors that are found by name. They run in the main program's process, which keeps the list."""

import threading
from functools import partial
from typing import Any, TypeVar

from .. import _context, _native
from .._singles import proc_with_id
from ._errors import MeshFailure
from ._future import Future
from ._meshes import ActorMesh, root_instance

A = TypeVar("A")

_lock = threading.Lock()
_controllers: dict[str, ActorMesh[Any]] = {}
_failures: dict[str, MeshFailure] = {}


def get_or_spawn_controller(name: str, Class: type[A], /, *args: Any, **kwargs: Any) -> Future[A]:
    """The job's one actor of this name. The first call spawns it."""
    home = proc_with_id(_context.home or _native.own_proc_id())
    return Future(home.run(_get_or_spawn, name, (Class, args, kwargs))._then(lambda found: found.item()))


def _get_or_spawn(name: str, built_from: tuple[type, Any, Any]) -> ActorMesh[Any]:
    with _lock:
        if name in _failures:
            raise ValueError(f"the controller {name!r} has failed: {_failures[name].report()}")

        if name not in _controllers:
            root = root_instance()
            _controllers[name] = root.proc_mesh._spawn(root, partial(_failures.__setitem__, name), name, built_from)
        return _controllers[name]
