"""The generator's side of weight sync.

A pull runs on the thread of its `Queue`. It reserves a version, closes the `Gate` so that nothing computes with the
weights, looks up their memory anew, and has the engine write there. Last, it makes the module take the new values in.
A fetch needs none of that, since it fills a copy. An apply is a pull whose version comes from that copy.

The gate counts as mixed from just before the first byte is written until that last step has ended. So whatever stops a
pull, the weights hold one version, or calls of the model raise `MixedError`.
"""

import contextlib
import os
import sys
import time
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .. import _exit, _native, _pins
from .._native import Future
from ..errors import ForkError, MeshError, MixedError, StoreError, _SourceLostError
from . import _owners, _progress, _values
from ._client import client
from ._futures import run_now
from ._gate import Gate, Hold
from ._names import Rename, renamer
from ._progress import Progress
from ._pulls import DEFAULT_TIMEOUT, Paused, Pull, PullFuture, Queue
from ._version_check import Version, VersionCheck, spread
from ._weights import State, Weights

_FOR_EVER = 1e9
_RETRY_PAUSE = 0.2


@dataclass(frozen=True, kw_only=True)
class Pulled:
    """How a pull or a fetch went."""

    version: int
    trainer: int
    """It differs between two runs of a trainer, which may use the same version numbers."""
    bytes: int
    relayed_bytes: int
    is_delta: bool
    retries: int
    seconds: float
    transports: list[str]
    paths: dict[str, int]
    """The bytes that took each way: "host", "device-copy", "ipc", "gpu-direct", or "staged", the slow way to a GPU."""
    untaken: list[str]
    """The published names that the subscriber has no tensor for."""


def _weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """Calls the method if its object is still there."""
    reference = weakref.WeakMethod(method)

    def call(*args: Any) -> Any:
        bound = reference()
        return None if bound is None else bound(*args)

    return call


