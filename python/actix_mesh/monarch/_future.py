"""Monarch's future. Unlike ours, it can't be cancelled: a task that is cancelled only stops waiting."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from .. import _errands, _native, errors
from ._errors import SupervisionError, unwrap

if TYPE_CHECKING:
    import asyncio

R = TypeVar("R")
U = TypeVar("U")

_TRANSLATED = (errors.ActorError, errors.DeliveryError, errors.DeadlineError)

Explain = Callable[[errors.MeshError], str]
"""Says why a call got no answer, or has none yet."""


class Future(Generic[R]):
    """The result of an operation that has started. Await it, or block with `get`."""

    def __init__(self, inner: _native.Future[Any], explain: Explain = str) -> None:
        self._inner = inner
        self._explain = explain
        self._is_seen = False

    def _then(self, function: Callable[[R], U]) -> Future[U]:
        """As on our own future, this uses up a future that nobody has seen yet."""
        self._is_seen = True
        cls: type[Future[Any]] = type(self)
        return cls(self._inner._then(function), self._explain)

    def _translated(self, error: errors.MeshError) -> BaseException:
        self._is_seen = self._is_seen or not isinstance(error, errors.DeadlineError)
        if isinstance(error, errors.ActorError):
            return unwrap(error)
        if isinstance(error, errors.DeliveryError):
            return SupervisionError(self._explain(error))
        return TimeoutError(self._explain(error))

    def get(self, timeout: float | None = None) -> R:
        """Blocks for the result. After a `TimeoutError` the operation goes on."""
        try:
            result: R = self._inner.get(timeout)
        except _TRANSLATED as error:
            raise self._translated(error) from None
        self._is_seen = True
        return result

    def result(self, timeout: float | None = None) -> R:
        return self.get(timeout)

    def exception(self, timeout: float | None = None) -> Exception | None:
        try:
            self.get(timeout)
        except Exception as error:
            return error
        return None

    def __await__(self) -> Generator[Any, None, R]:
        # `yield from` would pass a cancellation on.
        while True:
            try:
                waiter = self._inner.send(None)
            except StopIteration as end:
                self._is_seen = True
                result: R = end.value
                return result
            except _TRANSLATED as error:
                raise self._translated(error) from None
            yield waiter

    def as_asyncio(self) -> asyncio.Future[R]:
        import asyncio

        return asyncio.ensure_future(self, loop=asyncio.get_running_loop())


class Call(Future[R]):
    """A call's future. If nobody waits for it, its actor's end is no news, and only its endpoint's exception is."""

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._is_seen:
            return

        if is_finalizing():
            self._inner.cancel()
        else:
            _errands.run(partial(_see_out, self._inner))


async def _see_out(call: _native.Future[Any]) -> None:
    with suppress(Exception):
        try:
            await call
        except errors.ActorError as error:
            raised = unwrap(error)
            if not isinstance(raised, SupervisionError):
                logging.getLogger("actix_mesh.actor").warning("nobody waited for this: %s", str(raised).rstrip())


def ready(value: R) -> Future[R]:
    promise = _native.Promise()
    promise.succeed(value)
    return Future(_native.Future(promise))
