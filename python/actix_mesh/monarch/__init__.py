"""Monarch 0.7's API on actix-mesh. A program ports by its imports:

    from actix_mesh.monarch.actor import Actor, endpoint, this_host

The layer is made of `actix_mesh.actor` and `actix_mesh.rdma`. Each of a program's actors lives inside one of ours, its
shell, which gives calls and failures the meanings that they have in Monarch.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from . import _missing

if TYPE_CHECKING:
    from . import actor as actor
    from . import job as job
    from . import rdma as rdma
    from . import spmd as spmd


def __getattr__(name: str) -> ModuleType:
    # Importing them above would be a cycle, which fails when two actors' threads enter it from different modules.
    if name in ("actor", "job", "rdma", "spmd"):
        return import_module(f"{__name__}.{name}")
    _missing.refuse(__name__, _missing.TOP_LEVEL)(name)
