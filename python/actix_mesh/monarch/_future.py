"""Monarch's future. Unlike ours, it can't be cancelled: a task that is cancelled only stops waiting."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from .. import _native, errors
from ._errors import SupervisionError, unwrap

if TYPE_CHECKING:
    import asyncio

R = TypeVar("R")
U = TypeVar("U")

_TRANSLATED = (errors.ActorError, errors.DeliveryError, errors.DeadlineError)

Explain = Callable[[errors.DeliveryError], str]
"""Says why a call got no answer."""


class Future(Generic[R]):
    """The result of an operation that has started. Await it, or block with `get`."""

    def __init__(self, inner: _native.Future[Any], explain: Explain = str) -> None:
        self._inner = inner
        self._explain = explain

    def _then(self, function: Callable[[R], U]) -> Future[U]:
        """As on our own future, this uses up a future that nobody has seen yet."""
        return Future(self._inner._then(function), self._explain)

    def _translated(self, error: errors.MeshError) -> BaseException:
        if isinstance(error, errors.ActorError):
            return unwrap(error)
        if isinstance(error, errors.DeliveryError):
            return SupervisionError(self._explain(error))
        return TimeoutError(str(error))

    def get(self, timeout: float | None = None) -> R:
        """Blocks for the result. After a `TimeoutError` the operation goes on."""
        try:
            result: R = self._inner.get(timeout)
        except _TRANSLATED as error:
            raise self._translated(error) from None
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
                result: R = end.value
                return result
            except _TRANSLATED as error:
                raise self._translated(error) from None
            yield waiter

    def as_asyncio(self) -> asyncio.Future[R]:
        import asyncio

        return asyncio.ensure_future(self, loop=asyncio.get_running_loop())


def ready(value: R) -> Future[R]:
    promise = _native.Promise()
    promise.succeed(value)
    return Future(_native.Future(promise))