class Subscriber:
    """Pulls whole versions into its weights, one pull at a time. With no `timeout` a call gives up after 5 minutes."""

    def __init__(self, native: _native.Subscriber, weights: Weights) -> None:
        self.last_pull: Pulled | None = None
        self._native = native
        self._weights = weights
        self._pid = os.getpid()
        self._trainer = 0
        """That of the version which the weights hold."""
        self._gate = Gate()
        self._queue = Queue()
        self._fetches: list[Future[int]] = []
        """Those that may not have ended."""
        _exit.background_work[self] = self._fetches
        self._release_hook: _pins.ReleaseHook | None = None
        self._version_check = VersionCheck(weights, _weakly(self._held_version))

        # A subscriber that is dropped leaves nothing on the model.
        for clear in self._gate.clear, self._version_check.remove:
            weakref.finalize(self, clear).atexit = False

    def pull(
        self, version: int | None = None, *, timeout: float | None = None, progress: Progress | None = None
    ) -> Future[int]:
        """Takes the latest version, or waits for this one. Any error but `MixedError` leaves the weights unchanged.

        `progress` is a tqdm bar, or a function of the bytes done and the total. Another thread calls it.
        """
        return self._start(False, version, timeout, progress)

    def pull_next(self, *, timeout: float | None = None, progress: Progress | None = None) -> Future[int]:
        """Waits for a later version than the last that it pulled, and takes the latest."""
        return self._start(True, None, timeout, progress)

    def fetch(
        self, version: int | None = None, *, timeout: float | None = None, progress: Progress | None = None
    ) -> Future[int]:
        """Like `pull`, but into a copy in host memory, while the weights go on serving. `apply` then takes it in."""
        return self._fetch(False, version, timeout, progress)

    def fetch_next(self, *, timeout: float | None = None, progress: Progress | None = None) -> Future[int]:
        """Waits for a later version than the last that it fetched or pulled, and fetches the latest."""
        return self._fetch(True, None, timeout, progress)

    def apply(self, *, timeout: float | None = None) -> Future[int]:
        """Copies the version that was last fetched into the weights, between two uses of them.

        If there is no new one, and a fetch is under way, it waits for that.
        """
        self._check_can_start(False, None, timeout)
        fetches = list(self._fetches)
        return self._start_writing(lambda pull: self._take_fetched(pull, fetches), _ready, timeout, None)

    def next_available(self, *, timeout: float | None = None) -> Future[int]:
        """Waits for such a version and gives its number, but writes nothing."""
        return self._native.available(True, None, timeout)

    def hold(self) -> Hold:
        """Keeps one version in the weights for a whole request. A module's own calls need no hold."""
        return Hold(self._gate)

    @property
    def version(self) -> int | None:
        """What the weights hold: None before the first pull, during one, and while they are mixed."""
        version = self._native.version()
        return None if self._gate.is_mixed else version

    def close(self) -> None:
        """Ends its pulls. One that is writing finishes first."""
        with self._gate.idle():
            self._queue.close()
        for fetch in self._fetches:
            fetch.cancel()

        self._let_go()
        self._native.close()
        self._gate.clear()
        self._version_check.remove()

    def _held_version(self) -> Version | None:
        version = self.version
        return None if version is None else (version, self._trainer)

    def _check_can_start(self, next: bool, version: int | None, timeout: float | None) -> None:
        if self._pid != os.getpid():
            raise ForkError("this process is a fork, and can't use its parent's subscriber; pull in the parent")
        self._native.check_pull(next, version, timeout)

    def _fetch(self, next: bool, version: int | None, timeout: float | None, progress: Progress | None) -> Future[int]:
        self._check_can_start(next, version, timeout)
        note_fetch = _weakly(self._note_fetch)

        def arrived(report: dict[str, Any]) -> int:
            pulled = Pulled(**report)
            note_fetch(pulled)
            return pulled.version

        fetching = _progress.reported(progress, lambda numbers: self._native.fetch(next, version, timeout, numbers))
        fetch = fetching._then(arrived)
        self._fetches[:] = [*(earlier for earlier in self._fetches if not earlier.done()), fetch]
        return fetch

    def _note_fetch(self, pulled: Pulled) -> None:
        self.last_pull = pulled

    def _start(self, next: bool, version: int | None, timeout: float | None, progress: Progress | None) -> Future[int]:
        self._check_can_start(next, version, timeout)
        _progress.check(progress)

        def reserve(pull: Pull) -> _native.Reserved:
            if self._weights.is_state_dict_collective():
                return self._reserve_together(lambda wanted: self._reserve(pull, next, wanted), version)
            return self._reserve(pull, next, version)

        return self._start_writing(reserve, lambda: self._native.available(next, version, _FOR_EVER), timeout, progress)

    def _start_writing(
        self,
        reserve: Callable[[Pull], _native.Reserved],
        watch: Callable[[], Future[int]],
        timeout: float | None,
        progress: Progress | None,
    ) -> Future[int]:
        """Starts a pull or an apply. `watch` gives a future that ends when `reserve` would."""
        # The current GPU is the calling thread's, and the pull runs on another.
        torch = sys.modules.get("torch")
        device = torch.cuda.current_device() if torch and torch.cuda.is_initialized() else None
        limit = DEFAULT_TIMEOUT if timeout is None else min(timeout, _FOR_EVER)

        def run(pull: Pull) -> int:
            with _progress.reporting(progress) as numbers:
                return self._run(pull, reserve, device, numbers)

        pull = Pull(run, self._version_check.install, limit)
        future = PullFuture(pull, self._queue, self._gate, watch)

        # The ranks of a sharded module must all write between the same two forward passes, so theirs start at a wait.
        if not self._weights.process_groups():
            self._queue.resume(pull)
        return future._then(_forget_casts)

    def _run(
        self,
        pull: Pull,
        reserve: Callable[[Pull], _native.Reserved],
        device: int | None,
        numbers: _native.Progress | None,
    ) -> int:
        def check(waiting_for: str) -> None:
            self._queue.expire()
            pull.check(waiting_for)

        if device is not None:
            sys.modules["torch"].cuda.set_device(device)

        while True:
            reserved = reserve(pull)
            try:
                with self._gate.closed(self._weights.modules, check):
                    self._queue.begin_writing(pull)
                    return self._write(pull, reserved, self._weights.writable_state(), numbers)
            except StoreError as error:
                # A rank can't repeat a collective by itself.
                is_source_lost = isinstance(error, _SourceLostError) or isinstance(error.__cause__, _SourceLostError)
                if not is_source_lost or self._weights.is_state_dict_collective() or not self._queue.start_over(pull):
                    raise
            finally:
                reserved.give_up()
            time.sleep(_RETRY_PAUSE)

    def _reserve(self, pull: Pull, next: bool, version: int | None) -> _native.Reserved:
        reserved: _native.Reserved = self._queue.wait(pull, self._native.reserve(next, version, pull.time_left()))
        return reserved

    def _take_fetched(self, pull: Pull, fetches: list[Future[int]]) -> _native.Reserved:
        def take(_: int | None) -> _native.Reserved:
            for fetch in fetches:
                if not fetch.done() and not self._native.has_fetched():
                    self._queue.wait_beside(pull, fetch, "a fetch to end")

            fetched = self._native.fetched()
            try:
                self._queue.wait_beside(pull, fetched, "a fetch to end")
                return fetched.get()
            finally:
                fetched.cancel()

        # Each rank has only the one version, so any number tells the others not to look for another.
        return self._reserve_together(take, 0) if self._weights.is_state_dict_collective() else take(None)

    def _reserve_together(
        self, reserve: Callable[[int | None], _native.Reserved], version: int | None
    ) -> _native.Reserved:
        """No rank may go on to a collective unless all do, and with one version."""
        wanted = version
        while True:
            try:
                reserved = reserve(wanted)
            except (MeshError, ValueError):
                # The other ranks are waiting in this collective, and learn of the failure from it.
                spread(self._weights, None)
                raise

            oldest, newest, is_one_trainer = spread(self._weights, reserved.version())
            if oldest == newest and is_one_trainer:
                return reserved

            reserved.give_up()
            if oldest is None:
                raise StoreError("the pull has failed on another rank of this model; pull again on every rank")
            if not is_one_trainer:
                raise StoreError("the trainer has restarted between the ranks of this model; pull again on every rank")
            if version is not None:
                raise ValueError(f"the ranks of this model ask for versions from {oldest} to {newest}; name one")
            wanted = newest

    def _write(self, pull: Pull, reserved: _native.Reserved, state: State, numbers: _native.Progress | None) -> int:
        state.synchronize()
        was_mixed = self._gate.is_mixed

        try:
            views = _values.views(state.tensors)
            _values.count_change(state.tensors.values())

            self._gate.is_mixed = True
            reading = reserved.read_into(views, numbers)
            del views  # They pin the tensors, and an exception's traceback would keep them.
            report, attachments = self._queue.wait(pull, reading)
        except Paused:
            raise MixedError("the pull was interrupted midway; pull again before the weights are used") from None
        except Exception as error:
            self._gate.is_mixed = was_mixed or isinstance(error, MixedError)
            raise
        finally:
            self._arrange_release(state)

        try:
            self._weights.load(state, attachments)
        except Exception as error:
            raise MixedError(f"the version has arrived, but the module's load_state_dict failed: {error}") from error

        pulled = Pulled(**report)
        self.last_pull = pulled
        self._trainer = pulled.trainer
        _forget_casts(pulled.version)
        self._gate.is_mixed = False
        return pulled.version

    def _arrange_release(self, state: State) -> None:
        """Gives the weights' memory back to their owner, now or as soon as the owner wants it."""
        if self._release_hook is not None:
            self._release_hook.end()
        self._release_hook = None

        if self._native.keeps_tensors():
            storages = _owners.storages_under(state.tensors.values())
            self._release_hook = _pins.ReleaseHook(storages, _weakly(self._let_go))

    def _let_go(self) -> None:
        """Releases the tensors that were kept from the last pull."""
        hook = self._release_hook
        self._release_hook = None
        if hook is not None:
            hook.end()

        with contextlib.suppress(MeshError):
            self._native.let_go().get()
        _native.release_dropped()


