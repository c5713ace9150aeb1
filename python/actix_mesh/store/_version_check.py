"""Keeps the ranks of a sharded module from computing with shards of different versions."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ..errors import MixedError
from . import _owners
from ._weights import Weights

_NONE = -1
"""Stands for no version in a tensor."""

Version = tuple[int, int]
"""A version's number, and its trainer's."""


class Spread(NamedTuple):
    """The versions that the ranks have. None is older than any."""

    oldest: int | None
    newest: int | None
    is_one_trainer: bool


def spread(weights: Weights, version: Version | None) -> Spread:
    """A collective."""
    torch = sys.modules["torch"]
    number, trainer = (_NONE, _NONE) if version is None else (version[0], version[1] >> 1)

    # One MAX gives all, since the least of some numbers is minus the greatest of their negations.
    extremes = [number, -number, trainer, -trainer]
    for group in weights.process_groups():
        device = torch.distributed.distributed_c10d._get_object_coll_device(group)
        reduced = torch.tensor(extremes, device=device)
        torch.distributed.all_reduce(reduced, torch.distributed.ReduceOp.MAX, group)
        extremes = reduced.tolist()

    return Spread(_as_number(-extremes[1]), _as_number(extremes[0]), extremes[2] == -extremes[3])


def _as_number(number: int) -> int | None:
    return None if number == _NONE else number


class VersionCheck:
    """A hook for the first forward pass after a wait for a pull, however that ended.

    The ranks make that pass together, so they can compare versions. If those differ, the hook stays.
    """

    def __init__(self, weights: Weights, version: Callable[[], Version | None]) -> None:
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
        oldest, newest, is_one_trainer = spread(self._weights, self._version())
        if oldest != newest:
            raise MixedError(
                f"the ranks of this model have pulled different versions, from {oldest} to {newest}; "
                f"name one on every rank, as in pull({newest})"
            )

        if not is_one_trainer:
            raise MixedError(
                f"the ranks of this model have version {newest} from different runs of the trainer; "
                "pull again on every rank"
            )

        # A rank whose pull wrote has let go of its gathered parameters, so all must gather them again.
        _owners.reshard(self._weights.modules())
        self.remove()
