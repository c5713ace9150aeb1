"""Starting a store, attaching to one, and ending either."""

from dataclasses import dataclass

from .. import _context, _native
from .._meshes import ProcMesh
from .._native import Future
from ..errors import StoreError
from ._client import client
from ._futures import run_now


@dataclass(frozen=True, kw_only=True)
class VolumeUsage:
    """How full a volume is, in bytes."""

    volume: str
    used: int
    limit: int


def connect(address: str, *, timeout: float | None = None) -> Future[None]:
    """Attaches this process, and those that it spawns, to the store at `HOST:PORT`. Call it before any other use.

    That takes effect at once, and lasts through the store's restarts. The future waits until the store is up.
    """
    if not isinstance(address, str):
        raise TypeError(f'an address is a str such as "node1:7000", not {address!r}')

    _context.attach(_native.Store.prepare_for(address))
    return client(timeout).ready()


def address() -> str:
    """The `HOST:PORT` by which other programs `connect` to the store that this process uses."""
    if _context.store_home() is None:
        raise StoreError("this process has no store; call store.initialize() or store.connect() first")
    return client().address()


def initialize(mesh: ProcMesh | None = None, *, memory_limit: int | str | None = None) -> Future[None]:
    """Starts the store, with one volume on each host of `mesh`, or else one in this process.

    Call it once, in the main process or on rank 0. Each volume takes up to `memory_limit`, or half of the memory of its
    host or container. In a process that is attached to a store, as by ACTIX_MESH_STORE, it waits for that one instead.
    """
    if _context.attached_address() is not None:
        return client().ready()

    # A store of its own would hide the other ranks' keys and feeds from this one.
    if _context.home is not None and _context.outside.point.rank != 0:
        raise StoreError(
            f"this is rank {_context.outside.point.rank}, which uses rank 0's store; call store.initialize() only on "
            "rank 0, and have the others wait for that with a barrier"
        )

    _context.set_home(_native.own_proc_id())
    return client().add_volumes(None if mesh is None else mesh._procs, memory_limit, True)


def add_volumes(mesh: ProcMesh | None = None, *, memory_limit: int | str | None = None) -> Future[None]:
    """Starts further volumes as `initialize` does, for more room or in place of a dead one."""
    return client().add_volumes(None if mesh is None else mesh._procs, memory_limit, False)


def volumes() -> Future[list[VolumeUsage]]:
    """The running volumes, with the bytes that each holds and may hold."""

    def arrived(rows: list[tuple[str, int, int]]) -> list[VolumeUsage]:
        return [VolumeUsage(volume=volume, used=used, limit=limit) for volume, used, limit in rows]

    return client().volumes()._then(arrived)


def shutdown() -> Future[None]:
    """Stops the store. All that it held is gone, for every actor.

    A store that this process has only attached to goes on, and the process leaves it.
    """
    if _context.attached_address() is not None:
        return run_now(_context.detach)

    return client().shutdown()
