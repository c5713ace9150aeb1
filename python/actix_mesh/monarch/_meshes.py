"""Monarch's meshes of hosts, procs and actors, and the root instance that the main program's belong to."""

from __future__ import annotations

import _pickle
import atexit
import contextlib
import contextvars
import inspect
import logging
import os
import re
import threading
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar, cast

from .. import _meshes, _native, actor, errors
from .._pickling import dumps
from .._shape import Sizes, checked_sizes
from .._threads import in_background
from . import _missing
from ._classes import Actor, endpoints_of, has_event_loop, options_of
from ._endpoint import Endpoint
from ._errors import ActorError, MeshFailure, trace_of
from ._faults import Faults
from ._future import Future, ready
from ._instance import STOP_WAIT, Context, Identity, Instance, Owned, current, drain, halt, settle
from ._shape import Extent, Layout, Mesh, Point
from ._shell import AsyncShell, Bootstrap, PlainShell, Recipe, goes_by_own_name

if TYPE_CHECKING:
    from typing_extensions import Self

A = TypeVar("A")

_NO_DIMENSIONS = Layout(0, ())
_EXIT_WAIT = 2.0
"""Seconds that an ending program waits for its async actors to take their halts."""
_TAKEN_LABELS = {"cwd", "env", "hosts", "name", "options", "timeout"}
"""Our own meshes give these a meaning."""


def _own_sizes(layout: Layout) -> Sizes:
    """The sizes for one of our meshes with the same ranks. Only `gpus` and the tags on procs' output depend on them."""
    sizes = layout.sizes().items()
    return checked_sizes({f"{label}_" if label in _TAKEN_LABELS else label: size for label, size in sizes})


def _as_ready(value: A) -> _native.Future[A]:
    return ready(value)._inner


class HostMesh(Mesh):
    """The host that the program runs on, as a mesh without dimensions, or the hosts of a job."""

    sync_workspace = _missing.method("sync_workspace", "procs on this host see its files")
    with_python_executable = _missing.method("with_python_executable", _missing.COMMAND)

    def __init__(self, layout: Layout = _NO_DIMENSIONS, hosts: _meshes.ProcMesh | None = None) -> None:
        """A job has a proc for each of its `hosts`."""
        self._layout = layout
        self._hosts = hosts
        self._spawned: weakref.WeakSet[ProcMesh] = weakref.WeakSet()
        """Its slices share this."""
        self._is_owned = False
        """It came straight from its job."""

    def _part(self, layout: Layout, positions: list[int]) -> Self:
        part = type(self)(layout, self._hosts and self._hosts._part({"hosts": len(positions)}, positions))
        part._spawned = self._spawned
        return part

    @property
    def initialized(self) -> Future[bool]:
        return ready(True)

    def spawn_procs(
        self,
        per_host: Mapping[str, int] | None = None,
        bootstrap: Callable[[], Any] | None = None,
        name: str | None = None,
        proc_bind: object = None,
        bootstrap_command: object = None,
    ) -> ProcMesh:
        """Starts a proc for each point of `per_host`. Each runs `bootstrap` before any of its actors is built."""
        if proc_bind is not None:
            raise _missing.not_implemented("proc_bind", "call os.sched_setaffinity in a bootstrap function")
        if bootstrap_command is not None:
            raise _missing.not_implemented("bootstrap_command", _missing.COMMAND)
        if repeated := self.sizes.keys() & (per_host or {}).keys():
            raise ValueError(f"the hosts have a dimension {min(repeated)!r} too")

        layout = Layout.dense({**self.sizes, **(per_host or {})})
        pickled = None if bootstrap is None else dumps(bootstrap)
        procs = ProcMesh(self._start(Layout.dense(per_host or {})), layout, bootstrap is not None)
        self._spawned.add(procs)
        context().actor_instance._procs.add(procs)

        def initialize() -> bool:
            started = procs._starting.get()
            if pickled is not None:
                started.run(_bootstrap, started, layout, pickled).get()
            return True

        procs._initialized = in_background("actix-mesh-bootstrap", initialize)
        return procs

    def _start(self, per_host: Layout) -> _native.Future[_meshes.ProcMesh]:
        sizes = {label: size for label, size in _own_sizes(per_host).items() if label != "hosts"}
        return (self._hosts.spawn_procs if self._hosts else actor.proc_mesh)(env=None, **sizes)

    def stop(self) -> Future[None]:
        """Ends the procs that this process has spawned on a job's hosts."""
        return self._stop(with_hosts=False)

    def shutdown(self) -> Future[None]:
        """Ends a job's hosts, and all procs on them."""
        return self._stop(with_hosts=True)

    def _stop(self, with_hosts: bool) -> Future[None]:
        hosts = self._hosts
        if hosts is None or not self._is_owned:
            raise RuntimeError(
                "only a whole mesh that a job gave can be stopped; stop its procs, or shutdown_context()"
            )
        stops = [procs.stop() for procs in list(self._spawned)]

        def wait() -> None:
            for stop in stops:
                stop.get()
            if with_hosts:
                hosts.stop().get()

        return Future(in_background("actix-mesh-stop", wait))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.shutdown()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HostMesh) and (self._layout, self._ids()) == (other._layout, other._ids())

    def _ids(self) -> list[str]:
        return self._hosts._procs.ids() if self._hosts else []

    def __reduce__(self) -> tuple[Any, ...]:
        return HostMesh, (self._layout, self._hosts)


