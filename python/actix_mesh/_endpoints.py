"""How an actor's class is written, and how type checkers read it.

`spawn` gives an `ActorMesh`, whose attributes no annotation can derive from a class. So to a type checker it gives an
instance of the actor's class. There, `@endpoint` adds the ways of calling to a method, and `Actor` has a mesh's
methods.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Protocol, TypeVar, overload

P = ParamSpec("P")
R = TypeVar("R")
Result = TypeVar("Result", covariant=True)
Returned = TypeVar("Returned", covariant=True)

ENDPOINT_MARK = "_actix_mesh_endpoint"

if TYPE_CHECKING:
    from typing_extensions import Self

    from ._meshes import Stream
    from ._native import Future
    from ._shape import ValueMesh
    from ._supervision import Death, Watch

    class EndpointMethod(Protocol[P, Result, Returned]):
        """An endpoint on a mesh, and a plain method within its actor. An `async def` returns its result's coroutine."""

        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Returned: ...
        def call(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[ValueMesh[Result]]: ...
        def call_one(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[Result]: ...
        def choose(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[Result]: ...
        def stream(self, /, *args: P.args, **kwargs: P.kwargs) -> Stream[Result]: ...
        def broadcast(self, /, *args: P.args, **kwargs: P.kwargs) -> None: ...


class Actor:
    """The base class of actors. Each instance lives on a thread of its own, and is reached through its endpoints."""

    if TYPE_CHECKING:
        # Actors often have these names for members of their own, which must not count as bad overrides.
        deaths: Any
        recovered: Any
        replace: Any
        size: Any
        sizes: Any
        stop: Any

        def slice(self, /, **selections: int | builtins.slice | range) -> Self: ...
        def next_death(self) -> Future[Death]: ...
        def on_death(self, callback: Callable[[Death], object]) -> Watch: ...
        def restart_on_death(self, limit: int = 3) -> None: ...
        def __len__(self) -> int: ...


@overload
def endpoint(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]],
) -> EndpointMethod[P, R, Coroutine[Any, Any, R]]: ...
@overload
def endpoint(method: Callable[Concatenate[Any, P], R]) -> EndpointMethod[P, R, R]: ...
def endpoint(method: Callable[..., Any]) -> Any:
    """Lets other procs call this method, which may be `def` or `async def`."""
    if not callable(method):
        raise TypeError(f"@endpoint goes on a method, and takes no arguments; it got {method!r}")
    setattr(method, ENDPOINT_MARK, True)
    return method


def endpoints_of(cls: type) -> list[str]:
    """The marked methods. One that overrides an endpoint is an endpoint too."""
    names = set()
    for base in cls.__mro__:
        for name, member in vars(base).items():
            if getattr(member, ENDPOINT_MARK, False) is True:
                names.add(name)
    return sorted(names)
