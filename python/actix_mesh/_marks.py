"""Decorators that change how an endpoint is run. They only mark it, so they go above or below `@endpoint`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, cast

if TYPE_CHECKING:
    from ._ports import Port

Marked = TypeVar("Marked")
Self_ = TypeVar("Self_")
P = ParamSpec("P")
R = TypeVar("R")

ALONE = "_actix_mesh_one_at_a_time"
WITH_PORT = "_actix_mesh_with_port"


def one_at_a_time(endpoint_or_class: Marked) -> Marked:
    """No other call of the actor starts while this `async def` endpoint runs. On a class, it marks every endpoint."""
    if not callable(endpoint_or_class):
        raise TypeError(f"@one_at_a_time goes on an endpoint or an actor class, not on {endpoint_or_class!r}")
    setattr(endpoint_or_class, ALONE, True)
    return endpoint_or_class


def with_port(method: "Callable[Concatenate[Self_, Port[R], P], Any]") -> Callable[Concatenate[Self_, P], R]:
    """The endpoint gets a `Port` as its first argument, and answers through that whenever it likes."""
    if not callable(method) or isinstance(method, type):
        raise TypeError(f"@with_port goes on an endpoint, not on {method!r}")
    setattr(method, WITH_PORT, True)
    return cast("Callable[Concatenate[Self_, P], R]", method)


def marked(cls: type, endpoints: list[str], mark: str) -> set[str]:
    """The endpoints that have the mark. An override keeps it, as it stays an endpoint."""
    if getattr(cls, mark, False):
        return set(endpoints)

    def has_mark(name: str) -> bool:
        return any(getattr(vars(base).get(name), mark, False) is True for base in cls.__mro__)

    return set(filter(has_mark, endpoints))
