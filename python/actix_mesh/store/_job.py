"""Tells which torch job a trainer's rank is of, so that no version is made of the ranks of two.

The first rank to ask leaves a random name in the default process group's key-value store, and the others find it there.
That is no collective, so the ranks may start their publishers one after the other.
"""

import secrets
import sys
import weakref
from typing import Any

from ._ranks import RankInfo

_KEY = "actix_mesh/job"


class TorchJob:
    """Follows the default process group, which the ranks that are left after a death may form anew."""

    def __init__(self, info: RankInfo, is_given: bool) -> None:
        self._info = info
        self._is_given = is_given
        """The caller gave the rank, which may then have nothing to do with torch's."""
        self._asked: weakref.ref[Any] | None = None

    def new_name(self) -> str | None:
        """The job's name, if there is a process group that has not been asked yet."""
        dist = sys.modules.get("torch.distributed")
        if self._info.world_size == 1 or dist is None or not dist.is_available() or not dist.is_initialized():
            return None
        if self._asked is not None and self._asked() is dist.group.WORLD:
            return None
        self._asked = weakref.ref(dist.group.WORLD)

        # The ranks of these backends share no store.
        if dist.get_backend() in ("mpi", "fake"):
            return None
        if self._is_given and self._info != RankInfo(dist.get_rank(), dist.get_world_size()):
            return None

        try:
            name: bytes = dist.distributed_c10d._get_default_store().compare_set(_KEY, "", secrets.token_hex(8))
        except RuntimeError:
            # The store has ended with the rank that served it, and a commit must not fail for that.
            return None
        return name.decode()