def _bootstrap(started: _meshes.ProcMesh, layout: Layout, pickled: bytes) -> None:
    # The actors that the function itself spawns can't wait for its end.
    procs = _received_procs(started, layout, has_bootstrap=False)
    rank = Point(actor.current_rank().rank, procs.extent)
    root = root_instance()
    instance = Instance(Identity("setup", None, rank, procs, None, "<root>.<setup>"), root._supervise, root._end)

    # In an empty context, the procs that it spawns outlive this call.
    contextvars.Context().run(_run_bootstrap, Context(instance, rank), pickled)


def _run_bootstrap(context: Context, pickled: bytes) -> None:
    current.set(context)
    try:
        result = _pickle.loads(pickled)()
        if inspect.iscoroutine(result):
            import asyncio

            asyncio.run(result)
    except BaseException as error:
        Bootstrap.failure = trace_of(error)
        raise ActorError(error, "The bootstrap function failed.") from None
    finally:
        Bootstrap.has_ended.set()


class ProcMesh(Mesh):
    """Procs laid out along named dimensions. Whatever needs them waits until they have started."""

    activate = _missing.method("activate", _missing.TENSORS)
    rank_tensor = _missing.method("rank_tensor", _missing.TENSORS)
    rank_tensors = _missing.method("rank_tensors", _missing.TENSORS)

    def __init__(self, starting: _native.Future[_meshes.ProcMesh], layout: Layout, has_bootstrap: bool) -> None:
        self._starting = starting
        self._layout = layout
        self._has_bootstrap = has_bootstrap
        self._initialized = _as_ready(True)

    def _started(self) -> _meshes.ProcMesh | None:
        """None if they failed to start."""
        try:
            return self._starting.get()
        except errors.MeshError:
            return None

    def _part(self, layout: Layout, positions: list[int]) -> Self:
        procs = self._starting.get()._part(_own_sizes(layout), positions)
        part = type(self)(_as_ready(procs), layout, self._has_bootstrap)
        part._initialized = self._initialized
        return part

    @property
    def initialized(self) -> Future[bool]:
        """Ends once the procs have started and have run their bootstrap function."""
        return Future(self._initialized)

    @property
    def host_mesh(self) -> HostMesh:
        return HostMesh()

    def spawn(self, name: str, Class: type[A], /, *args: Any, **kwargs: Any) -> A:
        """Gives an `ActorMesh` at once, whose actors are built before their first call. The caller owns them."""
        owner = context().actor_instance
        return cast(A, self._spawn(owner, owner._supervise, name, (Class, args, kwargs)))

    def _spawn(
        self, owner: Instance, supervise: Callable[[MeshFailure], None], name: str, built_from: tuple[type, Any, Any]
    ) -> ActorMesh[Any]:
        cls, args, kwargs = built_from
        if not (isinstance(cls, type) and issubclass(cls, Actor)):
            raise ValueError(f"{cls!r} must be a subclass of {__package__}.actor.Actor")
        if hidden := endpoints_of(cls).keys() & dir(ActorMesh):
            raise ValueError(f"can't have an endpoint named {min(hidden)!r}, which the mesh itself has; rename it")
        inspect.signature(cls.__init__).bind(None, *args, **kwargs)

        pickled = dumps(built_from)
        with_port = [name for name, member in endpoints_of(cls).items() if _has_port(member)]
        procs = self._starting.get()

        # Monarch lets meshes on the same procs share a name.
        unique = f"{name[:100].lstrip('$')}-{os.urandom(6).hex()}"
        class_name = f"{cls.__module__}.{cls.__qualname__}"
        title = f"{owner}.<{class_name} {name}>"
        identity = Identity(name, class_name, Point(0, self.extent), self, owner._identity, title)

        owned = Owned(owner, unique, title, self.extent, supervise)
        try:
            recipe = Recipe(identity, owned.port, with_port, pickled)
            spawning = procs._spawn(unique, AsyncShell if has_event_loop(cls) else PlainShell, (recipe,), {})
            shells: _meshes.ActorMesh = Future(spawning).get()
        except BaseException:
            owned.close()
            raise

        owned.adopt(shells)
        return ActorMesh(cls, name, shells, Layout.dense(self.sizes), owned.failures)

    def stop(self, reason: str = "") -> Future[None]:
        """Ends the procs and their actors."""
        owner = context().actor_instance
        owner._procs.discard(self)

        procs = self._started()
        if procs is None:
            return ready(None)

        ids = procs._procs.ids()
        halts = [*drain(ids, None), *owner._halt_actors(set(ids))]
        in_background("actix-mesh-stop", partial(settle, halts, STOP_WAIT))
        return Future(procs.stop())

    async def logging_option(
        self, stream_to_client: bool = False, aggregate_window_sec: int | None = None, level: int = 20
    ) -> None:
        """Sets the level of the procs' root loggers. Their output always reaches the program, line by line."""
        await self.initialized
        await Future(self._starting.get().run(_set_log_level, level))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    def __reduce__(self) -> tuple[Any, ...]:
        return _received_procs, (self._starting.get(), self._layout, self._has_bootstrap)

    def __repr__(self) -> str:
        return f"ProcMesh({self.extent})"


