"""Values by key. Each call starts at once and gives a future. With no `timeout` it gives up after five minutes.

One actor's calls on a key take effect in the order in which they were made.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from .. import _context, _native
from .._meshes import ProcMesh
from .._native import Future
from . import _dtensor, _seats, _tree, _values
from ._client import client

_TREE = "\0tree"
"""The members of a state dict that start so have its nesting: one for each that a rank has put."""


@dataclass(frozen=True, kw_only=True)
class VolumeUsage:
    """How full a volume is, in bytes."""

    volume: str
    used: int
    limit: int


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

    Call it once, in the main process or on rank 0. Each volume takes up to `memory_limit`, or half of the memory of its
    host or container.
    """
    _context.set_home(_native.own_proc_id())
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


@contextmanager
def _putting(key: str | None, names: list[str], seat: _seats.Seat, step: int | None) -> Iterator[_native.Store]:
    """The client for a put of the state dict `key`, or of the keys `names`. A failure here fails all ranks."""
    if step is not None and (type(step) is not int or not 0 <= step < 1 << 64):
        raise ValueError(f"step is a whole number, not {step!r}")
    store = client().with_rank(seat.rank, seat.ranks, seat.group, step)
    try:
        yield store
    except BaseException:
        store.skip_put(key, names)
        raise


def _encode(leaves: dict[str, Any], seat: _seats.Seat) -> dict[str, _native.View | tuple[bytes, int]]:
    tensors = {name: value for name, value in leaves.items() if _values.is_memory(value)}
    pickles = {name: _pickle(value, seat.ranks > 1) for name, value in leaves.items() if name not in tensors}
    return {**pickles, **_values.copies(tensors, "put")}


def _pickle(value: Any, is_compared: bool) -> tuple[bytes, int]:
    from .._pickling import dumps
    from ._digest import digest

    pickled = dumps(value)
    return pickled, digest(value, pickled) if is_compared else 0


def put(
    key: str,
    value: Any,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    step: int | None = None,
    timeout: float | None = None,
) -> Future[None]:
    """Stores `value` as it is now: it is copied before this returns. All but tensors and arrays is pickled.

    Every rank of a sharded DTensor puts it, and each put ends when all have landed as one. A `Shard` needs `rank` and
    `world_size` for that. The ranks' puts of a key pair in their order or, given a `step`, by that.
    """
    return put_batch({_checked(key): value}, rank=rank, world_size=world_size, step=step, timeout=timeout)


def put_batch(
    entries: Mapping[str, Any],
    *,
    rank: int | None = None,
    world_size: int | None = None,
    step: int | None = None,
    timeout: float | None = None,
) -> Future[None]:
    """Stores all the entries, or none."""
    values = {_checked(key): value for key, value in entries.items()}
    seat = _seats.given(rank, world_size) or _seats.for_put(list(values.values()))
    with _putting(None, list(values), seat, step) as store:
        return store.with_timeout(timeout).put(None, _encode(values, seat))


def put_state_dict(
    state_dict: Mapping[Any, Any],
    key: str,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    step: int | None = None,
    timeout: float | None = None,
) -> Future[None]:
    """Stores a state dict, which may be nested and sharded, under one key, in place of all that was there."""
    seat = _seats.given(rank, world_size) or _seats.for_put(list(_tree.memory_in(state_dict)))
    with _putting(_checked(key), [], seat, step) as store:
        leaves, tree = _tree.flatten(state_dict)
        # Ranks with the same nesting store it once, and the lowest one's number keeps the stages in order.
        digest = _pickle(tree, True)[1] if seat.ranks > 1 else 0
        nesting, _ = _pickle((seat.rank, tree), False)
        members = _encode(leaves, seat) | {f"{_TREE}{digest:x}": (nesting, digest)}
        return store.with_timeout(timeout).put(key, members)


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
        _native.release_dropped()
        pairs = zip(places, values, strict=True)
        return {key: places[key] if value is None else _values.decode(value) for key, value in pairs}

    _values.count_change(place for place in places.values() if place is not None)
    requests = [(key, None if place is None else _values.view(key, place)) for key, place in places.items()]
    return client(timeout).get(requests)._then(arrived)


def get_state_dict(key: str, user_state_dict: Any = None, *, timeout: float | None = None) -> Future[Any]:
    """The state dict in new CPU memory, or `user_state_dict` once its tensors are filled and its other values set.

    That may be sharded in any way, and may have only some of the entries. An entry of it that has no tensors, such as
    a fresh optimizer's state, is replaced by all that is stored there.
    """
    if user_state_dict is None:
        return client(timeout).get_state_dict(_checked(key))._then(_whole_state_dict)

    leaves, shape = _tree.flatten(user_state_dict)
    tensors = {name: value for name, value in leaves.items() if _values.is_memory(value)}
    others = [name for name in leaves if name not in tensors]
    is_sharded = any(map(_dtensor.is_dtensor, tensors.values()))

    def filled(fetched: dict[str, Any]) -> Any:
        _native.release_dropped()
        members = _Members(fetched)
        values = _tree.pick(others, members.tree(), members)
        for name in others:
            if name not in values:
                raise KeyError(
                    f"there is no '{key}/{name}'; leave it out of the destination, "
                    f"or see what there is with get_state_dict({key!r})"
                )
            if is_sharded and isinstance(values[name], Mapping) and any(t.ndim for t in _tree.memory_in(values[name])):
                raise ValueError(
                    f"{name!r} has no tensors yet, so nothing tells how to shard those that are stored there; give it "
                    "its tensors first, as torch.distributed.checkpoint.state_dict.get_optimizer_state_dict does"
                )
        return _tree.assign(user_state_dict, shape, values)

    views = _values.views(tensors)
    _values.count_change(tensors.values())
    return client(timeout).get_members(_checked(key), views, others)._then(filled)


class _Members(Mapping[str, Any]):
    """What was fetched of a state dict. A value is unpickled only if it is asked for."""

    def __init__(self, fetched: dict[str, Any]) -> None:
        self._trees = [_values.decode(value) for name, value in fetched.items() if name.startswith(_TREE)]
        self._fetched = {name: value for name, value in fetched.items() if not name.startswith(_TREE)}

    def tree(self) -> _tree.Tree:
        return _tree.merge((tree for _, tree in sorted(self._trees, key=lambda pair: pair[0])), self)

    def __getitem__(self, name: str) -> Any:
        return _values.decode(self._fetched[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._fetched)

    def __len__(self) -> int:
        return len(self._fetched)


def _whole_state_dict(fetched: dict[str, Any]) -> Any:
    members = _Members(fetched)
    return _tree.rebuild(members.tree(), dict(members))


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
