"""Tells a user's function, or a tqdm bar, how far a long call has come.

The work only stores two numbers. A thread of its own looks at them and calls the user's code, so code that is slow or
raises can't hold the work up or make it fail.
"""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

from .. import _native
from .._native import Future

_T = TypeVar("_T")

_PERIOD = 0.05
"""Seconds between two looks at the numbers."""
_LAST_CALL = 0.25
"""Seconds that a result waits at most for the last call, so that a bar is full before it is closed."""


class Bar(Protocol):
    """What is used of a tqdm bar."""

    n: Any
    total: Any

    def update(self, n: int, /) -> object: ...


Progress = Callable[[int, int], object] | Bar
"""A function of the bytes done and the total, or a bar."""


def check(progress: Progress | None) -> None:
    if isinstance(progress, type) or not (progress is None or callable(progress) or hasattr(progress, "update")):
        raise TypeError(f"progress is a function of the bytes done and the total, or a tqdm bar, not {progress!r}")


def _tell(progress: Progress, done: int, total: int) -> None:
    if callable(progress):
        progress(done, total)
    else:
        progress.total = total
        progress.update(done - progress.n)


class _Reporter:
    """Reports the numbers of `native` until `finish`, or until `goes_on` is false."""

    def __init__(self, progress: Progress, native: _native.Progress, goes_on: Callable[[], bool]) -> None:
        self._has_ended = threading.Event()
        arguments = (progress, native, goes_on)
        self._thread = threading.Thread(target=self._run, args=arguments, name="actix-mesh-progress", daemon=True)
        self._thread.start()

    def _run(self, progress: Progress, native: _native.Progress, goes_on: Callable[[], bool]) -> None:
        told = None
        is_last = False
        while not is_last:
            is_last = self._has_ended.wait(_PERIOD) or not goes_on()
            numbers = native.get()
            if numbers is None or numbers == told:
                continue

            told = numbers
            try:
                _tell(progress, *numbers)
            except Exception:
                logging.getLogger("actix_mesh").warning("progress raised, and is not called again", exc_info=True)
                return

    def finish(self, result: _T) -> _T:
        self._has_ended.set()
        # The user's function may itself look at the call's future.
        if self._thread is not threading.current_thread():
            self._thread.join(_LAST_CALL)
        return result


def reported(progress: Progress | None, start: Callable[[_native.Progress | None], Future[_T]]) -> Future[_T]:
    """The future that `start` gives, whose work has the numbers to fill in."""
    check(progress)
    if progress is None:
        return start(None)

    native = _native.Progress()
    future = start(native)
    return future._then(_Reporter(progress, native, native.is_in_use).finish)


@contextlib.contextmanager
def reporting(progress: Progress | None) -> Iterator[_native.Progress | None]:
    """Gives numbers to fill in, for work that ends within the block."""
    if progress is None:
        yield None
        return

    native = _native.Progress()
    reporter = _Reporter(progress, native, lambda: True)
    try:
        yield native
    finally:
        reporter.finish(None)
