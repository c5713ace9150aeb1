"""Meshes of procs and of actors, as their users hold them."""

from __future__ import annotations

import _pickle
import builtins
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, overload

from . import _context, _inheritance, _native
from ._endpoints import Actor, endpoints_of
from ._native import Endpoint, Future
from ._roster import Roster
from ._shape import Sizes, ValueMesh, format_dimensions
from ._spawning import Env, Plan
from ._supervision import Supervised

if TYPE_CHECKING:
    from typing_extensions import Self

P = ParamSpec("P")
T = TypeVar("T")
Item = TypeVar("Item", covariant=True)


def _lay_out(sizes: Sizes, results: list[Any]) -> ValueMesh[Any]:
    """Unpickles in place, which frees each pickle at once, and can be taken up again after a Ctrl-C."""
    for rank, result in enumerate(results):
        # A finished value goes in a tuple, which tells it from a pickle even if it is bytes.
        if isinstance(result, bytes):
            results[rank] = (_pickle.loads(result),)
    return ValueMesh(sizes, [value for (value,) in results])


def _supervised(spawning: Future[Any]) -> Future[Any]:
    supervisor = _context.supervisor()
    return spawning._then(supervisor.watch) if supervisor else spawning


def _note_stop(mesh: Supervised) -> None:
    if supervisor := _context.supervisor():
        supervisor.note_stop(mesh)


def start_procs(plan: Plan) -> Future[ProcMesh]:
    return _supervised(plan.start()._then(lambda ids: ProcMesh(plan.sizes, Roster(plan.sizes, ids, plan))))


