"""Plain functions on procs, each as an actor of its own: `ProcMesh.run` and `ProcMesh.set_up`."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from ._endpoints import Actor, endpoint
from ._native import Future, Promise
from ._threads import keep
from .errors import DeadlineError


def actor_name(function: Callable[..., Any]) -> str:
    """Errors and `status` then show the function's name."""
    title = str(getattr(function, "__name__", "function"))[:100].lstrip("$")
    return f"{title}#{os.urandom(4).hex()}"


def _result_of(call: Callable[[], Any]) -> Any:
    from inspect import isawaitable

    result = call()
    if not isawaitable(result):
        return result

    import asyncio

    async def finish() -> Any:
        return await result

    return asyncio.run(finish())


class SetUp(Actor):
    """It stays, so a replacement builds it again, in its turn among the other actors."""

    def __init__(self, call: Callable[[], Any]) -> None:
        _result_of(call)


class _Runner(Actor):
    def __init__(self, call: Callable[[], Any]) -> None:
        self._call = call

    @endpoint
    def run(self) -> Any:
        return _result_of(self._call)


class Run(Future):  # type: ignore[type-arg]
    """The future of the results. `spawn` starts actors, and is given their name, their class and its arguments."""

    def __new__(cls, *_: object) -> Run:
        promise = Promise(detached=True)
        run = super().__new__(cls, promise)
        run._promise = promise
        return run

    def __init__(
        self, spawn: Callable[..., Future[Any]], function: Callable[..., Any], args: tuple[Any, ...], kwargs: Any
    ) -> None:
        self._promise: Promise
        steps = self._steps = [spawn(actor_name(function), _Runner, (partial(function, *args, **kwargs),), {})]

        def call_and_stop() -> object:
            runners = steps[0].get()
            steps.append(runners.run.call())
            stopped = runners.stop()

            # After a failure, the other ranks may wait for ever for the one that failed.
            results = steps[1].get()
            stopped.get()
            return results

        keep(self._promise, "actix-mesh-run", call_and_stop)

    def get(self, timeout: float | None = None) -> Any:
        try:
            return super().get(timeout)
        except DeadlineError:
            if self.done():
                return super().get()

        whom = self._steps[-1]._awaited()
        raise DeadlineError(f"no result within {timeout}s from {whom}; the operation goes on")
