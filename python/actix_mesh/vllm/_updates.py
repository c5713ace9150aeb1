"""Fits an engine's updates between its requests.

1. Every worker pins the version, and may fetch it, while the engine serves.
2. New requests are held back, and those that the engine has accepted end on the old weights.
3. The caches are cleared, and the workers write.
4. The engine serves again, unless the write has left it with no single version.

An update waits by yielding, and the core's loop takes it further between two steps. Updates run one at a time.

Joint cores can talk only once all are paused, and none can leave a pause alone. So each takes every update as far as
step 3, where they learn of each other's failures, and all take users' pauses only between updates.
"""

import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from ..errors import UpdateError
from . import _agreement
from ._core import Core
from ._receiver import Receiver
from ._settings import UpdateInfo

_Steps = Generator[None, None, None]

_SHORTEST_PAUSE = 0.002
_LONGEST_PAUSE = 0.05
"""Seconds between two looks. Each costs the workers a call, so they get rarer as a wait goes on."""


@dataclass
class _Update:
    info: UpdateInfo
    answer: Any
    outcome: Future[Any] = field(default_factory=Future)
    began: float = field(default_factory=time.monotonic)

    def check_deadline(self, awaited: str, cure: str) -> None:
        if time.monotonic() > self.began + self.info.timeout:
            raise UpdateError(f"{awaited} after {self.info.timeout:g}s; {cure}. No weight has changed.")


class Updates:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._queue: deque[_Update] = deque()

    def start(self, info: UpdateInfo, answer: Any) -> Future[Any]:
        """The future gives `answer` once the engine has the version."""
        update = _Update(info, answer)
        self._queue.append(update)

        if len(self._queue) == 1:
            self._advance(self._run_all(), time.monotonic())
        return update.outcome

    def _advance(self, steps: _Steps, began: float) -> None:
        for _ in steps:
            pause = min(max((time.monotonic() - began) / 20, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            if self._core.can_call_later():
                self._core.call_later(pause, lambda: self._advance(steps, began))
                return
            time.sleep(pause)

    def _run_all(self) -> _Steps:
        while self._queue:
            update = self._queue[0]
            try:
                yield from self._run(update)
                update.outcome.set_result(update.answer)
            except Exception as error:
                update.outcome.set_exception(self._explained(error))
            finally:
                self._queue.popleft()

        self._core.release_pauses()

    def _explained(self, error: Exception) -> Exception:
        if not self._core.is_one_of_several:
            return error
        return UpdateError(f"{error} That is one data-parallel rank. Others may have the version, so update again.")

    def _run(self, update: _Update) -> _Steps:
        core = self._core
        if core.is_joint:
            core.hold_pauses()

        try:
            try:
                yield from self._prepare(update.info)
                yield from self._drain(update)
            except Exception as error:
                if not core.is_joint:
                    raise
                core.ask(Receiver.abort, str(error))

            yield from self._pause(update)
            self._write(update.info)
        finally:
            core.go_on()
            core.ask(Receiver.end)

    def _prepare(self, info: UpdateInfo) -> _Steps:
        reports = self._core.ask(Receiver.prepare, info)
        self._core.check_can_update()

        for _ in _agreement.settle(self._core.ask, info, reports):
            # A trainer that has died may have asked for a version that never comes.
            if len(self._queue) > 1 or self._core.has_held_update():
                raise UpdateError("a later update has taken this one's place")
            yield

    def _drain(self, update: _Update) -> _Steps:
        self._core.hold_pauses()
        self._core.hold_requests()

        while update.info.in_flight == "wait" and self._core.has_running_requests():
            if not self._core.has_loop:
                raise UpdateError('requests are under way; step the engine until they end, or give in_flight="keep"')
            update.check_deadline("requests are still under way", 'give a longer timeout, or in_flight="keep"')
            yield

    def _pause(self, update: _Update) -> _Steps:
        pausing = self._core.pause()
        while pausing is not None and not pausing.done():
            if not self._core.is_joint:
                update.check_deadline("the engine has not come to rest", "see if a KV connector is holding blocks")
            yield

    def _write(self, info: UpdateInfo) -> None:
        """The engine is paused, and nothing else happens in its core until this returns."""
        core = self._core
        self._agree_after(core.check_can_update, info)

        if info.in_flight == "abort":
            core.abort_requests()
        self._agree_after(core.clear_caches, info)

        try:
            reports = core.write_jointly()
        except BaseException:
            core.set_version(None)
            raise

        if _agreement.is_mixed(reports):
            core.set_version(None)
        core.set_version(_agreement.check_written(reports))

    def _agree_after(self, step: Callable[[], None], info: UpdateInfo) -> None:
        """Raises on all joint cores, unless the step has succeeded on all and their workers are still prepared."""
        core = self._core
        try:
            step()
        except Exception as error:
            core.ask(Receiver.abort, str(error))

        for _ in _agreement.settle(core.ask_jointly, info, core.ask_jointly(Receiver.poll)):
            time.sleep(_SHORTEST_PAUSE)
