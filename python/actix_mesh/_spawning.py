"""Starts procs."""

import math
import os
from collections.abc import Mapping
from typing import Any

from . import _context, _inheritance, _native
from ._native import Future
from ._shape import Point, Sizes, checked_sizes


class Plan:
    def __init__(self, dimensions: Mapping[str, int], env: Any, hosts: tuple[Sizes, list[str]] | None) -> None:
        if reserved := dimensions.keys() & {"cwd", "name", "options", "timeout"}:
            raise TypeError(
                f"{min(reserved)!r} is not an option of proc_mesh, and can't name a dimension; leave it out"
            )
        self.sizes = sizes = checked_sizes(dimensions)
        scope = _context.current.get()
        self.actor = scope.name if scope.process == os.getpid() else None
        procs = math.prod(sizes.values())
        changes = [(env(Point(sizes, rank)) if callable(env) else env or {}) for rank in range(procs)]
        self.environments = _inheritance.environments(procs, changes)

    def start(self) -> Future[list[str]]:
        return _native.spawn_procs(list(self.sizes.items()), self.environments, self.actor)

    def start_rank(self, rank: int, host: str | None = None) -> Future[str]:
        return _native.spawn_procs([("hosts", 1)], [self.environments[rank]], self.actor)._then(lambda ids: ids[0])
