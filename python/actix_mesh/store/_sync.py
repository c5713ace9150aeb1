"""Weight sync: whole versions, from a trainer's tensors into generators' own."""

import json
import sys
from dataclasses import dataclass
from typing import Any

from .. import _native
from .._native import Future
from .._tensors import is_tensor
from . import _dtensor, _tree, _values
from ._keyed import client


class _Weights:
    """The tensors of a module or a state dict. Other values aren't synced."""

    def __init__(self, weights: Any) -> None:
        is_module = isinstance(weights, getattr(sys.modules.get("torch.nn"), "Module", ()))
        if is_module:
            weights = weights.state_dict(keep_vars=True)
        self.leaves = _tree.flatten(weights)[0]
        self._addresses = self._locate()

    def _locate(self) -> dict[str, int]:
        tensors = ((name, value) for name, value in self.leaves.items() if is_tensor(value))
        return {name: _dtensor.local(tensor).data_ptr() for name, tensor in tensors}

    def check_in_place(self) -> None:
        """`module.to()` and `parameter.data = ...` leave the memory that is synced behind."""
        for name, address in self._locate().items():
            if address != self._addresses[name]:
                raise ValueError(
                    f"{name!r} has moved to other memory; change it in place, or close this and start anew"
                )


class Update:
    """Wraps a change to the weights, with `with` or `async with`. If the body raises, nothing is published."""

    def __init__(self, publisher: "Publisher") -> None:
        self._native, self._weights = publisher._native, publisher._weights

    def _commit(self) -> Future[int]:
        try:
            self._weights.check_in_place()
            torch = sys.modules.get("torch")
            if torch and torch.cuda.is_initialized():
                # The change may be on another stream than the one that the publisher started on.
                torch.cuda.current_stream().synchronize()
            return self._native.commit()
        except BaseException:
            self._native.abandon()
            raise

    def __enter__(self) -> None:
        self._native.begin()

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self._commit().get()
        else:
            self._native.abandon()

    async def __aenter__(self) -> None:
        self._native.begin()

    async def __aexit__(self, kind: object, *_: object) -> None:
        if kind is None:
            await self._commit()
        else:
            self._native.abandon()


class Publisher:
    """Offers one rank's weights, a version at a time, until it is closed. It never waits for a subscriber."""

    def __init__(self, native: _native.Publisher, weights: _Weights, is_direct: bool) -> None:
        self._native, self._weights, self._is_direct = native, weights, is_direct

    def update(self) -> Update:
        """Makes the next version. In direct mode, every change to the weights must be inside one."""
        return Update(self)

    def publish(self) -> Future[int]:
        """For snapshot mode: publishes the weights, which must not change until the future gives the version."""
        if self._is_direct:
            raise ValueError("in direct mode, wrap each change in update(); publish() is for snapshots")
        self._native.begin()
        return self.update()._commit()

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
    snapshots: int | None = None,
    memory_limit: int | str | None = None,
    cast: Any = None,
    deltas: bool = False,
    first_version: int = 0,
    rank: int | None = None,
    world_size: int | None = None,
) -> Future[Publisher]:
    """Publishes a module or a state dict, as it is now, as the first version of `name`.

    With no options, subscribers read the weights themselves. With `snapshots` they read copies of the last versions,
    which take at most `memory_limit`; `cast` is a dtype for the copies of float32 tensors, and `deltas` sends only the
    elements that changed. Each rank of a sharded model has its own publisher; DTensors know their ranks.
    """
    held = _Weights(weights)
    settings = {
        "seat": _values.seat(held.leaves.values(), rank, world_size),
        "snapshots": snapshots,
        "memory_limit": memory_limit,
        "cast": None if cast is None else str(cast).removeprefix("torch."),
        "deltas": deltas,
        "first_version": first_version,
    }
    for setting, value in ("snapshots", snapshots), ("first_version", first_version):
        if value is not None and (type(value) is not int or value < 0):
            raise ValueError(f"{setting} is a whole number, not {value!r}")
    starting = _native.Publisher.start(client(), name, _values.views(held.leaves), settings)
    return starting._then(lambda native: Publisher(native, held, snapshots is None and cast is None and not deltas))


@dataclass(frozen=True, kw_only=True)
class Pulled:
    """How a pull went."""

    version: int
    bytes: int
    relayed_bytes: int
    is_delta: bool
    retries: int
    transports: list[str]


class Subscriber:
    """Pulls whole versions into its weights, one pull at a time. With no `timeout` a call gives up after 5 minutes."""

    def __init__(self, native: _native.Subscriber, weights: _Weights) -> None:
        self._native, self._weights = native, weights
        self.last_pull: Pulled | None = None

    def _pull(self, next: bool, version: int | None, timeout: float | None) -> Future[int]:
        def arrived(report: tuple[str, list[str]]) -> int:
            counters, transports = report
            self.last_pull = Pulled(**json.loads(counters) | {"transports": transports})
            return self.last_pull.version

        self._weights.check_in_place()
        return self._native.pull(next, version, timeout)._then(arrived)

    def pull(self, version: int | None = None, *, timeout: float | None = None) -> Future[int]:
        """Takes the latest version, or waits for this one. Any error but `MixedError` leaves the weights unchanged."""
        return self._pull(False, version, timeout)

    def pull_next(self, *, timeout: float | None = None) -> Future[int]:
        """Waits for a later version than the last that it pulled, and takes the latest."""
        return self._pull(True, None, timeout)

    def next_available(self, *, timeout: float | None = None) -> Future[int]:
        """Waits for such a version and gives its number, but leaves the weights to be used meanwhile."""
        return self._native.next_available(timeout)

    @property
    def version(self) -> int | None:
        """What the weights hold: None before the first pull, during one, and while they are mixed."""
        return self._native.version()

    def close(self) -> None:
        self._native.close()


def subscriber(name: str, weights: Any, *, cast: bool = False, relay: bool | None = None) -> Future[Subscriber]:
    """Pulls of `name` will land in this module or state dict, which may be sharded in any way, or be only a part.

    `cast` lets float32, bfloat16 and float16 convert on arrival. `relay` says whether it reads from and serves
    subscribers that have the same tensors; by default it does if a publisher is on another host.
    """
    held = _Weights(weights)
    starting = _native.Subscriber.start(client(), name, _values.views(held.leaves), cast, relay)
    return starting._then(lambda native: Subscriber(native, held))
