"""Starts the procs of a new mesh, here or on other hosts, and later their replacements."""

import math
import os
from collections.abc import Callable, Mapping

from . import _context, _inheritance, _native
from ._native import Future
from ._shape import Point, Sizes, checked_sizes, format_dimensions

Env = Mapping[str, str] | Callable[[Point], Mapping[str, str]] | None
"""Changes to the procs' environment: the same for all, or a function of each one's point."""


class Plan:
    """What it takes to start each rank of a mesh. The procs belong to the actor that makes the plan, if any."""

    def __init__(self, dimensions: Mapping[str, int], env: Env, hosts: tuple[Sizes, list[str]] | None) -> None:
        """`hosts` are the sizes and the ids of the procs that each start one set of `dimensions`."""
        # Whoever passes one of these means an option, and they are kept for that.
        if reserved := dimensions.keys() & {"cwd", "name", "options", "timeout"}:
            caller = "proc_mesh" if hosts is None else "spawn_procs"
            raise TypeError(f"{min(reserved)!r} is not an option of {caller}, and can't name a dimension; leave it out")

        self._per_host = checked_sizes(dimensions)
        self._host_sizes: Sizes = {}
        self._hosts: list[str] = []
        if hosts is not None:
            self._host_sizes = _sizes_to_keep(hosts[0], dimensions)
            self._hosts = list(hosts[1])
            del self._per_host["hosts"]

        self.sizes: Sizes = self._host_sizes | self._per_host
        """Those of the mesh that it starts."""
        self._moved: dict[int, str] = {}
        """The hosts of the ranks whose replacements were started elsewhere."""

        # A fork has its parent's scope, but none of its actors.
        scope = _context.current.get()
        self._actor = scope.name if scope.process == os.getpid() else None

        ranks = range(math.prod(self.sizes.values()) if callable(env) else 1)
        self._changes = [_changes_at(Point(self.sizes, rank), env) for rank in ranks]

    def host_of(self, rank: int) -> str | None:
        """The id of the proc that has started this rank, or will. None if the plan has no hosts."""
        if not 0 <= rank < math.prod(self.sizes.values()):
            raise IndexError(f"there is no rank {rank} in a mesh of {format_dimensions(self.sizes)}")

        if rank in self._moved:
            return self._moved[rank]
        return self._hosts[rank // math.prod(self._per_host.values())] if self._hosts else None

    def start(self) -> Future[list[str]]:
        """Starts all ranks, or none. It gives their ids."""
        return self._spawn(self._hosts, self._changes, None)

    def start_rank(self, rank: int, host: str | None = None) -> Future[str]:
        """Starts a replacement, on the rank's present host or on `host`, which then becomes that."""
        present_host = self.host_of(rank)
        host = host or present_host

        def started(ids: list[str]) -> str:
            if host is not None:
                self._moved[rank] = host
            return ids[0]

        hosts = [] if host is None else [host] * math.prod(self._host_sizes.values())
        return self._spawn(hosts, [self._changes[rank % len(self._changes)]], rank)._then(started)

    def _spawn(self, hosts: list[str], changes: list[dict[str, str]], rank: int | None) -> Future[list[str]]:
        dimensions = list(self._per_host.items())
        spawners = _inheritance.spawners_variables()
        if hosts:
            laid_out = (list(self._host_sizes.items()), hosts)
            return _native.spawn_on_hosts(laid_out, dimensions, changes, spawners, self._actor, rank)

        procs = math.prod(self.sizes.values()) if rank is None else 1
        return _native.spawn_procs(dimensions, _inheritance.environments(procs, changes, spawners), self._actor, rank)


def _sizes_to_keep(hosts: Sizes, dimensions: Mapping[str, int]) -> Sizes:
    """The hosts' dimensions that the new mesh has too. That leaves out the `gpus=1` of a launcher's mesh."""
    kept = {name: size for name, size in hosts.items() if name == "hosts" or size > 1}

    if "hosts" in dimensions:
        raise ValueError("spawn_procs takes the dimensions of one host's procs; to choose the hosts, slice their mesh")
    if repeated := kept.keys() & dimensions.keys():
        name = min(repeated)
        raise ValueError(
            f"the hosts have a dimension {name!r} too ({format_dimensions(hosts)}); "
            f"take one proc on each host first, with slice({name}=0)"
        )
    return kept


def _changes_at(point: Point, env: object) -> dict[str, str]:
    changes = env(point) if callable(env) else {} if env is None else env
    if not isinstance(changes, Mapping):
        raise TypeError(f"env must be a dict of variables, or a function that gives one; at {point} it is {changes!r}")

    for name, value in changes.items():
        if not isinstance(value, str | os.PathLike):
            raise TypeError(f"env gives {name} the value {value!r} at {point}; pass it through str()")
    return dict(changes)
