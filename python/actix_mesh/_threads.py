"""Python work that goes on beside its caller, on daemon threads."""

import threading
from collections import deque
from collections.abc import Callable
from contextvars import copy_context
from typing import TypeVar

from ._native import Future, Promise

T = TypeVar("T")


def keep(promise: Promise, name: str, work: Callable[[], object]) -> None:
    """Ends the promise with the result of `work`, which runs on a new thread and in the caller's context."""

    def run() -> None:
        try:
            promise.succeed(work())
        except BaseException as error:
            promise.fail(error, str(error))

    threading.Thread(target=copy_context().run, args=(run,), name=name, daemon=True).start()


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
        self._lock = threading.Lock()
        self._calls: deque[Callable[[], object]] = deque()
        """The first one is running."""

    def add(self, call: Callable[[], object]) -> None:
        """`call` must not raise."""
        with self._lock:
            self._calls.append(call)
            if len(self._calls) == 1:
                threading.Thread(target=self._run, name=self._name, daemon=True).start()

    def _run(self) -> None:
        while True:
            self._context.run(self._calls[0])
            with self._lock:
                self._calls.popleft()
                if not self._calls:
                    return
