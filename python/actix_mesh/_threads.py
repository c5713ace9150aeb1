"""Python work that goes on beside its caller, on daemon threads.

Nothing here waits for another thread. Callers may hold supervision's lock, and any thread may run a finalizer that
wants that lock, even one that is only just starting.
"""

import _thread
import threading
from collections import deque
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import TypeVar

from ._native import Future, Promise

T = TypeVar("T")


def start(name: str, run: Callable[[], object]) -> None:
    """`Thread.start` waits for the new thread, so a bare thread calls it."""

    def start_or_run() -> None:
        try:
            threading.Thread(target=run, name=name, daemon=True).start()
        except RuntimeError:
            run()

    _thread.start_new_thread(start_or_run, ())


def keep(promise: Promise, name: str, work: Callable[[], object]) -> None:
    """Ends the promise with the result of `work`, which runs on a new thread and in the caller's context."""

    def run() -> None:
        try:
            promise.succeed(work())
        except BaseException as error:
            promise.fail(error, str(error))

    start(name, partial(copy_context().run, run))


def in_background(name: str, work: Callable[[], T]) -> Future[T]:
    """The same, for a future. Cancelling that ends only the wait."""
    promise = Promise(detached=True)
    future: Future[T] = Future(promise)
    keep(promise, name, work)
    return future


class Serial:
    """Runs calls one after another, in the context of its maker. It has a thread only while it has calls."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._context = copy_context()
        self._running = threading.Lock()
        """It is only ever tried."""
        self._calls: deque[Callable[[], object]] = deque()

    def add(self, call: Callable[[], object]) -> None:
        """`call` must not raise."""
        self._calls.append(call)
        if self._running.acquire(blocking=False):
            try:
                start(self._name, self._run)
            except RuntimeError:
                self._running.release()
                raise

    def _run(self) -> None:
        while True:
            while self._calls:
                self._context.run(self._calls.popleft())

            # A call that came just before the release has found the lock taken.
            self._running.release()
            if not self._calls or not self._running.acquire(blocking=False):
                return
