"""Which part of a DTensor this rank has. It uses no collective, so ranks needn't call together."""

import math
import sys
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
    _check_is_a_box(tensor)
    part = local(tensor)
    if not part.numel():
        # Torch gives a rank with no shard a shape and an offset that needn't fit the whole.
        return part.new_empty([0] * tensor.ndim), list(tensor.shape), [0] * tensor.ndim
    (chunk,) = tensor.__create_chunk_list__()
    return part, list(tensor.shape), list(chunk.offsets)


def _check_is_a_box(tensor: Any) -> None:
    placements, mesh = tensor.placements, tensor.device_mesh
    for index, placement in enumerate(placements):
        # FSDP over tensor parallelism strides a shard in just the way that the later mesh dimensions undo.
        later = (dim for dim in range(index + 1, mesh.ndim) if _same_dim(placements[dim], placement))
        is_scattered = getattr(placement, "split_factor", 1) not in (1, math.prod(map(mesh.size, later)))
        if placement.is_partial() or is_scattered:
            raise ValueError(f"a DTensor placed as {placement} holds no plain part of its value; redistribute it")


def _same_dim(one: Any, other: Any) -> bool:
    return bool(getattr(one, "dim", None) == getattr(other, "dim", None))


def seat(tensors: list[Any]) -> tuple[int, int]:
    """This rank's place among all the ranks of the tensors' device meshes."""
    meshes = {tensor.device_mesh for tensor in tensors}
    if not meshes:
        return 0, 1
    ranks = sorted({rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()})
    own = next(iter(meshes)).get_rank()
    if own not in ranks:
        raise ValueError(f"rank {own} is in none of the DTensors' device meshes; give every rank rank= and world_size=")
    return ranks.index(own), len(ranks)
