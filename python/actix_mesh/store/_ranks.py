"""One rank's place among those that hold a model between them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from . import _dtensor
from ._values import Shard, Shards


@dataclass(frozen=True)
class RankInfo:
    """The default is a rank that has all of the model."""

    rank: int = 0
    world_size: int = 1
    group: int | None = None
    """The lowest global rank of its device meshes, if they gave the rank."""


def given(rank: int | None, world_size: int | None) -> RankInfo | None:
    """From the caller's arguments, if there are any."""
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise ValueError(f"give both rank and world_size, with 0 <= rank < world_size, not {rank} and {world_size}")
    return RankInfo(rank, world_size)


def of_meshes(values: Iterable[Any]) -> RankInfo:
    """This rank's place among all the ranks of the DTensors' device meshes."""
    tensors = [value for value in values if _dtensor.is_dtensor(value)]
    if not tensors:
        return RankInfo()

    ranks = _dtensor.ranks(tensors)
    own = tensors[0].device_mesh.get_rank()
    if own not in ranks:
        raise ValueError(f"rank {own} is in none of the DTensors' device meshes; give every rank rank= and world_size=")
    return RankInfo(ranks.index(own), len(ranks), ranks[0])


def for_put(values: list[Any]) -> RankInfo:
    """A rank that has all of every value needs no other."""
    info = of_meshes(values)
    if any(map(is_part, values)):
        return info
    return replace(info, rank=0, world_size=1)


def is_part(value: Any) -> bool:
    return isinstance(value, Shard | Shards) or (_dtensor.is_dtensor(value) and not _dtensor.is_replicated(value))
