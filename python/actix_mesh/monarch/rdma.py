"""Takes the place of `monarch.rdma`."""

from __future__ import annotations

import contextvars
import warnings
from typing import Any

from .. import _context, _native, rdma
from .._singles import proc_with_id
from ..rdma import is_ibverbs_available
from . import _missing
from ._future import Future

__all__ = [
    "RDMAAction",
    "RDMABuffer",
    "RDMAReadTransferWarning",
    "RDMATcpFallbackWarning",
    "RDMAWriteTransferWarning",
    "get_rdma_backend",
    "is_ibverbs_available",
    "is_rdma_available",
]

_TIMEOUT = 60


class RDMAReadTransferWarning(Warning):
    """Programs filter it. Nothing here issues it."""


class RDMAWriteTransferWarning(Warning):
    """Programs filter it. Nothing here issues it."""


class RDMATcpFallbackWarning(Warning):
    """Programs filter it. Nothing here issues it."""


def get_rdma_backend() -> str:
    """`ibverbs`, `tcp` or `none`. Procs on one host use shared memory in either case."""
    return "ibverbs" if is_ibverbs_available() else "tcp" if rdma.is_available() else "none"


def is_rdma_available() -> bool:
    """Unlike `actix_mesh.rdma.is_rdma_available`, it is false without a NIC."""
    warnings.warn("use is_ibverbs_available() or get_rdma_backend()", DeprecationWarning, stacklevel=2)
    return is_ibverbs_available()


class RDMABuffer:
    """Lets any proc that is sent it read and write a tensor's or a memoryview's bytes."""

    def __init__(self, data: Any) -> None:
        # Dropping one buffer leaves another of the same memory alone. In an empty context, it outlives its actor.
        self._inner = contextvars.Context().run(rdma.RDMABuffer, data, shared=False)
        if self._inner.size() == 0:
            raise ValueError("can't make an RDMABuffer of size 0")
        self._proc = _native.own_proc_id()
        self.owner = f"{_context.current.get().name or 'root'}@{self._proc}"

    @property
    def backend(self) -> str:
        return get_rdma_backend()

    def size(self) -> int:
        return self._inner.size()

    def read_into(self, dst: Any, *, timeout: float = _TIMEOUT) -> Future[None]:
        return Future(self._inner.read_into(dst, timeout))

    def write_from(self, src: Any, *, timeout: float = _TIMEOUT) -> Future[None]:
        return Future(self._inner.write_from(src, timeout))

    def drop(self) -> Future[None]:
        """Revokes the buffer. Only its own proc can do that, so any other asks it to."""
        if self._proc == _native.own_proc_id():
            return Future(self._inner.drop())
        return Future(proc_with_id(self._proc).run(_drop, self._inner)._then(lambda _: None))


def _drop(buffer: rdma.RDMABuffer) -> None:
    buffer.drop().get()


class RDMAAction:
    """A batch of reads and writes, which can be submitted again and again."""

    fetch_add = _missing.method("RDMAAction.fetch_add", "use that of actix_mesh.rdma.RDMABuffer")
    compare_and_swap = _missing.method("RDMAAction.compare_and_swap", "use that of actix_mesh.rdma.RDMABuffer")

    def __init__(self) -> None:
        self._inner = rdma.RDMAAction()

    def read_remote(self, dst: Any, src: RDMABuffer) -> RDMAAction:
        self._inner.read_remote(dst, src._inner)
        return self

    def write_remote(self, dst: RDMABuffer, src: Any) -> RDMAAction:
        self._inner.write_remote(dst._inner, src)
        return self

    def submit(self, *, timeout: float = _TIMEOUT) -> Future[None]:
        return Future(self._inner.submit(timeout))
