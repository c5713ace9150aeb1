"""Tells an actor that has `__supervise__` of the deaths in the meshes that it has spawned."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from ._roster import Roster
from ._supervision import Death, Supervised, Watch

Spawned = TypeVar("Spawned", bound=Supervised)


class Supervisor:
    def __init__(self, tell: Callable[[Death], None]) -> None:
        self._tell = tell
        self._watches: dict[tuple[Roster, str | None], list[tuple[Watch, set[int]]]] = {}
        """By a mesh's roster and its actors' name: each watch, and the ranks that have not been stopped."""

    def watch(self, mesh: Spawned) -> Spawned:
        ranks = mesh._ranks
        live = set(ranks)

        def tell(death: Death) -> None:
            if ranks[death.rank] in live:
                self._tell(death)

        # An endpoint may hide the mesh's own method.
        watch = Supervised.on_death(mesh, tell)
        self._watches.setdefault((mesh._roster, mesh._name), []).append((watch, live))
        return mesh

    def note_stop(self, stopped: Supervised) -> None:
        """An actor that was stopped doesn't die with its proc. Stopping procs also stops their actors."""
        for roster, name in list(self._watches):
            if roster is not stopped._roster or stopped._name not in (None, name):
                continue

            watches = self._watches.pop((roster, name), [])
            for watch, live in watches:
                live.difference_update(stopped._ranks)
                if live:
                    self._watches.setdefault((roster, name), []).append((watch, live))
                else:
                    watch.cancel()

    def close(self) -> None:
        watches, self._watches = self._watches, {}
        for watched in watches.values():
            for watch, _ in watched:
                watch.cancel()
