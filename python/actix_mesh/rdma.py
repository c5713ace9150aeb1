"""One-sided reads and writes of other procs' memory.

buffer = RDMABuffer(weights)      # in the owner, which sends it in a message
await buffer.read_into(local)     # in any proc that gets it
"""

from typing import Any

from . import _native
from ._native import RDMAAction, RDMABuffer, Update, alloc
from .errors import AccessError, OwnerGoneError, RdmaError, RevokedError, StaleError

__all__ = [
    "AccessError",
    "OwnerGoneError",
    "RDMAAction",
    "RDMABuffer",
    "RdmaError",
    "RevokedError",
    "StaleError",
    "Update",
    "alloc",
    "is_available",
    "is_ibverbs_available",
    "is_rdma_available",
    "stats",
]


def is_available() -> bool:
    """Whether buffers work at all. With the default transports they always do."""
    return bool(_native.transports())


def is_ibverbs_available() -> bool:
    """Whether libibverbs has an active port here, and ACTIX_RDMA_TRANSPORTS allows it."""
    return "verbs" in _native.transports()


is_rdma_available = is_available


def stats() -> dict[str, Any]:
    """This proc's counters, such as `exposures` and `allocated`, with each transport's under `transports`."""
    return _native.rdma_stats()
