"""The trainer's side of weight sync."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from .. import _native
from .._native import Future
from . import _seats, _values
from ._client import client
from ._weights import State, Weights

_T = TypeVar("_T")


def _see_through(future: Future[_T]) -> _T:
    """Blocks until nothing touches the weights any more, and they are the caller's again."""
    try:
        return future.get()
    finally:
        if future.cancel():
            with contextlib.suppress(BaseException):
                future.get()
        _native.release_dropped()


def _ended(work: Callable[[], _T]) -> Future[_T]:
    """Does the work now, and gives a future of how it went."""
    promise = _native.Promise()
    future: Future[_T] = Future(promise)
    try:
        promise.succeed(work())
    except Exception as error:
        promise.fail(error, str(error))
    return future


class Update:
    """Wraps a change to the weights, with `with` or `async with`. If the body raises, nothing is published."""

    def __init__(self, publisher: "Publisher") -> None:
        self._publisher = publisher

    def __enter__(self) -> None:
        self._publisher._native.begin()

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self._publisher._commit()
        else:
            self._publisher._native.abandon()

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, kind: object, *_: object) -> None:
        self.__exit__(kind)


class Publisher:
    """Offers one rank's weights, a version at a time, until it is closed."""

    def __init__(self, native: _native.Publisher, weights: Weights, is_direct: bool, is_alone: bool) -> None:
        self._native = native
        self._weights = weights
        self._is_direct = is_direct
        self._is_alone = is_alone

    def update(self) -> Update:
        """Commits the weights as the next version when its body ends. In direct mode, every change goes inside one."""
        return Update(self)

    def publish(self) -> Future[int]:
        """Commits the weights as they are now. They are copied before this returns, and the future has the version."""
        if self._is_direct:
            raise ValueError("in direct mode, wrap each change in update(); publish() is for snapshots")
        self._native.begin()
        return _ended(self._commit)

    def _commit(self) -> int:
        try:
            state = self._weights.look()
            self._check_is_whole(state)
            torch = sys.modules.get("torch")
            if torch and torch.cuda.is_initialized():
                # In direct mode, the change may be on another stream than the one that the tensors were exposed with.
                torch.cuda.current_stream().synchronize()

            witness = _values.Witness(state.tensors)
            _see_through(self._native.capture(_values.views(state.tensors)))
            witness.check("commit")
            return self._native.commit(state.attachment())
        except BaseException:
            self._native.abandon()
            raise

    def _check_is_whole(self, state: State) -> None:
        if self._is_alone and (ranks := _seats.for_put(list(state.tensors.values())).ranks) > 1:
            raise ValueError(
                f"the weights are now sharded over {ranks} ranks, but this publisher started as the only one; "
                "start one on every rank with rank= and world_size=, or after the sharding"
            )

    @property
    def version(self) -> int:
        """The last that was committed."""
        return self._native.version()

    def close(self) -> None:
        self._native.close()


def publisher(
    name: str,
    weights: Any,
    *,
    direct: bool = False,
    snapshots: int | None = None,
    memory_limit: int | str | None = None,
    cast: Any = None,
    deltas: bool = False,
    first_version: int = 0,
    rank: int | None = None,
    world_size: int | None = None,
) -> Future[Publisher]:
    """Publishes a module or a state dict, as it is now, as the first version of `name`.

    Subscribers read snapshots: those that pulls are reading, and the last two or the last `snapshots`, within
    `memory_limit`. `cast` is a dtype for the copies of float32 tensors, and `deltas` sends only the elements that
    changed. With `direct` they read the weights themselves. Each rank of a sharded model has its own publisher;
    DTensors and FSDP know their ranks.
    """
    for setting, value in ("snapshots", snapshots), ("first_version", first_version):
        if value is not None and (type(value) is not int or value < 0):
            raise ValueError(f"{setting} is a whole number, not {value!r}")
    source = Weights(weights)
    state = source.look()
    seat = _seats.given(rank, world_size) or source.seat(state)
    settings = {
        "rank": seat.rank,
        "ranks": seat.ranks,
        "direct": direct,
        "snapshots": snapshots,
        "memory_limit": memory_limit,
        "cast": None if cast is None else str(cast).removeprefix("torch."),
        "deltas": deltas,
        "first_version": first_version,
        "attachment": state.attachment(),
    }

    witness = _values.Witness(state.tensors)
    starting = _native.Prepared.start(client(), name, _values.views(state.tensors), settings)

    def started() -> Publisher:
        prepared = _see_through(starting)
        try:
            witness.check("commit")
            return Publisher(_see_through(prepared.join()), source, direct, seat.ranks == 1)
        finally:
            prepared.give_up()

    return _ended(started)
