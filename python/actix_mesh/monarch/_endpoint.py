"""The caller's side of an endpoint. Each call goes to the actor's shell, behind a header."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Generic, Literal, ParamSpec, TypeVar

from .. import _calling, _native, errors
from . import _missing
from ._errors import SupervisionError
from ._future import Call, Future
from ._ports import CallerPort, DroppingPort, Port
from ._shape import Layout, ValueMesh

P = ParamSpec("P")
R = TypeVar("R")

Mode = Literal["call", "send", "broadcast"]
"""Who gets the result: the caller, a port, or nobody."""
Header = tuple[str, Mode, tuple[Any, ...]]
"""The method's name, the mode, and the layout of the slice that was called. Plain tuples are the fastest to pickle."""


class Endpoint(Generic[P, R]):
    """One method of every actor of a mesh."""

    rref = _missing.method("rref", _missing.TENSORS)

    def __init__(
        self,
        inner: _native.Endpoint[..., Any],
        layout: Layout,
        name: str,
        method: Callable[..., Any],
        has_port: bool,
        explain: Callable[[str, errors.MeshError], str],
    ) -> None:
        self._inner = inner
        self._name = name
        self._layout = tuple(layout)
        self._results = Layout.dense(layout.sizes())
        self._signature = inspect.signature(method)
        self._given = (None, None) if has_port else (None,)
        """Stands for the arguments that are not the caller's."""
        self._explain = partial(explain, name)

    def _message(self, mode: Mode, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Header, Any, Any]:
        self._signature.bind(*self._given, *args, **kwargs)
        return (self._name, mode, self._layout), args, kwargs

    def call(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[ValueMesh[R]]:
        results = self._inner.call(*self._message("call", args, kwargs))
        return Call(results._then(lambda mesh: ValueMesh(self._results, mesh.values())), self._explain)

    def call_one(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        return Call(self._inner.call_one(*self._message("call", args, kwargs)), self._explain)

    def choose(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        return Call(self._inner.choose(*self._message("call", args, kwargs)), self._explain)

    def stream(self, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[Future[R]]:
        results = self._inner.stream(*self._message("call", args, kwargs))
        calls: list[Future[R]] = [Call(result, self._explain) for result in results]
        return (call for call in calls)

    def broadcast(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Wants no result. An actor whose endpoint raises then fails."""
        send(self, args, kwargs)


def send(
    endpoint: Endpoint[..., R],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    port: Port[R] | None = None,
    selection: Literal["all", "choose"] = "all",
) -> None:
    """Calls every actor, or one at random. The results go to `port`."""
    if isinstance(port, DroppingPort):
        port = None

    mode: Mode = "broadcast" if port is None else "call" if isinstance(port, CallerPort) else "send"
    message = endpoint._message(mode, args, kwargs)

    def explain(error: errors.DeliveryError) -> SupervisionError:
        return SupervisionError(endpoint._explain(error))

    try:
        _calling.send_explained(endpoint._inner, message, None, port._inner if port else None, selection, explain)
    except errors.DeliveryError as error:
        raise explain(error) from None
