"""Futures for calls that have nothing to wait for."""

from collections.abc import Callable
from typing import TypeVar

from .._native import Future, Promise

_T = TypeVar("_T")


def run_now(work: Callable[[], _T]) -> Future[_T]:
    """Does the work now, and gives a future of how it went."""
    promise = Promise()
    future: Future[_T] = Future(promise)
    try:
        promise.succeed(work())
    except Exception as error:
        promise.fail(error, str(error))
    return future
