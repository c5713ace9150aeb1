"""Takes the place of `monarch.actor`."""

from .._calling import Accumulator
from . import _missing
from ._classes import Actor, concurrent_endpoint, endpoint
from ._controllers import get_or_spawn_controller
from ._endpoint import Endpoint, send
from ._errors import ActorError, MeshFailure, SupervisionError
from ._faults import unhandled_fault_hook
from ._future import Future
from ._instance import Context
from ._meshes import ActorMesh, HostMesh, ProcMesh, as_endpoint, context, shutdown_context, this_host, this_proc
from ._ports import Channel, Port, PortReceiver
from ._shape import Extent, Point, ValueMesh

__all__ = [
    "Accumulator",
    "Actor",
    "ActorError",
    "ActorMesh",
    "Channel",
    "Context",
    "Endpoint",
    "Extent",
    "Future",
    "HostMesh",
    "MeshFailure",
    "Point",
    "Port",
    "PortReceiver",
    "ProcMesh",
    "SupervisionError",
    "ValueMesh",
    "as_endpoint",
    "concurrent_endpoint",
    "context",
    "current_actor_name",
    "current_rank",
    "current_size",
    "endpoint",
    "get_or_spawn_controller",
    "send",
    "shutdown_context",
    "this_host",
    "this_proc",
    "unhandled_fault_hook",
]
__getattr__ = _missing.refuse(__name__, _missing.ACTOR)


def current_rank() -> Point:
    """The actor's place in the slice that the present message was sent to, which may not be the whole mesh."""
    return context().message_rank


def current_size() -> dict[str, int]:
    """The size of each dimension of that slice."""
    return dict(current_rank().extent)


def current_actor_name() -> str:
    """The running actor's id."""
    return context().actor_instance.actor_id
