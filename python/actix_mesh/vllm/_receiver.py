"""One worker's side of an update.

An update has two halves. `prepare` pins a version, and may fetch it. That never blocks the worker for long, and `poll`
takes it further between two forward passes. `write` then blocks until the model has the version.
"""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from .. import _native
from ..errors import DeadlineError, MeshError, MixedError, UpdateError, _SourceLostError
from ..store._pulls import DEFAULT_TIMEOUT
from ..store._version_check import Version
from ._landing import Landing, Published, catalog_of
from ._model import Model
from ._settings import InitInfo, UpdateInfo, parse
from ._steps import Steps, Task, result_of, run

_FIRST_WAIT = 0.01
"""Seconds for which `prepare` blocks. That is enough to pin a version that is there, which spares a round of polls."""
_GRACE = 1.0
"""Seconds after the deadline in which a step can still fail by itself, and say what it was waiting for."""
_WRITING_TIME = DEFAULT_TIMEOUT
"""Seconds by which a pin outlasts the deadline, so that it doesn't lapse under a write that has begun."""
_ANSWER_TIME = 10.0
"""Seconds for which a paused engine waits for the trainer, or for a replica that can stand in for it."""


@dataclass(frozen=True)
class Report:
    """A worker's answer. If it has neither a version nor an error, it is still preparing."""

    worker: str
    version: Version | None = None
    error: str | None = None
    is_mixed: bool = False


@dataclass(frozen=True)
class _Prepared:
    version: Version
    catalog: list[Published]
    reserved: _native.Reserved | None
    """None if it has landed already."""
    is_fetched: bool = False