class ProcMesh(Supervised):
    """Procs laid out along named dimensions. It can be sent in messages. Dropping it stops nothing."""

    def __init__(self, sizes: Sizes, procs: list[str] | Roster, ranks: Sequence[int] | None = None) -> None:
        self._sizes = sizes
        self._roster = procs if isinstance(procs, Roster) else Roster(sizes, procs)
        self._ranks = range(len(self._roster.ids)) if ranks is None else ranks
        self._latest = (self._roster.changes, self._roster.procs(self._ranks))

    @property
    def _procs(self) -> _native.Procs:
        if self._latest[0] != self._roster.changes:
            self._latest = (self._roster.changes, self._roster.procs(self._ranks))
        return self._latest[1]

    def _part(self, sizes: Sizes, ranks: list[int]) -> Self:
        return type(self)(sizes, self._roster, [self._ranks[rank] for rank in ranks])

    def spawn_procs(self, *, env: Env = None, **dimensions: int) -> Future[ProcMesh]:
        """Has each of these procs start a process on its host for each point of the dimensions, as `proc_mesh` does.

        They are the caller's all the same: it gets their output and their exit statuses, and they never outlive it.
        """
        return start_procs(Plan(dimensions, env, (self._sizes, self._procs.ids())))

    def spawn(self, name: str, cls: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Builds `cls(*args, **kwargs)` on each proc, on a thread of its own. If one fails, none is left.

        It gives an `ActorMesh`, which type checkers take for an instance of `cls`.
        """
        if not isinstance(name, str) or not isinstance(cls, type):
            raise TypeError(f"spawn takes a name and an actor class, not {name!r} and {cls!r}")
        if name.startswith("$"):
            raise ValueError(f"can't name an actor {name!r}: names that start with $ are the mesh's own")
        return _supervised(self._spawn(name, cls, args, kwargs, is_lasting=True))

    def _spawn(self, name: str, cls: type, args: Any, kwargs: Any, is_lasting: bool = False) -> Future[Any]:
        """A lasting actor is built again on a proc that replaces its own."""
        from ._pickling import dumps  # cloudpickle is slow to import.

        actors = ActorMesh(self, name, endpoints_of(cls), self._sizes, range(len(self)))
        recipe = (self._sizes, *_inheritance.settings(), dumps((cls, args, kwargs)))

        keep_in = self._roster.recipes_of(self._ranks) if is_lasting else []
        return _native.spawn_actors(actors._actors, recipe, keep_in)._then(lambda _: actors)

    @overload
    def run(
        self, function: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[ValueMesh[T]]: ...
    @overload
    def run(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[ValueMesh[T]]: ...
    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[ValueMesh[Any]]:
        """Calls `function(*args, **kwargs)` on each proc, as an actor of its own. It fails as soon as one call does."""
        from ._run import Run

        if not callable(function):
            raise TypeError(f"run takes a function and its arguments, not {function!r}")
        return Run(self._spawn, function, args, kwargs)

    def set_up(self, function: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> Future[None]:
        """Like `run`, for a function that prepares the procs. It runs again on a proc that replaces one of them."""
        from ._run import SetUp, actor_name

        call = partial(function, *args, **kwargs)
        return self._spawn(actor_name(function), SetUp, (call,), {}, is_lasting=True)._then(lambda _: None)

    def set_torchrun_env(self) -> Future[None]:
        """Gives the procs torchrun's variables as the ranks of one job, so that `init_process_group` can start.

        `LOCAL_RANK` is each proc's GPU, in a slice too. Every call takes a new `MASTER_PORT`.
        """
        return _native.set_torchrun_env(self._procs, list(self._sizes.items()), self._roster.recipes_of(self._ranks))

    def stop(self) -> Future[None]:
        """Ends the procs, once their actors have handled what was sent to them."""
        _note_stop(self)
        return self._roster.stop(self._ranks)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop().get()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcMesh, (self._sizes, self._procs.ids())

    def __repr__(self) -> str:
        return f"ProcMesh({format_dimensions(self._sizes)})"


class ActorMesh(Supervised):
    """One actor on each proc of a mesh, with its endpoints as attributes. It can be sent in messages.

    An endpoint hides a method of the same name, which is then reached as in `ActorMesh.stop(actors)`.
    """

    _name: str

    def __init__(self, procs: ProcMesh, name: str, endpoints: list[str], whole: Sizes, places: Sequence[int]) -> None:
        """`whole` is the mesh that the actors were spawned on, and `places` are their ranks in it."""
        self._sizes = procs._sizes
        self._roster = procs._roster
        self._ranks = procs._ranks
        self._proc_mesh = procs
        self._name = name
        self._endpoints = endpoints
        self._whole = whole
        self._places = places
        self._slices: dict[object, Self] = {}

        with self._roster.lock:
            self._actors = _native.Actors(procs._procs, name, list(whole.items()), list(places))
            self._roster.add_follower(self._actors, self._ranks)

        for endpoint in endpoints:
            if endpoint in vars(self) or endpoint == "_part":
                raise ValueError(f"can't have an endpoint named {endpoint!r}, which the mesh itself needs; rename it")

        lay_out = partial(_lay_out, self._sizes)
        for endpoint in endpoints:
            vars(self)[endpoint] = Endpoint(self._actors, endpoint, lay_out)

    def _part(self, sizes: Sizes, ranks: list[int]) -> Self:
        places = [self._places[rank] for rank in ranks]
        return type(self)(self._proc_mesh._part(sizes, ranks), self._name, self._endpoints, self._whole, places)

    def slice(self, /, **selections: int | builtins.slice | range) -> Self:
        """Part of the mesh. One that is picked by indices is kept, since callers slice again for every call."""
        if not all(type(selection) is int for selection in selections.values()):
            return super().slice(**selections)

        key = tuple(selections.items())
        if key not in self._slices:
            self._slices[key] = super().slice(**selections)
        return self._slices[key]

    def stop(self: ActorMesh | Actor) -> Future[None]:
        """Stops the actors after this proc's earlier messages to them, and drops the buffers that they exposed."""
        assert isinstance(self, ActorMesh)
        _note_stop(self)
        self._roster.forget_actor(self._name, self._ranks)
        return self._actors.stop()

    def __getattr__(self, name: str) -> Endpoint[..., Any]:
        known = ", ".join(vars(self).get("_endpoints", ())) or "none"
        raise AttributeError(f"{name!r} is not marked with @endpoint; the actor's endpoints are: {known}")

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorMesh, (self._proc_mesh, self._name, self._endpoints, self._whole, self._places)

    def __repr__(self) -> str:
        return f"ActorMesh({self._name!r}, {format_dimensions(self._sizes)})"


class Stream(Generic[Item]):
    """A call's results in the order in which they come: `for` gives a future of each, and `async for` the value."""

    def __init__(self, futures: list[Future[Item]]) -> None:
        self._futures = iter(futures)

    def __iter__(self) -> Iterator[Future[Item]]:
        return self

    def __next__(self) -> Future[Item]:
        return next(self._futures)

    def __aiter__(self) -> AsyncIterator[Item]:
        return self

    def __anext__(self) -> Future[Item]:
        future = next(self._futures, None)
        if future is None:
            raise StopAsyncIteration
        return future
