"""Values by key. Each call starts at once and gives a future. With no `timeout` it gives up after five minutes.

One actor's calls on a key take effect in the order in which they were made.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from .. import _native
from .._native import Future
from . import _dtensor, _ranks, _tree, _values
from ._client import client
from ._progress import Progress, reported

_TREE = "\0tree"
"""The members of a state dict whose names start so hold its nesting. There is one for each nesting that ranks put."""


def _checked(key: object) -> str:
    if not isinstance(key, str):
        raise TypeError(f"a key is a str, not a {type(key).__name__}")
    return key


def _several(keys: Iterable[str]) -> list[str]:
    if isinstance(keys, str):
        raise TypeError(f"give several keys, such as [{keys!r}]")
    return [_checked(key) for key in keys]


@contextmanager
def _putting(key: str | None, names: list[str], info: _ranks.RankInfo, step: int | None) -> Iterator[_native.Store]:
    """The client for a put of the state dict `key`, or of the keys `names`. A failure here fails all ranks."""
    if step is not None and (type(step) is not int or not 0 <= step < 1 << 64):
        raise ValueError(f"step is a whole number, not {step!r}")

    store = client().with_rank(info.rank, info.world_size, info.group, step)
    try:
        yield store
    except BaseException:
        store.skip_put(key, names)
        raise


def _encode(leaves: dict[str, Any], info: _ranks.RankInfo) -> dict[str, _native.View | bytes | tuple[bytes, int]]:
    """Tensors and bytes are stored as they are, so that other languages can read them."""
    tensors = {name: value for name, value in leaves.items() if _values.is_memory(value)}
    others = {
        name: value if type(value) is bytes else _pickle(value, info.world_size > 1)
        for name, value in leaves.items()
        if name not in tensors
    }
    return {**others, **_values.copies(_values.by_key(tensors.items()), "put")}


def _pickle(value: Any, is_compared: bool) -> tuple[bytes, int]:
    """The pickle, and the digest by which the store compares it with other ranks' values."""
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
    """Stores `value` as it is now: it is copied before this returns. All but tensors, arrays and bytes is pickled.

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
    info = _ranks.given(rank, world_size) or _ranks.for_put(list(values.values()))
    with _putting(None, list(values), info, step) as store:
        return store.with_timeout(timeout).put(None, _encode(values, info))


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
    info = _ranks.given(rank, world_size) or _ranks.for_put(list(_tree.memory_in(state_dict)))
    with _putting(_checked(key), [], info, step) as store:
        leaves, tree = _tree.flatten(state_dict)

        # Ranks with the same nesting store it once, and the lowest one's number keeps the stages in order.
        digest = _pickle(tree, True)[1] if info.world_size > 1 else 0
        nesting, _ = _pickle((info.rank, tree), False)

        members = _encode(leaves, info) | {f"{_TREE}{digest:x}": (nesting, digest)}
        return store.with_timeout(timeout).put(key, members)


def get(
    key: str, inplace_tensor: Any = None, *, slices: slice | Sequence[slice] | None = None, timeout: float | None = None
) -> Future[Any]:
    """The value in new CPU memory, or only `slices` of it, or `inplace_tensor` once that has been filled."""
    if slices is None:
        return get_batch({_checked(key): inplace_tensor}, timeout=timeout)._then(lambda values: values[key])
    if inplace_tensor is not None:
        raise ValueError("to fill a tensor with a slice, give Shard(tensor, global_shape, offset) and no slices")

    parts = slices if isinstance(slices, Sequence) else [slices]
    ranges = [_range(part) for part in parts]
    return client(timeout).get([(_checked(key), ranges)])._then(lambda values: _values.decode(values[0]))


def _range(part: slice) -> tuple[int, int | None]:
    if not isinstance(part, slice) or part.step not in (None, 1) or min(part.start or 0, part.stop or 0) < 0:
        raise ValueError(f"each of slices is a slice with no step and no negative bound, unlike {part!r}")
    return part.start or 0, part.stop


def get_batch(keys: Iterable[str] | Mapping[str, Any], *, timeout: float | None = None) -> Future[dict[str, Any]]:
    """The values at one moment. Given a mapping, each key that has a tensor there lands in it."""
    destinations = {key: keys[key] if isinstance(keys, Mapping) else None for key in _several(keys)}
    boxes = [(key, box) for key, destination in destinations.items() for box in _values.boxes(destination)]

    def arrived(values: list[Any]) -> dict[str, Any]:
        _native.release_dropped()

        results = {}
        for (key, _), value in zip(boxes, values, strict=True):
            results[key] = destinations[key] if value is None else _values.decode(value)
        return results

    _values.count_change(box for _, box in boxes if box is not None)
    requests = [(key, None if box is None else _values.view(key, box)) for key, box in boxes]
    return client(timeout).get(requests)._then(arrived)


def get_state_dict(
    key: str, user_state_dict: Any = None, *, timeout: float | None = None, progress: Progress | None = None
) -> Future[Any]:
    """The state dict in new CPU memory, or `user_state_dict` once its tensors are filled and its other values set.

    That may be sharded in any way, and may have only some of the entries. An entry of it that has no tensors, such as
    a fresh optimizer's state, is replaced by all that is stored there. `progress` is as for `Subscriber.pull`.
    """
    if user_state_dict is None:
        whole = reported(progress, lambda numbers: client(timeout, numbers).get_state_dict(_checked(key)))
        return whole._then(_whole_state_dict)

    leaves, tree = _tree.flatten(user_state_dict)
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
            if is_sharded and _could_be_sharded(values[name]):
                raise ValueError(
                    f"{name!r} has no tensors yet, so nothing tells how to shard those that are stored there; give it "
                    "its tensors first, as torch.distributed.checkpoint.state_dict.get_optimizer_state_dict does"
                )

        return _tree.assign(user_state_dict, tree, values)

    boxes = _values.by_key(tensors.items())
    views = _values.views(boxes)
    _values.count_change(boxes.values())
    members = reported(progress, lambda numbers: client(timeout, numbers).get_members(_checked(key), views, others))
    return members._then(filled)


def _could_be_sharded(value: Any) -> bool:
    """Whether it is a branch of a state dict with any tensor that is more than a scalar."""
    return isinstance(value, Mapping) and any(tensor.ndim for tensor in _tree.memory_in(value))


class _Members(Mapping[str, Any]):
    """What was fetched of a state dict. A value is unpickled only if it is asked for."""

    def __init__(self, fetched: dict[str, Any]) -> None:
        self._trees = [_values.decode(value) for name, value in fetched.items() if name.startswith(_TREE)]
        self._fetched = {name: value for name, value in fetched.items() if not name.startswith(_TREE)}

    def tree(self) -> _tree.Tree:
        """The nesting of all ranks together, with the lower ranks' branches first."""
        by_rank = sorted(self._trees, key=lambda rank_and_tree: rank_and_tree[0])
        return _tree.merge((tree for _, tree in by_rank), self)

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
    """Whether the key has a value."""
    return client(timeout).exists(_checked(key))


def keys(prefix: str | None = None, *, timeout: float | None = None) -> Future[list[str]]:
    """The keys that start with `prefix`, sorted. A state dict is one key."""
    return client(timeout).keys(_checked(prefix or ""))
