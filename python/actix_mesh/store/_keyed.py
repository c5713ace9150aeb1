"""Values by key. Each call starts at once and gives a future. With no `timeout` it gives up after five minutes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .. import _context, _native
from .._meshes import ProcMesh
from .._native import Future
from . import _tree, _values

_TREE = "\0tree"
"""The member of a state dict that has its nesting."""


@dataclass(frozen=True, kw_only=True)
class VolumeUsage:
    """How full a volume is, in bytes."""

    volume: str
    used: int
    limit: int


def client(timeout: float | None = None) -> _native.Store:
    return _native.Store(_context.home or _native.own_proc_id(), timeout)


def _checked(key: object) -> str:
    if not isinstance(key, str):
        raise TypeError(f"a key is a str, not a {type(key).__name__}")
    return key


def _several(keys: Iterable[str]) -> list[str]:
    if isinstance(keys, str):
        raise TypeError(f"give several keys, such as [{keys!r}]")
    return [_checked(key) for key in keys]


def initialize(mesh: ProcMesh | None = None, *, memory_limit: int | str | None = None) -> Future[None]:
    """Starts the store, with one volume on each host of `mesh`, or else one in this process.

    Call it once, in the main process or on rank 0. Each volume takes up to `memory_limit`, or half its host's memory.
    """
    _context.home = _native.own_proc_id()
    return client().add_volumes(None if mesh is None else mesh._procs, memory_limit, True)


def add_volumes(mesh: ProcMesh | None = None, *, memory_limit: int | str | None = None) -> Future[None]:
    """Starts further volumes as `initialize` does, for more room or in place of a dead one."""
    return client().add_volumes(None if mesh is None else mesh._procs, memory_limit, False)


def volumes() -> Future[list[VolumeUsage]]:
    """The running volumes, with the bytes that each holds and may hold."""
    listing = client().volumes()
    return listing._then(lambda rows: [VolumeUsage(volume=id, used=used, limit=limit) for id, used, limit in rows])


def shutdown() -> Future[None]:
    """Stops the store. All that it held is gone, for every actor."""
    return client().shutdown()


def _put(key: str | None, values: dict[str, Any], seat: tuple[int, int], timeout: float | None) -> Future[None]:
    return client(timeout).put(key, {name: _values.encode(name, value) for name, value in values.items()}, seat)


def put(
    key: str, value: Any, *, rank: int | None = None, world_size: int | None = None, timeout: float | None = None
) -> Future[None]:
    """Stores a copy of `value`, which must not change until the future ends. All but tensors and arrays is pickled.

    Every rank of a DTensor puts it, and each put ends when all have landed as one. A `Shard` needs `rank` and
    `world_size` for that.
    """
    return put_batch({_checked(key): value}, rank=rank, world_size=world_size, timeout=timeout)


def put_batch(
    entries: Mapping[str, Any], *, rank: int | None = None, world_size: int | None = None, timeout: float | None = None
) -> Future[None]:
    """Stores all the entries, or none."""
    values = {_checked(key): value for key, value in entries.items()}
    return _put(None, values, _values.seat(values.values(), rank, world_size), timeout)


def put_state_dict(
    state_dict: Mapping[Any, Any],
    key: str,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    timeout: float | None = None,
) -> Future[None]:
    """Stores a state dict, which may be nested and sharded, under one key, in place of all that was there."""
    leaves, tree = _tree.flatten(state_dict)
    return _put(_checked(key), leaves | {_TREE: tree}, _values.seat(leaves.values(), rank, world_size), timeout)


def get(
    key: str, inplace_tensor: Any = None, *, slices: slice | Sequence[slice] | None = None, timeout: float | None = None
) -> Future[Any]:
    """The value in new CPU memory, or only `slices` of it, or `inplace_tensor` once that has been filled."""
    if slices is None:
        return get_batch({_checked(key): inplace_tensor}, timeout=timeout)._then(lambda values: values[key])
    if inplace_tensor is not None:
        raise ValueError("to fill a tensor with a slice, give Shard(tensor, global_shape, offset) and no slices")
    ranges = [_range(part) for part in (slices if isinstance(slices, Sequence) else [slices])]
    return client(timeout).get([(_checked(key), ranges)])._then(lambda values: _values.decode(values[0]))


def _range(part: slice) -> tuple[int, int | None]:
    if not isinstance(part, slice) or part.step not in (None, 1) or min(part.start or 0, part.stop or 0) < 0:
        raise ValueError(f"each of slices is a slice with no step and no negative bound, unlike {part!r}")
    return part.start or 0, part.stop


def get_batch(keys: Iterable[str] | Mapping[str, Any], *, timeout: float | None = None) -> Future[dict[str, Any]]:
    """The values at one moment. Given a mapping, each key that has a tensor there lands in it."""
    places = {key: keys[key] if isinstance(keys, Mapping) else None for key in _several(keys)}

    def arrived(values: list[Any]) -> dict[str, Any]:
        pairs = zip(places, values, strict=True)
        return {key: places[key] if value is None else _values.decode(value) for key, value in pairs}

    requests = [(key, None if place is None else _values.view(key, place)) for key, place in places.items()]
    return client(timeout).get(requests)._then(arrived)


def get_state_dict(key: str, user_state_dict: Any = None, *, timeout: float | None = None) -> Future[Any]:
    """The state dict in new CPU memory, or `user_state_dict` once its tensors are filled and its other values set.

    That may be sharded in any way, and may have only some of the entries.
    """
    leaves, shape = ({}, None) if user_state_dict is None else _tree.flatten(user_state_dict)
    views = _values.views(leaves)

    def fresh(fetched: dict[str, Any]) -> Any:
        values = {name: _values.decode(value) for name, value in fetched.items()}
        return _tree.rebuild(values.pop(_TREE, None), values)

    def filled(fetched: dict[str, Any]) -> Any:
        others = [name for name in leaves if name not in views]
        for name in others:
            if name not in fetched:
                raise KeyError(f"{key}/{name}")
        return _tree.assign(user_state_dict, shape, {name: _values.decode(fetched[name]) for name in others})

    into, arrived = (None, fresh) if user_state_dict is None else (views, filled)
    return client(timeout).get_state_dict(_checked(key), into)._then(arrived)


def delete(key: str, *, timeout: float | None = None) -> Future[bool]:
    """Removes the key, and tells whether it was there."""
    return delete_batch([key], timeout=timeout)._then(bool)


def delete_batch(keys: Iterable[str], *, timeout: float | None = None) -> Future[int]:
    """Removes the keys, and tells how many were there."""
    return client(timeout).delete(_several(keys))


def exists(key: str, *, timeout: float | None = None) -> Future[bool]:
    return client(timeout).exists(_checked(key))


def keys(prefix: str | None = None, *, timeout: float | None = None) -> Future[list[str]]:
    """The keys that start with `prefix`, sorted. A state dict is one key."""
    return client(timeout).keys(_checked(prefix or ""))
