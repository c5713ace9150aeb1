"""More ways to call an endpoint, built on its own methods."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial, reduce
from typing import Any, Generic, Literal, TypeVar

from . import _errands, _post
from ._native import Future
from ._ports import Port
from ._server import REPLY_TO
from .errors import DeliveryError, MeshError

A = TypeVar("A")


def send(
    endpoint: Any,
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    port: Port[Any] | None = None,
    selection: Literal["all", "choose"] = "all",
) -> None:
    """Calls every actor, or one at random, and has each send its result or its exception straight to `port`.

    For an actor that is gone or dies, or whose answer can't be sent, the port gets a `DeliveryError`.
    """
    send_explained(endpoint, args, kwargs, port, selection, lambda error: error)


def send_explained(
    endpoint: Any,
    args: Iterable[Any],
    kwargs: Mapping[str, Any] | None,
    port: Port[Any] | None,
    selection: str,
    explain: Callable[[DeliveryError], Exception],
) -> None:
    """`explain` gives what the receiver raises for a call that is lost."""
    if selection not in ("all", "choose"):
        raise ValueError(f"selection must be 'all' or 'choose', not {selection!r}")
    if port is not None and not isinstance(port, Port):
        raise TypeError(f"port must be a Port, which is the first of the two that channel() gives, not {port!r}")

    keywords = dict(kwargs or {})
    if port is None:
        (endpoint.broadcast if selection == "all" else endpoint.choose)(*args, **keywords)
        return

    from ._pickling import dumps  # cloudpickle is slow to import.

    pickled = dumps((tuple(args), keywords))
    address, send_id = port._share(), os.urandom(12)
    keywords = {REPLY_TO: (address, send_id, pickled)}
    calls = list(endpoint.stream(**keywords)) if selection == "all" else [endpoint.choose(**keywords)]
    _errands.run(partial(_report_lost, calls, address, send_id, explain))


async def _report_lost(
    calls: list[Future[None]], address: _post.Address, send_id: bytes, explain: Callable[[DeliveryError], Exception]
) -> None:
    reports = []
    for call in calls:
        try:
            await call
        except DeliveryError as error:
            if not _errands.is_exiting():
                reports.append(_post.post(address, _post.raising(explain(error)), (send_id, error.rank)))

    # If the receiver is gone too, there is nobody to tell.
    for report in reports:
        with suppress(MeshError):
            await report


class Accumulator(Generic[A]):
    """Folds the results of an endpoint into one value, starting from `identity`."""

    def __init__(self, endpoint: Any, identity: A, combine: Callable[[A, Any], A]) -> None:
        if not callable(combine):
            raise TypeError(f"combine must be a function of the value so far and one result, not {combine!r}")
        self._endpoint = endpoint
        self._identity = identity
        self._combine = combine

    def accumulate(self, /, *args: Any, **kwargs: Any) -> Future[A]:
        """Calls every actor. The results are folded in rank order, so a sum of floats is the same in every run."""
        results: Future[Any] = self._endpoint.call(*args, **kwargs)
        return results._then(lambda mesh: reduce(self._combine, mesh.values(), self._identity))
