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


class Shards:
    """Several parts of one tensor, such as a rank's rows of each half of a fused matrix."""

    def __init__(self, shards: Iterable[Shard]) -> None:
        self.shards = tuple(shards)

        if not self.shards or not all(isinstance(shard, Shard) for shard in self.shards):
            raise TypeError("Shards takes one or more of Shard(tensor, global_shape, offset)")
        if len(shapes := {tuple(shard.global_shape) for shard in self.shards}) > 1:
            raise ValueError(f"Shards are parts of one tensor, but these have the global shapes {sorted(shapes)}")

    def __repr__(self) -> str:
        return f"Shards({list(self.shards)!r})"


def boxes(value: Any) -> Sequence[Any]:
    """Each of several shards, or else the one value."""
    return value.shards if isinstance(value, Shards) else [value]


def by_key(named: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A flat dict with an entry for each box. Where a name has several, each has a key of its own."""
    by_name: dict[str, list[Any]] = {}
    for name, value in named:
        by_name.setdefault(name, []).extend(boxes(value))

    keyed = {}
    for name, values in by_name.items():
        if len(values) == 1:
            keyed[name] = values[0]
        else:
            keyed |= {_native.shard_key(name, index): value for index, value in enumerate(values)}
    return keyed


def is_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def is_memory(value: Any) -> bool:
    """Whether it travels as a tensor. All else is pickled, masked arrays and those of text or objects too."""
    if is_array(value):
        is_masked = isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ()))
        return value.dtype.kind in "biufc" and not is_masked
    return isinstance(value, Shard | Shards) or is_tensor(value)


def is_sharded_tensor(value: Any) -> bool:
    """Whether it is what the first FSDP has in a sharded state dict."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed._shard.sharded_tensor"), "ShardedTensor", ()))


def _own_shard(sharded: Any) -> Shard:
    """This rank's part of a ShardedTensor, which is empty if it has none."""
    shards = sharded.local_shards()
    shape = list(sharded.size())

    if len(shards) > 1:
        raise ValueError("a ShardedTensor with several shards on one rank can't be used; give DTensors")
    if not shards:
        zeros = [0] * len(shape)
        return Shard(sys.modules["torch"].empty(zeros, dtype=sharded.dtype), shape, zeros)
    return Shard(shards[0].tensor, shape, shards[0].metadata.shard_offsets)


def inner(value: Any) -> Any:
    """What has the elements of a shard or a DTensor. Anything else has its own."""
    if is_sharded_tensor(value):
        value = _own_shard(value)
    return _dtensor.local(value.tensor if isinstance(value, Shard) else value)


def view(name: str, value: Any) -> _native.View:
    """The value's own memory."""
    try:
        if _dtensor.is_dtensor(value):
            value = Shard(*_dtensor.local_part(value))
        elif is_sharded_tensor(value):
            value = _own_shard(value)

        data = value
        place = None
        if isinstance(value, Shard):
            data = value.tensor
            place = (list(value.global_shape), list(value.offset))
        return _native.View(data, place, NUMPY if is_array(data) else 0)
    except TypeError as error:
        raise TypeError(f"{_native.name_of(name)!r}: {error}") from None
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{_native.name_of(name)!r}: {error}") from None


def views(tensors: dict[str, Any]) -> dict[str, _native.View]:
    return {name: view(name, tensor) for name, tensor in tensors.items()}


def _counters(value: Any) -> list[Any]:
    """The torch tensors that count the value's changes. A DTensor has a count beside its local tensor's."""
    holders = [value, inner(value)] if _dtensor.is_dtensor(value) else [inner(value)]
    return [holder for holder in holders if is_tensor(holder) and not holder.is_inference()]


class ChangeDetector:
    """Tells whether another thread has changed torch tensors in place, by torch's own count of such changes."""

    def __init__(self, tensors: dict[str, Any]) -> None:
        self._counters = {name: _counters(value) for name, value in tensors.items()}
        self._counts = self._count()

    def _count(self) -> dict[str, list[int]]:
        return {name: [counter._version for counter in counters] for name, counters in self._counters.items()}

    def check(self, call: str) -> None:
        for name, count in self._count().items():
            if count != self._counts[name]:
                raise ValueError(
                    f"{_native.name_of(name)!r} was changed by another thread during the {call}, "
                    "which has had no effect; "
                    f"make the {call} on the thread that changes it, or share a lock with that one"
                )


def count_change(values: Iterable[Any]) -> None:
    """Tells torch of a write, so that a backward pass that saved the old values fails, as after `load_state_dict`."""
    holders = []
    for value in values:
        holders += _counters(value)

    if holders:
        sys.modules["torch"].autograd.graph.increment_version(holders)


def copies(tensors: dict[str, Any], call: str) -> dict[str, _native.View]:
    """The values as they are now, so that the caller is free to change them while the `call` goes on."""
    detector = ChangeDetector(tensors)
    originals = views({name: _addressable(tensor) for name, tensor in tensors.items()})
    copied = _native.copy_views(originals, call == "put")
    detector.check(call)
    return copied


def _addressable(value: Any) -> Any:
    """The value, or a copy of an array whose byte order or strides the store can't describe."""
    if not is_array(value):
        return value
    if not value.dtype.isnative:
        return value.astype(value.dtype.newbyteorder("="))
    if any(stride < 0 or stride % value.itemsize for stride in value.strides):
        return value.copy()
    return value


def decode(fetched: Any) -> Any:
    """The value for bytes, a pickle, or a tensor's memory, dtype, shape and tag. Without torch a tensor is an array."""
    if isinstance(fetched, bytes):
        return fetched
    if len(fetched) == 1:
        return pickle.loads(fetched[0])

    memory, dtype, shape, tag = fetched
    if tag == NUMPY or ("torch" not in sys.modules and importlib.util.find_spec("torch") is None):
        import numpy

        return numpy.frombuffer(memory, dtype).reshape(shape)

    import torch

    if not memory:
        return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    return torch.frombuffer(memory, dtype=getattr(torch, dtype)).view(shape)
