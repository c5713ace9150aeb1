"""`ProcMesh.run`: a function as the one call of an actor that lives for just that long."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from ._endpoints import Actor, endpoint
from ._native import Future, Promise
from ._threads import keep
from .errors import DeadlineError


class _Runner(Actor):
    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._call = partial(function, *args, **kwargs)

    @endpoint
    def run(self) -> Any:
        from inspect import isawaitable

        result = self._call()
        if not isawaitable(result):
            return result

        import asyncio

        async def finish() -> Any:
            return await result

        return asyncio.run(finish())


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
        title = str(getattr(function, "__name__", "function"))[:100].lstrip("$")
        steps = self._steps = [spawn(f"{title}#{os.urandom(4).hex()}", _Runner, (function, args, kwargs), {})]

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
