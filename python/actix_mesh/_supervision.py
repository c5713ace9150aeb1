"""What proc meshes and actor meshes can do about deaths."""

from __future__ import annotations

import logging
import operator
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from ._deaths import End
from ._native import Future, Promise
from ._roster import Listener, Roster
from ._shape import Mesh, Point, format_dimensions, format_place
from ._threads import Serial, in_background

if TYPE_CHECKING:
    from ._meshes import ProcMesh


class Death(NamedTuple):
    """A proc has ended, and not by `stop`."""

    rank: int
    """Its rank in the mesh that told of it."""
    point: Point
    actor: str | None
    """The actor's name, if an actor mesh told of it."""
    proc: str
    """The dead proc's id, which begins with its address."""
    cause: str
    exit_status: int | None
    signal: int | None

    def __str__(self) -> str:
        who = "the proc" if self.actor is None else f"actor {self.actor!r}"
        return f"{who} at {format_place(self.point)} has died: {self.cause}"


class Watch:
    """What `on_death` gives. Dropping it cancels nothing."""

    def __init__(self, roster: Roster, ranks: Sequence[int], callback: Callable[[Death], object]) -> None:
        self._roster = roster
        self._ranks = ranks
        self._callback = callback
        self._serial = Serial("actix-mesh-on-death")
        self._listener: Listener | None = None

    def cancel(self) -> None:
        """No further call of the callback starts."""
        listener, self._listener = self._listener, None
        if listener:
            self._roster.stop_listening(listener, self._ranks)

    def _tell(self, death: Death) -> None:
        self._serial.add(partial(self._call, death))

    def _call(self, death: Death) -> None:
        if self._listener is None:
            return

        try:
            self._callback(death)
        except BaseException:
            logging.getLogger("actix_mesh.supervision").exception("on_death's callback raised for this: %s", death)


class Supervised(Mesh):
    """A mesh whose members can die, and be replaced."""

    _roster: Roster
    _ranks: Sequence[int]
    """Its members' ranks in the roster."""
    _name: str | None = None

    def deaths(self) -> list[Death]:
        """The members that are known to be dead and have not been replaced, in rank order."""
        dead = self._roster.deaths(self._ranks)
        return [self._death(own, *dead[rank]) for own, rank in enumerate(self._ranks) if rank in dead]

    def next_death(self) -> Future[Death]:
        """Ends when a member dies, or at once if one is dead and has not been replaced."""
        promise = Promise(detached=True)
        future: Future[Death] = Future(promise)

        listener = self._listener(promise.succeed)
        weakref.finalize(future, self._roster.stop_listening, listener, self._ranks).atexit = False
        self._roster.listen(listener, self._ranks)
        return future

    def on_death(self, callback: Callable[[Death], object]) -> Watch:
        """Calls `callback` once for each death, and for members that are dead now. It has a thread, and may block."""
        from inspect import iscoroutinefunction

        if not callable(callback) or iscoroutinefunction(callback):
            raise TypeError(f"on_death takes a plain function, not {callback!r}; in async code, await next_death()")

        watch = Watch(self._roster, self._ranks, callback)
        watch._listener = self._listener(watch._tell)
        self._roster.listen(watch._listener, self._ranks)
        return watch

    def replace(self, rank: int | Death, *, on: ProcMesh | None = None) -> Future[None]:
        """Starts a new proc in a rank's place, and builds its actors again. An old proc that still runs is stopped.

        Given a `Death`, it does nothing if that proc has been replaced already. `on` is a host, if not the old one.
        """
        own = rank.rank if isinstance(rank, Death) else operator.index(rank)
        if isinstance(rank, Death) and not self._roster.has_had(self._ranks[own : own + 1], rank.proc):
            raise ValueError(f"another mesh has told of this, so call that one's replace: {rank}")
        if not 0 <= own < len(self._ranks):
            raise IndexError(f"there is no rank {own} in a mesh of {format_dimensions(self._sizes)}")

        if on is not None and (not isinstance(on, Supervised) or len(on._ranks) != 1):
            raise ValueError(f"on must be a mesh of one host, such as hosts.slice(hosts=0), and not {on!r}")
        host = None if on is None else on._roster.ids[on._ranks[0]]

        old = rank.proc if isinstance(rank, Death) else self._roster.ids[self._ranks[own]]
        return self._roster.replace(self._ranks[own], old, host)

    def restart_on_death(self, limit: int = 3) -> None:
        """From now on, replaces each member that dies, up to `limit` times for each rank. A failed attempt counts."""
        if isinstance(limit, bool) or operator.index(limit) < 0:
            raise ValueError(f"the limit of restarts is a whole number from 0 on, not {limit!r}")
        self._roster.allow_restarts(self._ranks, operator.index(limit))

    def recovered(self) -> Future[None]:
        """Ends once no restart or replacement is under way. It raises `SpawnError` if a member is still gone then."""
        return in_background("actix-mesh-recovered", partial(self._roster.wait_for_replacements, self._ranks))

    def _death(self, rank: int, proc: str, end: End) -> Death:
        return Death(rank, Point(self._sizes, rank), self._name, proc, end.cause, end.exit_status, end.signal)

    def _listener(self, tell: Callable[[Death], None]) -> Listener:
        own_ranks = {rank: own for own, rank in enumerate(self._ranks)}

        def listener(rank: int, proc: str, end: End) -> None:
            tell(self._death(own_ranks[rank], proc, end))

        return listener
