"""The supervision tree. Each actor is an *instance*, which owns what it spawns, and so is the main program, the *root*.

Invariants:

- An owner hears once of each rank that fails, be it by an exception or with its proc.
- A shell tells its owner of its end, and waits to be heard, before its mailbox closes. So when the owner's call to it
  fails, the reason is known.
"""

from __future__ import annotations

import _pickle
import contextlib
import threading
import time
from collections.abc import Callable, Collection, Iterable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import _native, _post, errors
from .._meshes import ActorMesh
from .._ports import Port
from .._supervision import Death, Watch
from ._errors import MeshFailure
from ._shape import Extent, Point

if TYPE_CHECKING:
    from ._meshes import ProcMesh

STOP_WAIT = 10.0
"""Seconds that an instance waits for what it stops. An actor that is stuck in plain code is then left behind."""
DRAIN_PORT = -1
"""The number of the port, on each proc with async shells, that takes what `drain` sends."""


class Identity(NamedTuple):
    """Who an instance is. The actors that it spawns have this as their `creator`."""

    name: str
    class_name: str | None
    rank: Point
    proc_mesh: ProcMesh
    creator: Identity | None
    title: str

    @property
    def proc(self) -> ProcMesh:
        return self.proc_mesh.slice(**self.rank)

    def __repr__(self) -> str:
        return self.title


class Instance:
    """An actor, or the root."""

    def __init__(
        self, identity: Identity, supervise: Callable[[MeshFailure], None], end: Callable[[str | None], None]
    ) -> None:
        """`supervise` must not block. `end` is given why the actor fails, or None if it only stops."""
        self.name = identity.name
        self.class_name = identity.class_name
        self.creator = identity.creator
        self.rank = identity.rank
        """Its place in the mesh that it was spawned on."""
        self.proc_mesh = identity.proc_mesh
        self.proc_id = _native.own_proc_id()
        self.actor_id = f"{self.name}@{self.proc_id}"

        self._identity = identity
        self._supervise = supervise
        self._end = end
        self._actors: set[Owned] = set()
        self._procs: set[ProcMesh] = set()

    @property
    def proc(self) -> ProcMesh:
        """Its own proc, as a mesh without dimensions."""
        return self._identity.proc

    def abort(self, reason: str | None = None) -> None:
        """Fails the actor once the running code yields. Its owner is told."""
        self._end(f"it aborted: {reason or 'no reason was given'}")

    def kill(self, reason: str | None = None) -> None:
        self.abort(reason)

    def stop(self, reason: str | None = None) -> None:
        """Stops the actor after the messages that it has been sent."""
        self._end(None)

    def _halt_actors(self, procs: Collection[str] | None = None) -> list[_native.Future[Any]]:
        return [halting for owned in list(self._actors) for halting in owned.halt(procs)]

    def _stop_children(self, limit: float = STOP_WAIT) -> None:
        """Its actors first, since they may need its procs while they clean up."""
        deadline = time.monotonic() + limit

        def wait(stops: list[_native.Future[None]]) -> None:
            for stop in stops:
                with contextlib.suppress(errors.DeadlineError):
                    stop.get(max(0, deadline - time.monotonic()))

        halts = self._halt_actors()
        wait([ActorMesh.stop(owned.shells) for owned in list(self._actors) if owned.shells])
        settle(halts, 0)

        procs, self._procs = self._procs, set()
        running = [started for mesh in procs if (started := mesh._started())]
        drains = drain([proc for started in running for proc in started._procs.ids()], None)
        wait([started.stop() for started in running])
        settle(drains, 0)

    def __repr__(self) -> str:
        return self._identity.title


class Context(NamedTuple):
    """The running actor, and its place in the slice that the present message was sent to."""

    actor_instance: Instance
    message_rank: Point


current: ContextVar[Context | None] = ContextVar("actix_mesh_monarch_context", default=None)


class Owned:
    """An owner's record of one actor mesh, which it keeps until every rank has ended."""

    def __init__(
        self, owner: Instance, name: str, title: str, extent: Extent, supervise: Callable[[MeshFailure], None]
    ) -> None:
        self.shells: ActorMesh | None = None
        self.failures: dict[int, str] = {}
        """The report of each rank that has failed."""

        self._owner = owner
        self._name = name
        self._title = title
        self._extent = extent
        self._supervise = supervise
        self._lock = threading.Lock()
        self._live = set(range(extent.nelements))
        self._watch: Watch | None = None

        self._address = _post.open_address(self._take_report)
        self.port: Port[tuple[int, str | None]] = Port(self._address)
        """Where each shell sends its rank as it ends, and why it has failed if it has."""

    def adopt(self, shells: ActorMesh) -> None:
        with self._lock:
            self.shells = shells
            if self._live:
                self._owner._actors.add(self)
                self._watch = shells.on_death(self._on_death)

    def halt(self, procs: Collection[str] | None) -> list[_native.Future[Any]]:
        """Cuts short the async endpoints of the actors on these procs, or on all. A stop would wait for them."""
        if self.shells is None:
            return []

        ids = self.shells._proc_mesh._procs.ids()
        ranks = [rank for rank in list(self._live) if procs is None or ids[rank] in procs]
        return halt(self.shells._part({"ranks": len(ranks)}, ranks)) if ranks else []

    def close(self) -> None:
        _post.close_address(self._address)
        self._owner._actors.discard(self)
        if self._watch:
            self._watch.cancel()

    def _take_report(self, letter: _post.Letter, tell: Callable[[bool], object]) -> None:
        assert isinstance(letter, bytes)
        self._note_end(*_pickle.loads(letter))
        tell(True)

    def _on_death(self, death: Death) -> None:
        self._note_end(death.rank, death.cause)

    def _note_end(self, rank: int, reason: str | None) -> None:
        with self._lock:
            if rank not in self._live:
                return
            self._live.remove(rank)
            if not self._live:
                self.close()

        if reason is not None:
            report = report_of(title_at(self._title, Point(rank, self._extent)), reason)
            self.failures[rank] = report
            self._supervise(MeshFailure(self._name, rank, report))


def halt(shells: ActorMesh) -> list[_native.Future[Any]]:
    """Only async shells need it. Give the result to `settle`."""
    if "halt" not in shells._endpoints:
        return []
    return [shells.halt.call(), *drain(shells._proc_mesh._procs.ids(), shells._name)]


def drain(procs: Iterable[str], name: str | None) -> list[_native.Future[Any]]:
    """Has the async shells of that name, or all, read their mail while an endpoint runs, to find a halt or a stop."""
    return [_post.post((proc, DRAIN_PORT), _pickle.dumps(name)) for proc in procs]


def settle(halts: Iterable[_native.Future[Any]], limit: float) -> None:
    """An actor that is gone needs no halting, but a broadcast to it or a dropped future would log a warning."""
    deadline = time.monotonic() + limit
    for halting in halts:
        with contextlib.suppress(errors.MeshError):
            halting.get(max(0, deadline - time.monotonic()))
        halting.cancel()


def report_of(title: str, reason: str) -> str:
    return f"The actor {title} and all its descendants have failed:\n{reason}"


def title_at(title: str, rank: Point) -> str:
    """From a mesh's `<root>.<module.Class name>` to its member's `<root>.<module.Class name{'gpus': 0/2}>`."""
    return f"{title[:-1]}{rank}>" if rank else title
