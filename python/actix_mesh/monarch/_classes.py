"""How a Monarch actor's class is written."""

from __future__ import annotations

import builtins
import logging
from collections.abc import Awaitable, Callable
from functools import cached_property, partial
from inspect import getattr_static, iscoroutinefunction
from typing import TYPE_CHECKING, Any, Concatenate, Literal, NamedTuple, ParamSpec, Protocol, TypeVar, overload

if TYPE_CHECKING:
    from typing_extensions import Self

    from ._endpoint import Endpoint
    from ._ports import Port

P = ParamSpec("P")
R = TypeVar("R")

_MARK = "_actix_mesh_monarch_endpoint"


class Options(NamedTuple):
    has_port: bool
    is_concurrent: bool


class Actor:
    """The base class of actors. It may define `__supervise__(failure)` and `__cleanup__(exc)`."""

    @cached_property
    def logger(self) -> logging.Logger:
        logger = logging.getLogger(type(self).__name__)
        logger.setLevel(logging.DEBUG)
        return logger

    if TYPE_CHECKING:
        # To a type checker, `spawn` gives an instance of the actor's class.
        extent: Any
        initialized: Any
        size: Any
        sizes: Any
        stop: Any

        def slice(self, /, **selections: int | builtins.slice) -> Self: ...
        def split(self, /, **arguments: Any) -> Self: ...
        def rename(self, /, **names: str) -> Self: ...
        def flatten(self, name: str) -> Self: ...


class WithResult(Protocol):
    """The decorator of an endpoint that returns its answer."""

    @overload
    def __call__(self, method: Callable[Concatenate[Any, P], Awaitable[R]]) -> Endpoint[P, R]: ...
    @overload
    def __call__(self, method: Callable[Concatenate[Any, P], R]) -> Endpoint[P, R]: ...


class WithPort(Protocol):
    """The decorator of an endpoint that sends its answer to a port."""

    def __call__(self, method: Callable[Concatenate[Any, Port[R], P], Any]) -> Endpoint[P, R]: ...


@overload
def endpoint(method: Callable[Concatenate[Any, P], Awaitable[R]]) -> Endpoint[P, R]: ...
@overload
def endpoint(method: Callable[Concatenate[Any, P], R]) -> Endpoint[P, R]: ...
@overload
def endpoint(*, propagate: Any = None, explicit_response_port: Literal[True], instrument: bool = True) -> WithPort: ...
@overload
def endpoint(
    *, propagate: Any = None, explicit_response_port: Literal[False] = False, instrument: bool = True
) -> WithResult: ...
def endpoint(
    method: Any = None, *, propagate: Any = None, explicit_response_port: bool = False, instrument: bool = True
) -> Any:
    """Lets others call this method. An actor runs one at a time, even if they are `async def`."""
    mark = partial(_mark, Options(explicit_response_port, is_concurrent=False))
    return mark if method is None else mark(method)


@overload
def concurrent_endpoint(method: Callable[Concatenate[Any, P], Awaitable[R]]) -> Endpoint[P, R]: ...
@overload
def concurrent_endpoint(
    *, propagate: Any = None, explicit_response_port: Literal[True], instrument: bool = True
) -> WithPort: ...
@overload
def concurrent_endpoint(
    *, propagate: Any = None, explicit_response_port: Literal[False] = False, instrument: bool = True
) -> WithResult: ...
def concurrent_endpoint(
    method: Any = None, *, propagate: Any = None, explicit_response_port: bool = False, instrument: bool = True
) -> Any:
    """An `async def` endpoint that lets later calls start while it runs."""
    mark = partial(_mark, Options(explicit_response_port, is_concurrent=True))
    return mark if method is None else mark(method)


def _mark(options: Options, method: Any) -> Any:
    if options.is_concurrent and (options_of(method) or not iscoroutinefunction(method)):
        raise ValueError("@concurrent_endpoint goes on an async def, and takes the place of @endpoint")
    setattr(method, _MARK, options)
    return method


def options_of(method: object) -> Options | None:
    """None unless it is an endpoint."""
    options = getattr(method, _MARK, None)
    return options if isinstance(options, Options) else None


def endpoints_of(cls: type) -> dict[str, Any]:
    members = {name: getattr_static(cls, name, None) for name in dir(cls)}
    return {name: member for name, member in members.items() if options_of(member)}


def has_event_loop(cls: type) -> bool:
    """Only an actor that has endpoints, and no `async def` among them and its hooks, does without."""
    endpoints = endpoints_of(cls).values()
    hooks = [getattr(cls, name, None) for name in ("__cleanup__", "__supervise__")]
    return not endpoints or any(map(iscoroutinefunction, [*endpoints, *hooks]))
