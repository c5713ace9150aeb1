"""Which proc has each rank of a mesh, and how another takes its place.

A mesh, its slices and their actor meshes share one roster, so a replacement shows in all of them at once. A mesh that
arrives in a message has a roster of its own, which lacks a plan and so never changes.

Invariants:

- A rank changes hands only once the new proc has all its actors. Until then, calls fail as undelivered.
- A rank has at most one live proc, and none once it has been stopped.
- Each listener hears of each death once, even if the rank is replaced before the watching thread learns of it.
"""

from __future__ import annotations

import logging
import os
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from . import _deaths, _native
from ._deaths import End
from ._shape import Point, Sizes, format_place
from ._threads import in_background
from .errors import ForkError, MeshError, SpawnError

if TYPE_CHECKING:
    from ._spawning import Plan

Listener = Callable[[int, str, End], None]
"""It gets a dead proc's rank and id under the lock, and must neither block nor raise."""

_THREAD = "actix-mesh-replace"


class Roster:
    def __init__(self, sizes: Sizes, ids: list[str], plan: Plan | None = None) -> None:
        self.sizes = sizes
        self.ids = list(ids)
        self.changes = 0
        self.recipes = [_native.Recipes() for _ in ids] if plan else []

        self._plan = plan
        self._process = os.getpid()
        self._followers: weakref.WeakKeyDictionary[_native.Actors, Sequence[int]] = weakref.WeakKeyDictionary()

        self._listeners: dict[int, dict[Listener, None]] = {}
        """Each rank's, oldest first."""
        self._rank_of: dict[str, int] = {}
        """For the procs that have been watched or replaced."""
        self._dead: dict[int, End] = {}
        self._ending: set[str] = set()
        """The procs that this process has asked to end. However they do, it is no death."""
        self._stopped: set[int] = set()

        self._restarts: Counter[int] = Counter()
        """How many each rank has left."""
        self._replacing: defaultdict[int, set[Callable[[], None]]] = defaultdict(set)
        self._turns: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)
        self._has_replaced = threading.Condition(_deaths.state.lock)
        self._newcomers: dict[int, str] = {}
        """Replacements that have started, and don't have their actors yet."""
        self._failures: dict[int, MeshError] = {}

    @property
    def lock(self) -> threading.RLock:
        if self._process != os.getpid():
            raise ForkError("this process is a fork, and a proc doesn't survive fork; start a new one here")
        return _deaths.state.lock

    def procs(self, ranks: Iterable[int]) -> _native.Procs:
        with self.lock:
            return _native.Procs([self.ids[rank] for rank in ranks])

    def add_follower(self, actors: _native.Actors, ranks: Sequence[int]) -> None:
        """Keeps the actors' addresses on the present procs of `ranks`. Hold the lock from making them until here."""
        if self._plan:
            self._followers[actors] = ranks

    def recipes_of(self, ranks: Iterable[int]) -> list[_native.Recipes]:
        """It is empty if the ranks can't be replaced."""
        return [self.recipes[rank] for rank in ranks] if self._plan else []

    def forget_actor(self, name: str, ranks: Iterable[int]) -> None:
        with self.lock:
            for recipes in self.recipes_of(ranks):
                recipes.forget(name)

    def stop(self, ranks: Sequence[int]) -> _native.Future[None]:
        with self.lock:
            ids = [self.ids[rank] for rank in ranks]
            ids += [self._newcomers[rank] for rank in ranks if rank in self._newcomers]
            self._ending.update(ids)
            self._stopped.update(ranks)

            for rank in ranks:
                self._dead.pop(rank, None)
                self._restarts.pop(rank, None)
                if self._plan:
                    self.recipes[rank] = _native.Recipes()
            self._watch_as_needed(ranks)
            return _native.Procs(ids).stop()

    def deaths(self, ranks: Iterable[int]) -> dict[int, tuple[str, End]]:
        """The id and the end of each of these ranks that is dead."""
        with self.lock:
            dead = {}
            for rank in ranks:
                self._look_at(rank)
                if rank in self._dead:
                    dead[rank] = (self.ids[rank], self._dead[rank])
            return dead

    def listen(self, listener: Listener, ranks: Sequence[int]) -> None:
        """It hears of the ranks that are dead already, too."""
        with self.lock:
            dead = self.deaths(ranks)
            for rank in ranks:
                self._listeners.setdefault(rank, {})[listener] = None
            self._watch_as_needed(ranks)

            for rank, (proc, end) in dead.items():
                listener(rank, proc, end)

    def stop_listening(self, listener: Listener, ranks: Sequence[int]) -> None:
        if self._process != os.getpid():
            return

        with self.lock:
            for rank in ranks:
                self._listeners.get(rank, {}).pop(listener, None)
            self._watch_as_needed(ranks)

    def _watch_as_needed(self, ranks: Iterable[int]) -> None:
        """Watching keeps the roster alive, so it lasts only while somebody wants the news."""
        for rank in ranks:
            if self._listeners.get(rank) or self._restarts[rank]:
                self._rank_of[self.ids[rank]] = rank
                _deaths.watch(self.ids[rank], self._on_end)
            else:
                _deaths.unwatch(self.ids[rank], self._on_end)

    def _on_end(self, proc: str, end: End) -> None:
        rank = self._rank_of[proc]
        if self.ids[rank] == proc:
            self._note(rank, end)

    def _look_at(self, rank: int) -> None:
        if end := _deaths.end_of(self.ids[rank]):
            self._note(rank, end)

    def _note(self, rank: int, end: End) -> None:
        proc = self.ids[rank]
        if end.is_clean or proc in self._ending or rank in self._dead:
            return

        self._dead[rank] = end
        for listener in list(self._listeners.get(rank, ())):
            listener(rank, proc, end)
        self._restart_if_allowed(rank)

    def allow_restarts(self, ranks: Sequence[int], limit: int) -> None:
        with self.lock:
            self._checked_plan()
            dead = self.deaths(ranks)

            for rank in ranks:
                self._restarts.pop(rank, None)
                if limit and rank not in self._stopped:
                    self._restarts[rank] = limit
            self._watch_as_needed(ranks)

            # A replacement that is under way may yet fail. If it doesn't, the restart finds its work done.
            for rank in dead:
                self._restart_if_allowed(rank)

    def _restart_if_allowed(self, rank: int) -> None:
        if self._restarts[rank]:
            self._begin(rank, partial(self._restart, rank, self.ids[rank]))

    def _restart(self, rank: int, old: str) -> None:
        """Every attempt counts against the limit, unless it is the host that is gone."""
        log = logging.getLogger("actix_mesh.supervision")
        place = format_place(Point(self.sizes, rank))

        while self._take_restart(rank, old):
            log.warning("restarting the proc at %s; %d more restarts are allowed", place, self._restarts[rank])
            try:
                self._replace(rank, old, None)
            except MeshError as error:
                if rank not in self._stopped and not _deaths.state.is_exiting:
                    log.warning("the proc at %s could not be restarted: %s", place, error)

                if self._has_lost_its_host(rank):
                    with self.lock:
                        if rank in self._restarts:
                            self._restarts[rank] += 1
                    return

    def _has_lost_its_host(self, rank: int) -> bool:
        host = self._checked_plan().host_of(rank)
        return host is not None and _deaths.end_of(host) is not None

    def _take_restart(self, rank: int, old: str) -> bool:
        with self.lock:
            if self.ids[rank] != old or not self._restarts[rank] or _deaths.state.is_exiting:
                return False
            self._restarts[rank] -= 1
            return True

    def replace(self, rank: int, old: str, host: str | None) -> _native.Future[None]:
        """It does nothing if another proc has taken the place of `old` by its turn."""
        with self.lock:
            self._checked_plan()
            self._look_at(rank)
            return self._begin(rank, partial(self._replace, rank, old, host))

    def has_had(self, ranks: Iterable[int], proc: str) -> bool:
        return any(proc == self.ids[rank] or self._rank_of.get(proc) == rank for rank in ranks)

    def _checked_plan(self) -> Plan:
        if self._plan is None:
            raise SpawnError(
                "only the process that spawned these procs can replace them, and not through a copy from a message; "
                "a launcher restarts its own ranks, and current_world() then gives the new ones"
            )
        return self._plan

    def _begin(self, rank: int, work: Callable[[], None]) -> _native.Future[None]:
        """Runs `work` after the rank's other replacements."""
        turn = self._turns[rank]

        def in_turn() -> None:
            try:
                with turn:
                    work()
            finally:
                with self._has_replaced:
                    self._replacing[rank].discard(work)
                    self._has_replaced.notify_all()

        # The caller has the lock, so the thread can't end first. If none starts, there is nothing to wait for.
        future = in_background(_THREAD, in_turn)
        self._replacing[rank].add(work)
        return future

    def _replace(self, rank: int, old: str, host: str | None) -> None:
        with self.lock:
            self._check_not_stopped(rank)
            if self.ids[rank] != old:
                return
            self._ending.add(old)

        try:
            # The old proc may hold a GPU's memory, a port or a file's lock.
            _native.Procs([old]).stop().get()
            self._install(rank, self._checked_plan().start_rank(rank, host).get())
        except MeshError as error:
            self._failures[rank] = error
            raise

    def _install(self, rank: int, new: str) -> None:
        try:
            with self.lock:
                self._check_not_stopped(rank)
                self._newcomers[rank] = new
            built = self.recipes[rank].build_on(new).get()

            with self.lock:
                self._check_not_stopped(rank)
                self._hand_over(rank, new)
                stopped_meanwhile = set(built) - set(self.recipes[rank].names())
        except BaseException:
            _native.Procs([new]).stop().get()
            raise
        finally:
            with self.lock:
                self._newcomers.pop(rank, None)

        for name in stopped_meanwhile:
            _native.Actors(_native.Procs([new]), name, list(self.sizes.items()), [rank]).stop().get()

    def _check_not_stopped(self, rank: int) -> None:
        if rank in self._stopped:
            raise SpawnError(f"the proc at {format_place(Point(self.sizes, rank))} has been stopped; spawn new procs")

    def _hand_over(self, rank: int, new: str) -> None:
        old = self.ids[rank]
        self.ids[rank] = new
        self.changes += 1
        self._rank_of[old] = rank
        self._ending.discard(old)
        self._dead.pop(rank, None)
        self._failures.pop(rank, None)

        for actors, ranks in list(self._followers.items()):
            if rank in ranks:
                actors.move_to(self.procs(ranks))
        self._watch_as_needed([rank])

    def wait_for_replacements(self, ranks: Sequence[int]) -> None:
        """Raises if any of the ranks then lacks a proc."""

        def is_over(rank: int) -> bool:
            self._look_at(rank)
            return not self._replacing.get(rank)

        with self.lock:
            while busy := [rank for rank in ranks if not is_over(rank)]:
                for rank in busy:
                    self._has_replaced.wait_for(partial(is_over, rank))

            for rank in ranks:
                self._check_not_stopped(rank)
                if end := _deaths.end_of(self.ids[rank]):
                    gone = f"the proc at {format_place(Point(self.sizes, rank))} is gone: {end.cause}"
                    raise SpawnError(f"{gone}; {self._cure(rank)}") from self._failures.get(rank)

    def _cure(self, rank: int) -> str:
        if self._plan is None:
            return "this mesh is a copy or a launcher's, and follows no replacement, so get it again"
        if self._has_lost_its_host(rank):
            return "its host is gone too, so call replace with on=another_host"

        restarts = "it has no restart left" if rank in self._restarts else "restart_on_death is not on"
        if failure := self._failures.get(rank):
            return f"{restarts}, and the last replacement failed, so mend this and call replace: {failure}"
        return f"{restarts}, so call replace"
