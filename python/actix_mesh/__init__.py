"""Actors across processes (`actix_mesh.actor`), and one-sided access to their memory (`actix_mesh.rdma`)."""

from . import _records
from ._native import Future, __version__

__all__ = ["Future", "__version__"]

_records.install()
