"""Work that waits for one future after another, on a thread that has other things to do in between."""

import contextlib
import time
from collections.abc import Generator
from typing import Any, Generic, TypeVar

from .._native import Future
from ..store._pulls import ends_within

_T = TypeVar("_T")

Steps = Generator[Future[Any], None, _T]


def result_of(future: Future[_T]) -> Steps[_T]:
    yield future
    return future.get()


def run(steps: Steps[_T]) -> _T:
    """Blocks until they have ended."""
    try:
        while True:
            next(steps)
    except StopIteration as end:
        result: _T = end.value
        return result


class Task(Generic[_T]):
    """Steps that go on only in calls of `advance`."""

    def __init__(self, steps: Steps[_T]) -> None:
        self.result: _T | None = None
        self.error: Exception | None = None
        self._steps = steps
        self._awaited: Future[Any] | None = None

    def is_running(self) -> bool:
        return self.result is None and self.error is None

    def advance(self, seconds: float) -> None:
        """Goes as far as it can in that time."""
        until = time.monotonic() + seconds
        try:
            while self.is_running() and self._has_step_ended(until):
                self._awaited = next(self._steps)
        except StopIteration as end:
            self.result = end.value
            self._awaited = None
        except Exception as error:
            self.fail(error)

    def _has_step_ended(self, until: float) -> bool:
        return self._awaited is None or ends_within(self._awaited, max(0, until - time.monotonic()))

    def fail(self, error: Exception) -> None:
        """Drops the result, or returns once the steps have stopped writing. The first error stays."""
        if self._awaited is not None and self._awaited.cancel():
            with contextlib.suppress(BaseException):
                self._awaited.get()

        self._awaited = None
        self._steps.close()
        self.result = None

        # A traceback would keep the steps' locals, and so their pins.
        self.error = self.error or error.with_traceback(None)
