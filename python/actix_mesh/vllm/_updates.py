"""Fits an engine's updates between its requests.

1. Every worker pins the version, and may fetch it, while the engine serves.
2. New requests are held back, and those that the engine has accepted end on the old weights.
3. The caches are cleared, and the workers write.
4. The engine serves again, unless the write has left it with no single version.

An update waits by yielding, and the core's loop takes it further between two steps. Updates run one at a time.
"""

import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..errors import UpdateError
from . import _agreement
from ._receiver import Receiver
from ._settings import UpdateInfo

if TYPE_CHECKING:
    from ._core import Core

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


class Updates:
    def __init__(self, core: "Core") -> None:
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
            if self._core.has_loop:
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
                update.outcome.set_exception(error)
            finally:
                self._queue.popleft()

    def _run(self, update: _Update) -> _Steps:
        core = self._core
        try:
            try:
                yield from self._prepare(update.info)
                yield from self._drain(update)
            except UpdateError as error:
                if not core.is_joint:
                    raise
                # The other cores learn of it once all are paused.
                core.ask(Receiver.abort, str(error))

            pausing = core.pause(update.info.in_flight)
            while pausing is not None and not pausing.done():
                yield
            self._write(update.info)
        finally:
            core.go_on()
            core.ask(Receiver.end)

    def _prepare(self, info: UpdateInfo) -> _Steps:
        reports = self._core.ask(Receiver.prepare, info)
        self._check_awake()

        for _ in _agreement.settle(self._core.ask, info, reports):
            # A trainer that has died may have asked for a version that never comes.
            if len(self._queue) > 1:
                raise UpdateError("a later update has taken this one's place")
            yield

    def _check_awake(self) -> None:
        if self._core.are_weights_asleep():
            raise UpdateError("the weights are asleep; wake them up first, with the tag 'weights'")

    def _drain(self, update: _Update) -> _Steps:
        self._core.hold_new_requests()

        while update.info.in_flight == "wait" and self._core.has_running_requests():
            if not self._core.has_loop:
                raise UpdateError('requests are under way; step the engine until they end, or give in_flight="keep"')
            if time.monotonic() > update.began + update.info.timeout:
                raise UpdateError(
                    f"requests are still under way after {update.info.timeout:g}s, so no weight has changed; give a "
                    'longer timeout, or in_flight="keep" or "abort"'
                )
            yield

    def _write(self, info: UpdateInfo) -> None:
        """The engine is paused, and nothing else happens in its core until this returns."""
        core = self._core
        self._abort_unless(self._check_awake)
        self._abort_unless(core.clear_caches)

        for _ in _agreement.settle(core.ask_jointly, info, core.ask_jointly(Receiver.poll)):
            time.sleep(_SHORTEST_PAUSE)

        try:
            reports = core.write_jointly()
        except BaseException:
            core.set_version(None)
            raise

        if _agreement.is_mixed(reports):
            core.set_version(None)
        core.set_version(_agreement.check_written(reports))

    def _abort_unless(self, step: Callable[[], None]) -> None:
        """Its failure becomes the workers' own, since joint cores hear only from those."""
        try:
            step()
        except Exception as error:
            self._core.ask(Receiver.abort, str(error))
