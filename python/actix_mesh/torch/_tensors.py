"""Turns torch's arguments into what a native group takes."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ._work import CopyBack

Parts = tuple[list[torch.Tensor], list[int] | None]
"""A tensor for each part, or one tensor and the number of elements in each part."""

NOTHING: Parts = ([], None)

Tensors = Sequence[torch.Tensor]
Lists = Sequence[Tensors] | Tensors

_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_SIGNED = {torch.int8, torch.int16, torch.int32, torch.int64}
_UNSIGNED = {torch.uint8, torch.uint16, torch.uint32, torch.uint64}
_NUMBERS = _FLOATS | _SIGNED | _UNSIGNED

_LOGICAL = {"SUM": "BOR", "MAX": "BOR", "PRODUCT": "BAND", "MIN": "BAND"}
"""What each arithmetic reduction is on bools."""


def only(tensors: Any) -> Any:
    """Torch passes a list with an item for each device of the process."""
    if isinstance(tensors, torch.Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"expected one tensor from this process, not {len(tensors)}")
    return tensors[0]


def listed(lists: Lists) -> Parts:
    """A tensor for each rank. Torch puts their list into another, and direct callers don't."""
    is_bare = len(lists) > 0 and isinstance(lists[0], torch.Tensor)
    return list(lists if is_bare else only(lists)), None


def _awaited(tensor: torch.Tensor) -> torch.Tensor:
    """What a functional collective gives only stands for its result."""
    if type(tensor) is not torch.Tensor and hasattr(tensor, "trigger_wait"):
        return tensor.trigger_wait()
    return tensor


def source(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself, or a contiguous copy."""
    tensor = _awaited(tensor)
    if not (tensor.is_cpu or tensor.is_cuda) or tensor.layout is not torch.strided:
        kind = f"{tensor.layout} on {tensor.device}"
        raise ValueError(f"the actix_mesh backend takes dense CPU and CUDA tensors, not {kind}; use to() or to_dense()")

    if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return tensor
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def target(tensor: torch.Tensor, copy_back: CopyBack) -> torch.Tensor:
    """The same for an output, whose copy is noted in `copy_back`."""
    tensor = _awaited(tensor)
    staging = source(tensor)
    if staging is tensor:
        return tensor

    if any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
        raise ValueError("an expanded tensor can't be an output, since its elements share memory; clone() it")
    copy_back.append((tensor, staging))
    return staging


def even_parts(tensor: torch.Tensor, ranks: int) -> Parts:
    if tensor.numel() % ranks:
        raise ValueError(f"{tensor.numel()} elements can't be split evenly among {ranks} ranks")
    return [tensor], [tensor.numel() // ranks] * ranks


def row_parts(tensor: torch.Tensor, rows: Sequence[int] | None, ranks: int) -> Parts:
    """Splits along the first dimension, evenly unless `rows` is given."""
    if tensor.dim() == 0:
        raise ValueError("a scalar can't be split among ranks")

    rows = rows or [len(tensor) // ranks] * ranks
    if sum(rows) != len(tensor) or min(rows) < 0:
        raise ValueError(f"the split sizes {list(rows)} don't make up the tensor's {len(tensor)} rows")

    row_size = math.prod(tensor.shape[1:])
    return [tensor], [count * row_size for count in rows]


def reduction(options: Any, dtype: torch.dtype) -> str:
    """The name of the native reduction that does to `dtype` what `options` asks for."""
    op = options.reduceOp
    name: str = "SUM" if op is None else getattr(op, "op", op).name

    if dtype in _NUMBERS or (dtype.is_complex and name in ("SUM", "AVG")):
        return name
    if dtype is torch.bool and name != "AVG":
        return _LOGICAL.get(name, name)
    raise ValueError(f"ReduceOp.{name} is not defined for {dtype}; convert the tensor first")
