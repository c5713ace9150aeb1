"""The actor of ours that a Monarch actor lives in.

A shell is quick to start, since it builds the program's actor only afterwards, before its first call. That is what
makes a mesh usable at once. The shell ends, and tells its owner why, if an exception has no caller to go to: one from
the constructor, a broadcast, an endpoint with an explicit port, or a hook.
"""

from __future__ import annotations

import _pickle
import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from inspect import iscoroutine
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import _context, _ports, _post, errors
from .._actor_context import context
from .._endpoints import Actor, endpoint
from .._marks import with_port
from .._singles import proc_with_id
from ._classes import options_of
from ._endpoint import Header
from ._errors import ActorError, MeshFailure, SupervisionError, trace_of
from ._instance import DRAIN_PORT, Context, Identity, Instance, current, report_of, title_at
from ._ports import CallerPort, DroppingPort, Port
from ._shape import Layout, Point

if TYPE_CHECKING:
    from .._async_server import AsyncServer

REPORT_WAIT = 2.0
"""Seconds that an ending shell waits for its owner to hear of it."""


class Bootstrap:
    """How this proc's bootstrap function went. No actor is built before it has ended."""

    has_ended = threading.Event()
    failure: str | None = None


class Recipe(NamedTuple):
    identity: Identity
    """That of rank 0, but with the title of the whole mesh."""
    owner: _ports.Port[tuple[int, str | None]]
    with_port: list[str]
    """The endpoints that have an explicit response port."""
    pickled: bytes
    """The class and its arguments. Loading them imports modules, which must wait for the bootstrap function."""


def goes_by_own_name(method: str) -> bool:
    """Whether its calls reach the shell under its name, which `status` then shows, or under that of the shell's own."""
    return not method.startswith("_") and method not in ("call", "call_with_port", "halt")


class _Shell(Actor):
    def __init__(self, recipe: Recipe) -> None:
        server = _context.current.get().server
        assert server is not None
        self._server = server
        server.with_port.update(name for name in recipe.with_port if goes_by_own_name(name))
        self._owner = recipe.owner
        self._actor: Any = None
        self._failure: str | None = None

        rank = Point(context().point.rank, recipe.identity.rank.extent)
        identity = recipe.identity._replace(rank=rank, title=title_at(recipe.identity.title, rank))
        self._instance = Instance(identity, self._supervise_soon, self._end)
        self._own_context = Context(self._instance, rank)
        self._contexts: dict[tuple[Any, ...], Context] = {}
        """By the layout of the slice that was called."""
        self._stop = context().stop

        # An owner that dies with its proc can't stop what it owns.
        self._owners_death = proc_with_id(recipe.owner._address[0]).on_death(lambda _: server.end())
        server.call_soon("__init__()", partial(self._build, recipe.pickled))

    def __getattr__(self, name: str) -> Any:
        if not goes_by_own_name(name):
            raise AttributeError(name)
        return self.call_with_port if name in self._server.with_port else self.call

    def _build(self, pickled: bytes) -> None:
        if self._instance.proc_mesh._has_bootstrap:
            Bootstrap.has_ended.wait()
            if Bootstrap.failure:
                return self._end(f"its proc's bootstrap function raised\n{Bootstrap.failure}")

        with self._hook("__init__"):
            cls, args, kwargs = _pickle.loads(pickled)
            self._actor = cls(*args, **kwargs)

    def _end(self, failure: str | None) -> None:
        if failure is None:
            self._stop()
        elif self._failure is None:
            self._failure = failure
            self._server.end()

    @contextlib.contextmanager
    def _hook(self, name: str) -> Iterator[None]:
        """For code of the actor that no caller waits for."""
        current.set(self._own_context)
        try:
            yield
        except BaseException as error:
            if not self._is_cut_short(error):
                self._end(f"{name}() raised\n{trace_of(error)}")

    def _is_cut_short(self, error: BaseException) -> bool:
        return False

    def _enter(self, header: Header, port: _ports.Port[Any] | None = None) -> Callable[..., Any]:
        """Sets the context for a message, and gives the method that it is for."""
        name, mode, layout = header
        if layout not in self._contexts:
            sliced = Layout(*layout)
            rank = Point(sliced.position(self._instance.rank.rank), sliced.extent())
            self._contexts[layout] = Context(self._instance, rank)
        current.set(self._contexts[layout])

        method: Callable[..., Any] = getattr(self._actor, name)
        if port is None:
            return method
        if mode == "broadcast":
            return partial(method, DroppingPort())
        return partial(method, CallerPort(port) if mode == "call" else Port(port, self._rank_in(header)))

    def _rank_in(self, header: Header) -> int:
        return self._contexts[header[2]].message_rank.rank

    def _returned(self, header: Header, result: object) -> object:
        mode = header[1]
        return result if mode == "call" else (self._rank_in(header), result) if mode == "send" else None

    def _raised(self, header: Header, error: BaseException, has_port: bool) -> None:
        """Raises what the caller is to get, if there is one."""
        name, mode, _ = header
        call = f"{self._instance.name}.{name}"
        if isinstance(error, Exception) and mode != "broadcast" and not has_port:
            raise ActorError(error, f"Actor call {call} failed.") from None

        if not self._is_cut_short(error):
            self._end(f"{name}() raised\n{trace_of(error)}")
        if mode != "broadcast":
            title = repr(self._instance)
            fate = f"The actor {title} has stopped" if self._failure is None else report_of(title, self._failure)
            raise SupervisionError(f"Endpoint call {call}() failed, {fate}") from None

    def _supervise_soon(self, failure: MeshFailure) -> None:
        self._server.call_soon("__supervise__()", partial(self._supervise, failure))

    def _supervise(self, failure: MeshFailure) -> Any:
        raise NotImplementedError

    def _start_hook(self, name: str, argument: object) -> Any:
        hook = getattr(self._actor, name, None)
        return hook and hook(argument)

    def _escalate(self, failure: MeshFailure) -> None:
        self._end(f"it did not handle this failure:\n{failure.report()}")

    def _start_cleanup(self) -> Any:
        self._instance._stop_children()
        return self._start_hook("__cleanup__", None if self._failure is None else Exception(self._failure))

    def _report_end(self) -> None:
        self._actor = None
        self._owners_death.cancel()
        with contextlib.suppress(errors.MeshError):
            self._owner.send((self._instance.rank.rank, self._failure)).get(REPORT_WAIT)


