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

NUMPY = 1
"""The tag of a tensor that was a numpy array, and so comes back as one."""


@dataclass(frozen=True)
class Shard:
    """A tensor or an array that is the part, starting at `offset`, of a tensor of shape `global_shape`."""

    tensor: Any
    global_shape: Sequence[int]
    offset: Sequence[int]


def is_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def is_memory(value: Any) -> bool:
    """Whether it travels as a tensor. All else is pickled, arrays of text or objects too."""
    return isinstance(value, Shard) or is_tensor(value) or (is_array(value) and value.dtype.kind in "biufc")


def inner(value: Any) -> Any:
    """What has the elements of a shard or a DTensor. Anything else has its own."""
    return _dtensor.local(value.tensor if isinstance(value, Shard) else value)


def view(name: str, value: Any) -> _native.View:
    """The value's own memory."""
    try:
        if _dtensor.is_dtensor(value):
            value = Shard(*_dtensor.local_part(value))
        data, place = value, None
        if isinstance(value, Shard):
            data, place = value.tensor, (list(value.global_shape), list(value.offset))
        return _native.View(data, place, NUMPY if is_array(data) else 0)
    except (TypeError, ValueError, OverflowError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{name!r}: {error}") from None


def views(tensors: dict[str, Any]) -> dict[str, _native.View]:
    return {name: view(name, tensor) for name, tensor in tensors.items()}


class Witness:
    """Tells whether another thread has changed torch tensors in place, by torch's own count of such changes."""

    def __init__(self, tensors: dict[str, Any]) -> None:
        self._tensors = tensors
        self._counts = self._count()

    def _count(self) -> dict[str, tuple[int, ...]]:
        counts = {}
        for name, value in self._tensors.items():
            holders = (value, inner(value))
            counts[name] = tuple(held._version for held in holders if is_tensor(held) and not held.is_inference())
        return counts

    def check(self, call: str) -> None:
        for name, count in self._count().items():
            if count != self._counts[name]:
                raise ValueError(
                    f"{name!r} was changed by another thread during the {call}, which has had no effect; "
                    f"make the {call} on the thread that changes it, or share a lock with that one"
                )


def count_change(values: Iterable[Any]) -> None:
    """Tells torch of a write, so that a backward pass that saved the old values fails, as after `load_state_dict`."""
    holders = [holder for value in values for holder in (value, inner(value)) if is_tensor(holder)]
    if holders:
        sys.modules["torch"].autograd.graph.increment_version(holders)


def copies(tensors: dict[str, Any], call: str) -> dict[str, _native.View]:
    """The values as they are now, so that the caller is free to change them while the `call` goes on."""
    witness = Witness(tensors)
    copied = _native.copy_views(views({name: _addressable(tensor) for name, tensor in tensors.items()}))
    witness.check(call)
    return copied


def _addressable(value: Any) -> Any:
    if is_array(value) and not value.dtype.isnative:
        return value.astype(value.dtype.newbyteorder("="))
    if is_array(value) and any(stride < 0 or stride % value.itemsize for stride in value.strides):
        return value.copy()
    return value


def decode(fetched: Any) -> Any:
    if isinstance(fetched, bytes):
        return pickle.loads(fetched)
    memory, dtype, shape, tag = fetched
    if tag == NUMPY or ("torch" not in sys.modules and importlib.util.find_spec("torch") is None):
        import numpy

        return numpy.frombuffer(memory, dtype).reshape(shape)
    import torch

    if not memory:
        return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    return torch.frombuffer(memory, dtype=getattr(torch, dtype)).view(shape)
