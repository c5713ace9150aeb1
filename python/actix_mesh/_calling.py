"""More ways to call an endpoint, built on its own methods."""

from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import Any, Generic, Literal, TypeVar

from ._native import Future
from ._ports import Port
from ._server import REPLY_TO

A = TypeVar("A")


def send(
    endpoint: Any,
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    port: Port[Any] | None = None,
    selection: Literal["all", "choose"] = "all",
) -> None:
    """Calls every actor, or one at random, and has each send its result or its exception straight to `port`."""
    if selection not in ("all", "choose"):
        raise ValueError(f"selection must be 'all' or 'choose', not {selection!r}")
    if port is not None and not isinstance(port, Port):
        raise TypeError(f"port must be a Port, which is the first of the two that channel() gives, not {port!r}")

    keywords = dict(kwargs or {})
    if port is not None:
        from ._pickling import dumps  # cloudpickle is slow to import.

        args, keywords = (), {REPLY_TO: (port, dumps((tuple(args), keywords)))}

    if selection == "all":
        endpoint.broadcast(*args, **keywords)
    else:
        endpoint.choose(*args, **keywords)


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