def _ready() -> Future[int]:
    return run_now(lambda: 0)


def _forget_casts(version: int) -> int:
    """Autocast keeps its casts of parameters until it is left. Some versions of torch keep them for each thread."""
    if torch := sys.modules.get("torch"):
        torch.clear_autocast_cache()
    return version


def subscriber(
    name: str,
    weights: Any,
    *,
    cast: bool = False,
    relay: bool | None = None,
    rename: Rename | Mapping[str, str | None] | None = None,
    strict: bool = False,
) -> Future[Subscriber]:
    """Pulls of `name` will land in this module or state dict, which may be sharded in any way, or be only a part.

    `cast` lets float32, bfloat16 and float16 convert on arrival. `relay` says whether it reads from and serves
    subscribers that have the same tensors; by default it does if a publisher is on another host, or if the trainer is
    a separate program and is away. `rename` gives the published name for each of its own, or None to leave that out.
    With `strict`, a pull fails if the version has a name that it doesn't take.
    """
    source = Weights(weights, renamer(rename))

    def started(native: _native.Subscriber) -> Subscriber:
        _native.release_dropped()
        return Subscriber(native, source)

    store = client()
    views = _values.views(source.current_state().tensors)
    return _native.Subscriber.start(store, name, views, cast, strict, relay)._then(started)
