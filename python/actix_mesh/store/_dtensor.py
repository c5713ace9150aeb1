"""Which part of a DTensor this rank has. It uses no collective, so ranks needn't call together."""

import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any


def is_dtensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local(tensor: Any) -> Any:
    """The plain tensor that has this rank's elements."""
    if not is_dtensor(tensor):
        return tensor
    with sys.modules["torch"].no_grad():
        part = tensor.to_local()
    return part.wait() if hasattr(part, "wait") else part


def local_part(tensor: Any) -> tuple[Any, list[int], list[int]]:
    """The local tensor, the whole one's shape, and where in that the local one starts."""
    for placement in tensor.placements:
        if placement.is_partial():
            raise _no_plain_part(placement)

    part = local(tensor)
    if not part.numel():
        # Torch gives a rank with no shard a shape and an offset that needn't fit the whole.
        return part.new_empty([0] * tensor.ndim), list(tensor.shape), [0] * tensor.ndim

    offset = []
    for dim, size in enumerate(tensor.shape):
        found = start(size, part.shape[dim], _cuts_of(tensor, dim))
        if found is None:
            raise _no_plain_part(tensor.placements)
        offset.append(found)
    return part, list(tensor.shape), offset


def _no_plain_part(placement: object) -> ValueError:
    return ValueError(f"a DTensor placed as {placement} holds no plain part of its value here; redistribute it")


Cut = tuple[int, int, int]
"""One mesh dimension that shards a tensor's dimension: its size, this rank's coordinate, and its split factor."""


def _cuts_of(tensor: Any, dim: int) -> list[Cut]:
    mesh = tensor.device_mesh
    cuts = []
    for mesh_dim, (placement, coordinate) in enumerate(zip(tensor.placements, mesh.get_coordinate(), strict=True)):
        if getattr(placement, "dim", None) == dim:
            cuts.append((mesh.size(mesh_dim), coordinate, int(getattr(placement, "split_factor", 1))))
    return cuts


def start(size: int, local_size: int, cuts: list[Cut]) -> int | None:
    """Where this rank's `local_size` elements start in a dimension, if they follow each other.

    A split factor says that later mesh dimensions have cut first, as when FSDP shards what tensor parallelism left.
    Where the cuts are uneven, that gives other elements than `distribute_tensor` does for the same placements, and
    torch's own offsets describe only the latter. The local size tells which it was.
    """
    order = _order_of_cutting(cuts)
    if order is None:
        return None

    # As FSDP does it: each cut takes a chunk of what the one before left.
    nested: Sequence[int] = range(size)
    for ranks, coordinate, _ in order:
        nested = chunk(nested, ranks, coordinate)
    if len(nested) == local_size:
        return nested[0]

    # As distribute_tensor does it: each cut makes `factor` pieces, and takes a chunk of each.
    strided: Sequence[int] = range(size)
    for ranks, coordinate, factor in cuts:
        taken: list[int] = []
        for piece in range(factor):
            taken += chunk(chunk(strided, factor, piece), ranks, coordinate)
        strided = taken
    if len(strided) == local_size and strided[-1] - strided[0] == local_size - 1:
        return strided[0]
    return None


def _order_of_cutting(cuts: list[Cut]) -> list[Cut] | None:
    """Puts each cut behind those later ones whose sizes multiply to its split factor. None if there are no such."""
    order: list[Cut] = []
    for cut in reversed(cuts):
        _, _, factor = cut
        sizes = [ranks for ranks, _, _ in order]
        places = [place for place in range(len(order) + 1) if math.prod(sizes[:place]) == factor]
        if not places:
            return None
        order.insert(places[0], cut)
    return order


def chunk(indices: Sequence[int], count: int, which: int) -> Sequence[int]:
    """As `torch.chunk` cuts."""
    step = -(-len(indices) // count)
    return indices[which * step : (which + 1) * step]


def is_replicated(tensor: Any) -> bool:
    mesh = tensor.device_mesh
    return all(placement.is_replicate() or mesh.size(dim) == 1 for dim, placement in enumerate(tensor.placements))


def ranks(tensors: Iterable[Any]) -> list[int]:
    """The global ranks of all the tensors' device meshes, sorted."""
    found: set[int] = set()
    for mesh in {tensor.device_mesh for tensor in tensors}:
        found.update(mesh.mesh.flatten().tolist())
    return sorted(found)
