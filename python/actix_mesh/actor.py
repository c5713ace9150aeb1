"""Actors in other processes.

class Counter(Actor):
    @endpoint
    def rank(self):
        return current_rank().rank

procs = await proc_mesh(gpus=2)
counters = await procs.spawn("counter", Counter)
assert (await counters.rank.call()).values() == [0, 1]
"""

from collections.abc import Callable, Mapping

from . import _context, _gpu, _native
from ._actor_context import Context, context
from ._calling import Accumulator, send
from ._endpoints import Actor, endpoint
from ._marks import one_at_a_time, with_port
from ._meshes import ActorMesh, ProcMesh, Stream, start_procs
from ._native import Endpoint, Future
from ._ports import Port, PortReceiver, channel
from ._shape import Point, ValueMesh, checked_sizes
from ._spawning import Plan
from ._supervision import Death, Watch
from .errors import ActorError

__all__ = [
    "Accumulator",
    "Actor",
    "ActorError",
    "ActorMesh",
    "Context",
    "Death",
    "Endpoint",
    "Future",
    "Point",
    "Port",
    "PortReceiver",
    "ProcMesh",
    "Stream",
    "ValueMesh",
    "Watch",
    "channel",
    "context",
    "current_actor_name",
    "current_gpu",
    "current_rank",
    "current_size",
    "current_world",
    "endpoint",
    "join",
    "one_at_a_time",
    "proc_mesh",
    "send",
    "serve",
    "stats",
    "this_proc",
    "with_port",
]


def proc_mesh(
    *, env: Mapping[str, str] | Callable[[Point], Mapping[str, str]] | None = None, **dimensions: int
) -> Future[ProcMesh]:
    """Starts a process on this host for each point of the dimensions, such as `gpus=2`. No real GPU is needed.

    They have this process's environment, changed by `env`, which may be a function of each proc's point. They never
    outlive this process, or the actor that starts them. A proc's `gpus` coordinate is its current device in torch.
    """
    return start_procs(Plan(dimensions, env, None))


def this_proc() -> ProcMesh:
    """This process as a mesh of one, to spawn actors beside the caller."""
    return ProcMesh(checked_sizes({}), [_native.own_proc_id()])


def join() -> Future[ProcMesh]:
    """Joins the ranks that torchrun, mpirun or srun started, for a mesh of them all. Call it first, on every rank."""

    def world(joined: tuple[list[tuple[str, int]], list[str], int]) -> ProcMesh:
        dimensions, ids, rank = joined
        sizes = checked_sizes(dict(dimensions))

        _context.set_home(ids[0])
        _context.outside.point = Point(sizes, rank)
        _gpu.adopt()
        return ProcMesh(sizes, ids)

    return _native.join()._then(world)


def current_world() -> Future[ProcMesh]:
    """The mesh that `join` gave, with restarted ranks in their places. It waits for any that is known to be gone."""

    def world(listed: tuple[list[str], list[tuple[str, int]]]) -> ProcMesh:
        ids, dimensions = listed

        _context.set_home(ids[0])
        return ProcMesh(checked_sizes(dict(dimensions)), ids)

    return _native.world()._then(world)


def serve(leader: ProcMesh | None = None) -> Future[None]:
    """Ends when this proc is stopped, or any proc of `leader` ends. A rank that only hosts actors waits on it."""
    leaders = leader._procs.ids() if leader else []
    return _native.any_ended([_native.own_proc_id(), *leaders])


def current_rank() -> Point:
    """The running actor's place in its mesh. Outside actors it is this rank's place after `join`, or else rank 0."""
    scope = _context.current.get()
    if scope is _context.outside and _context.is_spawned:
        raise RuntimeError("this thread is no actor's; pass it the rank, or run it in contextvars.copy_context()")
    return scope.point


def current_gpu() -> int | None:
    """The number of this proc's GPU, for libraries other than torch. None if it has none. This starts CUDA."""
    return None if _native.own_gpu() is None else _gpu.among(_native.visible_gpus())


def current_size() -> dict[str, int]:
    """The size of each dimension of the mesh that `current_rank` is in."""
    return dict(current_rank().sizes)


def current_actor_name() -> str | None:
    """The name that the running actor was spawned with, or None outside actors."""
    return _context.current.get().name


def stats() -> dict[str, int]:
    """This proc's counters: `links`, `actors`, `children` and `undelivered`."""
    return _native.proc_stats()