def _has_port(method: object) -> bool:
    options = options_of(method)
    return options is not None and options.has_port


def _received_procs(procs: _meshes.ProcMesh, layout: Layout, has_bootstrap: bool) -> ProcMesh:
    return ProcMesh(_as_ready(procs), layout, has_bootstrap)


def _set_log_level(level: int) -> None:
    logging.getLogger().setLevel(level)


class ActorMesh(Mesh, Generic[A]):
    """One actor on each proc of a mesh, with its endpoints as attributes. It can be sent in messages."""

    def __init__(
        self, cls: type, name: str, shells: _meshes.ActorMesh, layout: Layout, failures: dict[int, str] | None = None
    ) -> None:
        """Only the owner has `failures`."""
        self._class = cls
        self._mesh_name = name
        self._shells = shells
        self._layout = layout
        self._failures = {} if failures is None else failures

    def _part(self, layout: Layout, positions: list[int]) -> Self:
        shells = self._shells._part(_own_sizes(layout), positions)
        return type(self)(self._class, self._mesh_name, shells, layout, self._failures)

    @property
    def initialized(self) -> Future[None]:
        """Ends once the actors take messages. As in Monarch, their constructors may still be running."""
        return ready(None)

    @property
    def _name(self) -> Future[str]:
        """What a `MeshFailure` has as its `mesh_name`."""
        return ready(self._shells._name)

    def stop(self, reason: str = "") -> Future[None]:
        halts = halt(self._shells)
        stopping = _meshes.ActorMesh.stop(self._shells)

        def wait() -> None:
            with contextlib.suppress(errors.DeadlineError):
                stopping.get(STOP_WAIT)
            settle(halts, 0)

        return Future(in_background("actix-mesh-stop", wait))

    def _endpoint(self, name: str, has_port: bool) -> Endpoint[..., Any]:
        method = getattr(self._class, name)
        if goes_by_own_name(name) and has_port == _has_port(method):
            inner = _native.Endpoint(self._shells._actors, name, partial(_meshes._lay_out, self._shells._sizes))
        else:
            inner = self._shells.call_with_port if has_port else self._shells.call

        explain = partial(_explain, self._mesh_name, self._shells._name, self._failures)
        return Endpoint(inner, self._layout, name, method, has_port, explain)

    def __getattr__(self, name: str) -> Any:
        # A class that is sent by value may get its methods only after a mesh of it has been unpickled.
        if name.startswith("__") or not hasattr(self._class, name):
            raise AttributeError(f"{self._class.__name__} has no endpoint {name!r}")

        options = options_of(getattr(self._class, name))
        if options is None:
            return NotAnEndpoint(self, name)

        endpoint = vars(self)[name] = self._endpoint(name, options.has_port)
        return endpoint

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorMesh, (self._class, self._mesh_name, self._shells, self._layout)

    def __repr__(self) -> str:
        return f"ActorMesh({self._class.__name__} {self._mesh_name!r}, {self.extent})"


