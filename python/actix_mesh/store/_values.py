"""Tensors, arrays, shards and other values, on their way into the store and out."""

import importlib.util
import pickle
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from .. import _native
from .._tensors import is_tensor
from . import _dtensor

_NUMPY = 1
"""The tag of a tensor that was a numpy array, and so comes back as one."""


@dataclass(frozen=True)
class Shard:
    """A tensor or an array that is the part, starting at `offset`, of a tensor of shape `global_shape`."""

    tensor: Any
    global_shape: Sequence[int]
    offset: Sequence[int]


def _is_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def is_memory(value: Any) -> bool:
    """Whether it travels as a tensor. All else is pickled, arrays of text or objects too."""
    return isinstance(value, Shard) or is_tensor(value) or (_is_array(value) and value.dtype.kind in "biufc")


def view(name: str, value: Any) -> _native.View:
    """The value's own memory."""
    try:
        if _dtensor.is_dtensor(value):
            value = Shard(*_dtensor.local_part(value))
        data, place = value, None
        if isinstance(value, Shard):
            data, place = value.tensor, (list(value.global_shape), list(value.offset))
        return _native.View(data, place, _NUMPY if _is_array(data) else 0)
    except (TypeError, ValueError, OverflowError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{name!r}: {error}") from None


def views(values: dict[str, Any]) -> dict[str, _native.View]:
    return {name: view(name, value) for name, value in values.items() if is_memory(value)}


def encode(name: str, value: Any) -> _native.View | bytes:
    """For a value that is about to be copied, and so needn't be its own memory."""
    if not is_memory(value):
        from .._pickling import dumps

        return dumps(value)
    if _is_array(value) and not value.dtype.isnative:
        value = value.astype(value.dtype.newbyteorder("="))
    elif _is_array(value) and any(stride < 0 or stride % value.itemsize for stride in value.strides):
        value = value.copy()
    return view(name, value)


def decode(fetched: Any) -> Any:
    if isinstance(fetched, bytes):
        return pickle.loads(fetched)
    memory, dtype, shape, tag = fetched
    if tag == _NUMPY or ("torch" not in sys.modules and importlib.util.find_spec("torch") is None):
        import numpy

        return numpy.frombuffer(memory, dtype).reshape(shape)
    import torch

    if not memory:
        return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    return torch.frombuffer(memory, dtype=getattr(torch, dtype)).view(shape)


def seat(values: Iterable[Any], rank: int | None, world_size: int | None) -> tuple[int, int]:
    """This rank, and the number of ranks that hold these values between them."""
    if rank is None and world_size is None:
        return _dtensor.seat([value for value in values if _dtensor.is_dtensor(value)])
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise ValueError(f"give both rank and world_size, with 0 <= rank < world_size, not {rank} and {world_size}")
    return rank, world_size
