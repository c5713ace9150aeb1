"""The trainer's side of weight sync.

A version has the values that the weights had at the call that commits it. So that call blocks until they are captured,
even where it returns a future, and it fails if another thread has changed them meanwhile. A commit that fails or is
interrupted publishes nothing.
"""

import contextlib
import sys
from typing import Any, TypeVar

from .. import _native
from .._native import Future
from . import _ranks, _values
from ._client import client
from ._futures import run_now
from ._job import TorchJob
from ._weights import State, Weights

_T = TypeVar("_T")


def _finish(future: Future[_T]) -> _T:
    """Blocks for the result. Even after a Ctrl-C, it returns only once nothing touches the weights any more."""
    try:
        return future.get()
    finally:
        if future.cancel():
            with contextlib.suppress(BaseException):
                future.get()
        _native.release_dropped()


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

    def __init__(
        self, native: _native.Publisher, weights: Weights, is_direct: bool, is_alone: bool, job: TorchJob | None
    ) -> None:
        self._native = native
        self._weights = weights
        self._is_direct = is_direct
        self._is_alone = is_alone
        """It started as the only rank."""
        self._job = job
        """`None` if the caller has named the job."""

    def update(self) -> Update:
        """Commits the weights as the next version when its body ends. In direct mode, every change goes inside one."""
        return Update(self)

    def publish(self) -> Future[int]:
        """Commits the weights as they are now. They are copied before this returns, and the future has the version."""
        if self._is_direct:
            raise ValueError("in direct mode, wrap each change in update(); publish() is for snapshots")
        self._native.begin()
        return run_now(self._commit)

    def _commit(self) -> int:
        try:
            state = self._weights.current_state()
            self._check_is_whole(state)

            torch = sys.modules.get("torch")
            if torch and torch.cuda.is_initialized():
                # In direct mode, the change may be on another stream than the one that the tensors were exposed with.
                torch.cuda.current_stream().synchronize()

            detector = _values.ChangeDetector(state.tensors)
            _finish(self._native.capture(_values.views(state.tensors)))
            detector.check("commit")

            if self._job and (name := self._job.new_name()):
                self._native.set_job(name)
            return self._native.commit(state.attachment())
        except BaseException:
            self._native.abandon()
            raise

    def _check_is_whole(self, state: State) -> None:
        if not self._is_alone:
            return

        ranks = _ranks.for_put(list(state.tensors.values())).world_size
        if ranks > 1:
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
    job: str | None = None,
) -> Future[Publisher]:
    """Publishes a module or a state dict, as it is now, as the first version of `name`.

    Subscribers read snapshots: those that pulls are reading, and the last two or the last `snapshots`, within
    `memory_limit`. `cast` is a dtype for the copies of float32 tensors, and `deltas` sends only the elements that
    changed. With `direct` they read the weights themselves. Each rank of a sharded model has its own publisher;
    DTensors and FSDP know their ranks. No version is made of ranks of two jobs, which `job` tells apart if neither
    torch's process group nor a launcher does. It must be a new name for each launch, even one that resumes a run.
    """
    for setting, value in ("snapshots", snapshots), ("first_version", first_version):
        if value is not None and (type(value) is not int or value < 0):
            raise ValueError(f"{setting} is a whole number, not {value!r}")
    if job is not None and not isinstance(job, str):
        raise ValueError(f"job is text, not {job!r}")

    source = Weights(weights)
    state = source.current_state()
    info = _ranks.given(rank, world_size) or source.rank_info(state)
    torch_job = TorchJob(info, is_given=rank is not None) if job is None else None
    settings = {
        "rank": info.rank,
        "ranks": info.world_size,
        "job": torch_job.new_name() if torch_job else job,
        "direct": direct,
        "snapshots": snapshots,
        "memory_limit": memory_limit,
        "cast": None if cast is None else str(cast).removeprefix("torch."),
        "deltas": deltas,
        "first_version": first_version,
        "attachment": state.attachment(),
    }

    detector = _values.ChangeDetector(state.tensors)
    starting = _native.Prepared.start(client(), name, _values.views(state.tensors), settings)

    def started() -> Publisher:
        prepared = _finish(starting)
        try:
            detector.check("commit")
            return Publisher(_finish(prepared.join()), source, direct, info.world_size == 1, torch_job)
        finally:
            prepared.give_up()

    return run_now(started)
