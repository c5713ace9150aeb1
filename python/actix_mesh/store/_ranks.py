"""Keeps the ranks of a sharded module from computing with shards of different versions."""

import sys
from typing import Any

from ..errors import MixedError


class VersionCheck:
    """A hook for the first forward pass after a pull. Its ranks make that together, so they can compare versions.

    If they differ, it stays until a pull has mended that.
    """

    def __init__(self, module: Any, groups: list[Any], version: int) -> None:
        self._groups = groups
        self._version = version
        self._handle = module.register_forward_pre_hook(self, prepend=True)

    def remove(self) -> None:
        self._handle.remove()

    def __call__(self, *_: object) -> None:
        torch = sys.modules["torch"]
        newest, negated_oldest = self._version, -self._version
        for group in self._groups:
            device = torch.distributed.distributed_c10d._get_object_coll_device(group)
            extremes = torch.tensor([newest, negated_oldest], device=device)
            torch.distributed.all_reduce(extremes, torch.distributed.ReduceOp.MAX, group)
            newest, negated_oldest = extremes.tolist()

        if newest != -negated_oldest:
            raise MixedError(
                f"the ranks of this model have pulled different versions, from {-negated_oldest} to {newest}; "
                f"name one on every rank, as in pull({newest})"
            )
        self.remove()