class PlainShell(_Shell):
    @endpoint
    def call(self, header: Header, args: Any, kwargs: Any) -> object:
        try:
            return self._returned(header, self._enter(header)(*args, **kwargs))
        except BaseException as error:
            self._raised(header, error, has_port=False)
            return None

    @endpoint
    @with_port
    def call_with_port(self, port: _ports.Port[Any], header: Header, args: Any, kwargs: Any) -> None:
        try:
            self._enter(header, port)(*args, **kwargs)
        except BaseException as error:
            self._raised(header, error, has_port=True)

    def _supervise(self, failure: MeshFailure) -> None:
        with self._hook("__supervise__"):
            if not self._start_hook("__supervise__", failure):
                self._escalate(failure)

    def __cleanup__(self) -> None:
        with self._hook("__cleanup__"):
            self._start_cleanup()
        self._report_end()


class AsyncShell(_Shell):
    """Calls wait their turn in the mailbox, until the shell is told to drain that.

    From then on they queue for a lock, so that a halt gets past an endpoint that never ends, and yet keeps its place.
    """

    _server: AsyncServer

    def __init__(self, recipe: Recipe) -> None:
        import asyncio

        super().__init__(recipe)
        self._lock = asyncio.Lock()
        self._cancelled = asyncio.CancelledError
        self._loop = asyncio.get_running_loop()
        self._is_draining = False

        _async_shells[context().name] = self
        _post.open_address(_take_drain, DRAIN_PORT)

    def _drain_soon(self) -> None:
        def drain() -> None:
            self._is_draining = True
            if self._lock.locked():
                self._server.take_mail_again()

        # The loop is closed once the actor has ended.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(drain)

    def _end(self, failure: str | None) -> None:
        super()._end(failure)
        self._drain_soon()

    def _is_cut_short(self, error: BaseException) -> bool:
        return self._server.is_ending and isinstance(error, self._cancelled)

    async def _run(self, header: Header, port: _ports.Port[Any] | None, args: Any, kwargs: Any) -> object:
        try:
            async with self._lock:
                if self._server.is_ending:
                    raise self._cancelled

                method = self._enter(header, port)
                options = options_of(getattr(self._actor, header[0]))
                if not (options and options.is_concurrent):
                    if not self._is_draining:
                        self._server.leave_mail()
                    try:
                        return self._returned(header, await _finished(method(*args, **kwargs)))
                    finally:
                        self._server.take_mail_again()

            return self._returned(header, await method(*args, **kwargs))
        except BaseException as error:
            self._raised(header, error, has_port=port is not None)
            return None

    @endpoint
    async def call(self, header: Header, args: Any, kwargs: Any) -> object:
        return await self._run(header, None, args, kwargs)

    @endpoint
    @with_port
    async def call_with_port(self, port: _ports.Port[Any], header: Header, args: Any, kwargs: Any) -> None:
        await self._run(header, port, args, kwargs)

    @endpoint
    def halt(self) -> None:
        self._server.end()

    async def _supervise(self, failure: MeshFailure) -> None:
        with self._hook("__supervise__"):
            if not await _finished(self._start_hook("__supervise__", failure)):
                self._escalate(failure)

    async def __cleanup__(self) -> None:
        with self._hook("__cleanup__"):
            await _finished(self._start_cleanup())
        self._report_end()


_async_shells: weakref.WeakValueDictionary[str, AsyncShell] = weakref.WeakValueDictionary()


def _take_drain(letter: _post.Letter, tell: Callable[[bool], object]) -> None:
    name = _ports.read(letter)
    for reference in _async_shells.valuerefs():
        shell = reference()
        if shell is not None and (name is None or _async_shells.get(name) is shell):
            shell._drain_soon()
    tell(True)


async def _finished(result: Any) -> Any:
    return await result if iscoroutine(result) else result