def _explain(mesh: str, shells: str, failures: dict[int, str], method: str, error: errors.MeshError) -> str:
    """Our own errors have the names of the shells, and perhaps of their endpoint."""
    text = re.sub(r"\bcall(_with_port)?\(\) of ", f"{method}() of ", str(error), count=1).replace(shells, mesh)
    if not isinstance(error, errors.DeliveryError):
        return text

    reason = text if error.rank is None else failures.get(error.rank, text)
    return f"Endpoint call {mesh}.{method}() failed, {reason}"


class NotAnEndpoint:
    """A mesh's attribute for a method that is not marked."""

    def __init__(self, mesh: ActorMesh[Any], name: str) -> None:
        self._mesh = mesh
        self._name = name

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise RuntimeError(f"{self._name!r} is not marked with @endpoint; mark it, or pass it to as_endpoint")


def as_endpoint(method: Any, *, propagate: Any = None, explicit_response_port: bool = False) -> Endpoint[..., Any]:
    """Calls a method that is not marked, as in `as_endpoint(actors.method).call()`."""
    if not isinstance(method, NotAnEndpoint):
        raise ValueError(f"as_endpoint takes an unmarked method of a spawned actor, not {method!r}")
    return method._mesh._endpoint(method._name, explicit_response_port)


class _Root:
    """The instance of all code that runs outside actors. It is made on first use, which starts this process's proc."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.made: Context | None = None

    def context(self) -> Context:
        with self._lock:
            if self.made is None:
                faults = Faults()
                rank = Point(0, Extent([], []))
                procs = _received_procs(actor.this_proc(), _NO_DIMENSIONS, has_bootstrap=False)

                def end(failure: str | None) -> None:
                    if failure is None:
                        shutdown_context()
                    else:
                        faults.add(MeshFailure("root", 0, f"The main program has failed:\n{failure}"))

                identity = Identity("root", None, rank, procs, None, "<root>")
                self.made = Context(Instance(identity, faults.add, end), rank)
                atexit.register(self._halt)
            return self.made

    def _halt(self) -> None:
        if self.made:
            settle(self.made.actor_instance._halt_actors(), _EXIT_WAIT)


_root = _Root()
os.register_at_fork(after_in_child=lambda: _Root.__init__(_root))


def root_instance() -> Instance:
    return _root.context().actor_instance


def context() -> Context:
    """The running actor and its message's rank. Outside actors it is the root's."""
    return current.get() or _root.context()


def this_host() -> HostMesh:
    return HostMesh()


def this_proc() -> ProcMesh:
    """The calling process, as a mesh without dimensions."""
    return context().actor_instance.proc


def shutdown_context(host_timeout: float | None = None) -> Future[None]:
    """Stops the actors and the procs that the main program has spawned."""
    if _root.made is None:
        return ready(None)

    limit = () if host_timeout is None else (host_timeout,)
    return Future(in_background("actix-mesh-shutdown", partial(root_instance()._stop_children, *limit)))
