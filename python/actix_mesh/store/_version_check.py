"""Keeps the ranks of a sharded module from computing with shards of different versions."""

import sys
from collections.abc import Callable
from typing import Any

from ..errors import MixedError
from . import _owners
from ._weights import Weights

_NONE = -1
"""Stands for no version in a tensor."""


def version_range(weights: Weights, version: int | None) -> tuple[int | None, int | None]:
    """A collective: the oldest and the newest of the ranks' versions. None is older than any."""
    torch = sys.modules["torch"]

    # One MAX gives both, since the least of some numbers is minus the greatest of their negations.
    newest = _NONE if version is None else version
    negated_oldest = -newest
    for group in weights.process_groups():
        device = torch.distributed.distributed_c10d._get_object_coll_device(group)
        extremes = torch.tensor([newest, negated_oldest], device=device)
        torch.distributed.all_reduce(extremes, torch.distributed.ReduceOp.MAX, group)
        newest, negated_oldest = extremes.tolist()

    return _as_version(-negated_oldest), _as_version(newest)


def _as_version(number: int) -> int | None:
    return None if number == _NONE else number


class VersionCheck:
    """A hook for the first forward pass after a wait for a pull, however that ended.

    The ranks make that pass together, so they can compare versions. If those differ, the hook stays.
    """

    def __init__(self, weights: Weights, version: Callable[[], int | None]) -> None:
        self._weights = weights
        self._version = version
        self._handle: Any = None

    def install(self) -> None:
        if self._handle is None and self._weights.process_groups():
            root = self._weights.modules()[0]
            self._handle = root.register_forward_pre_hook(lambda *_: self._check(), prepend=True)

    def remove(self) -> None:
        handle = self._handle
        self._handle = None
        if handle is not None:
            handle.remove()

    def _check(self) -> None:
        oldest, newest = version_range(self._weights, self._version())
        if oldest != newest:
            raise MixedError(
                f"the ranks of this model have pulled different versions, from {oldest} to {newest}; "
                f"name one on every rank, as in pull({newest})"
            )

        # A rank whose pull wrote has let go of its gathered parameters, so all must gather them again.
        _owners.reshard(self._weights.modules())
        self.remove()
