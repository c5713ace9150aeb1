"""Awaits futures that no caller waits for. One thread does that for the whole process, from the first errand on.

A finalizer may start an errand, so nothing here takes a lock. Two threads that race start two loops, which is harmless.
"""

from __future__ import annotations

import atexit
import functools
import os
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any

from ._threads import start

Errand = Callable[[], Coroutine[Any, Any, None]]


class _Runner:
    def __init__(self) -> None:
        import asyncio

        self.loop = asyncio.SelectorEventLoop()
        self.is_exiting = False
        self._tasks: set[asyncio.Task[None]] = set()

        start("actix-mesh-errands", self.loop.run_forever)
        # This runs before the exit handler that stops the proc, which fails all that is still awaited.
        atexit.register(setattr, self, "is_exiting", True)

    def begin(self, errand: Errand) -> None:
        task = self.loop.create_task(errand())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


_runner = functools.cache(_Runner)
os.register_at_fork(after_in_child=_runner.cache_clear)


def run(errand: Errand) -> None:
    """The errand belongs to no actor, so it outlives its caller's."""
    runner = _runner()
    runner.loop.call_soon_threadsafe(runner.begin, errand, context=Context())


def is_exiting() -> bool:
    return _runner().is_exiting