class Receiver:
    """All calls come from the worker's own thread."""

    def __init__(self, model: Model, worker: str) -> None:
        self.version: Version | None = None
        """What the model has from a feed."""
        self._model = model
        self._worker = worker
        self._is_mixed = False
        self._has_written = False

        self._feed: InitInfo | None = None
        self._subscriber: _native.Subscriber | None = None
        self._preparation: Task[_Prepared] | None = None
        self._deadline = 0.0

        self._landing: Landing | None = None
        self._planned_memory: list[int] = []
        self._has_read = False
        """The subscriber has read into the landing, and so knows its shards."""

    def attach(self, feed: InitInfo) -> None:
        """It waits for neither the store nor the trainer."""
        feed = replace(feed, address=_native.Store.prepare_for(feed.store_address()))
        if self._feed is not None and feed in (self._feed, replace(self._feed, relay=None)):
            return

        store = _native.Store(feed.store_address())
        subscriber = _native.Subscriber.start(store, feed.name, None, True, False, feed.relay).get()
        self.detach()
        self._feed = feed
        self._subscriber = subscriber

    def detach(self) -> None:
        self.release("the engine has left the feed")
        if self._subscriber is not None:
            self._subscriber.close()

        self._feed = None
        self._subscriber = None
        self._landing = None

    def release(self, reason: str) -> None:
        """Lets go of the parameters' memory, from which it may have been serving other replicas."""
        self.abort(reason)
        if self._landing is not None:
            self._landing.drop_views()
        if self._subscriber is not None:
            with contextlib.suppress(MeshError):
                self._subscriber.let_go().get()
        _native.release_dropped()

    def drop_plan_if_moved(self) -> None:
        if self._landing is not None and self._planned_memory != self._model.memory():
            self.release("vLLM has moved the parameters")
            self._landing = None

    def prepare(self, update: UpdateInfo) -> Report:
        self.end()
        self.drop_plan_if_moved()

        self._deadline = time.monotonic() + update.timeout + _GRACE
        preparation = Task(self._prepare(update))
        try:
            if update.feed is not None:
                self.attach(parse(InitInfo, update.feed, "feed"))
        except Exception as error:
            preparation.fail(error)

        self._preparation = preparation
        preparation.advance(_FIRST_WAIT)
        return self.poll()

    def catch_up(self, update: UpdateInfo) -> Report:
        """Prepares that version unless it has done so, in which case its pin keeps the version for the others."""
        report = self.poll()
        is_behind = report.version is not None and report.version[0] != update.version
        return self.prepare(update) if is_behind else report

    def poll(self) -> Report:
        preparation = self._preparation
        assert preparation is not None

        preparation.advance(0)
        if preparation.is_running() and time.monotonic() > self._deadline:
            preparation.fail(DeadlineError("the deadline passed while it read the version; give a longer timeout"))
        return self._report(preparation.result.version if preparation.result else None, preparation.error)

    def abort(self, reason: str) -> None:
        """Fails the update that is under way, if there is one."""
        if self._preparation is None:
            return

        if (prepared := self._preparation.result) and prepared.reserved:
            prepared.reserved.give_up()
        self._preparation.fail(UpdateError(reason))

    def end(self) -> None:
        self.abort("it has ended")
        self._preparation = None

    def report_write(self, update: Callable[[], None]) -> Report:
        """`update` calls `write`, and may do more around it."""
        self._has_written = False
        try:
            update()
        except Exception as error:
            self._is_mixed |= self._has_written
            return self._report(None, error)
        return self._report(self.version)

    def _report(self, version: Version | None, error: Exception | None = None) -> Report:
        return Report(self._worker, version, (str(error) or repr(error)) if error else None, self._is_mixed)

    def _prepare(self, update: UpdateInfo) -> Steps[_Prepared]:
        reserved = yield from self._reserve(update.version, update.timeout)
        reserved, described = yield from result_of(reserved.describe())

        catalog = self._model.fitted(catalog_of(described))
        if self._landing is not None and self._landing.catalog != catalog:
            self._landing = None

        # Nothing lands in such a model's parameters, so all of it can be read while the engine serves.
        if not self._model.can_plan:
            version = yield from self._read(reserved, self._landing or self._plan(catalog))
            return _Prepared(version, catalog, None)

        if update.overlap and self._landing is not None and self._has_read:
            yield from result_of(reserved.fetch())
            fetched = yield from result_of(self._attached().fetched())
            return _Prepared(fetched.version(), catalog, fetched, is_fetched=True)

        return _Prepared(reserved.version(), catalog, reserved)

    def _attached(self) -> _native.Subscriber:
        if self._subscriber is None:
            raise UpdateError("the engine has no feed; call init_weight_transfer_engine with an address and a name")
        return self._subscriber

    def _reserve(self, version: int | None, timeout: float) -> Steps[_native.Reserved]:
        subscriber = self._attached()
        try:
            yield from result_of(subscriber.available(False, version, timeout))
        except DeadlineError as error:
            assert self._feed is not None
            cure = f"`python -m actix_mesh status {self._feed.address}` shows if {self._feed.name!r} is published"
            raise DeadlineError(f"{error}; {cure}") from None
        return (yield from result_of(subscriber.reserve_for_fetch(version, timeout + _WRITING_TIME)))

    def _plan(self, catalog: list[Published]) -> Landing:
        self._has_read = False
        self._landing = self._model.plan(catalog)
        self._planned_memory = self._model.memory()
        return self._landing

    def _read(self, reserved: _native.Reserved, landing: Landing) -> Steps[Version]:
        version, _ = reserved.version()
        pulled: dict[str, Any]

        try:
            pulled, _ = yield from result_of(reserved.read_into(landing.views))
        except _SourceLostError:
            if self._has_read:
                raise

            # The trainer is away. Only now that the subscriber knows its shards can it find replicas that have them.
            reserved = yield from self._reserve(version, _ANSWER_TIME)
            pulled, _ = yield from result_of(reserved.read_into(landing.views))

        self._has_read = True
        return pulled["version"], pulled["trainer"]

    def write(self) -> None:
        """Gives the model the version that is prepared. Nothing may use the model meanwhile."""
        prepared = self._preparation.result if self._preparation else None
        if prepared is None:
            raise UpdateError("a worker can't update by itself, since it can't hold requests back; ask its engine")

        # The trainer may have gone while requests were awaited. A read that found that out would leave a mix.
        reserved = prepared.reserved
        if reserved and not prepared.is_fetched:
            reserved = _renewed(reserved)

        was_mixed = self._is_mixed
        self._is_mixed = True
        try:
            self._model.begin()
            landing = self._landing or self._plan(prepared.catalog)
            self._model.synchronize()
            version = run(self._read(reserved, landing)) if reserved else prepared.version
        except Exception as error:
            if self._model.is_intact and not isinstance(error, MixedError):
                self._model.abandon()
                self._is_mixed = was_mixed
            raise
        finally:
            if reserved:
                reserved.give_up()

        self._model.finish(landing)
        self.version = version
        self._is_mixed = False
        self._has_written = True


def _renewed(reserved: _native.Reserved) -> _native.Reserved:
    """Raises unless every rank of the trainer still answers for the version."""
    asking = reserved.describe()
    try:
        return asking.get(_ANSWER_TIME)[0]
    except DeadlineError:
        raise DeadlineError(f"the trainer has been silent for {_ANSWER_TIME:g}s; update again when it runs") from None
    finally:
        asking.cancel()
