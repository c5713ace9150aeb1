"""The generator's side of weight sync.

A pull runs on the thread of its `Queue`. It reserves a version, closes the `Gate` so that nothing computes with the
weights, looks up their memory anew, and has the engine write there. Last, it makes the module take the new values in.

The gate counts as mixed from just before the first byte is written until that last step has ended. So whatever stops a
pull, the weights hold one version, or calls of the model raise `MixedError`.
"""

import contextlib
import os
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .. import _native, _pins
from .._native import Future
from ..errors import ForkError, MeshError, MixedError, StoreError
from . import _owners, _values
from ._client import client
from ._gate import Gate, Hold
from ._pulls import DEFAULT_TIMEOUT, Paused, Pull, PullFuture, Queue
from ._version_check import VersionCheck, version_range
from ._weights import State, Weights

_FOR_EVER = 1e9


@dataclass(frozen=True, kw_only=True)
class Pulled:
    """How a pull went."""

    version: int
    bytes: int
    relayed_bytes: int
    is_delta: bool
    retries: int
    transports: list[str]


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
        self._gate = Gate()
        self._queue = Queue()
        self._release_hook: _pins.ReleaseHook | None = None
        self._version_check = VersionCheck(weights, _weakly(self._held_version))

        # A subscriber that is dropped leaves nothing on the model.
        for clear in self._gate.clear, self._version_check.remove:
            weakref.finalize(self, clear).atexit = False

    def pull(self, version: int | None = None, *, timeout: float | None = None) -> Future[int]:
        """Takes the latest version, or waits for this one. Any error but `MixedError` leaves the weights unchanged."""
        return self._start(False, version, timeout)

    def pull_next(self, *, timeout: float | None = None) -> Future[int]:
        """Waits for a later version than the last that it pulled, and takes the latest."""
        return self._start(True, None, timeout)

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

        self._let_go()
        self._native.close()
        self._gate.clear()
        self._version_check.remove()

    def _held_version(self) -> int | None:
        return self.version

    def _start(self, next: bool, version: int | None, timeout: float | None) -> Future[int]:
        if self._pid != os.getpid():
            raise ForkError("this process is a fork, and can't use its parent's subscriber; pull in the parent")
        self._native.check_pull(next, version, timeout)

        # The current GPU is the calling thread's, and the pull runs on another.
        torch = sys.modules.get("torch")
        device = torch.cuda.current_device() if torch and torch.cuda.is_initialized() else None
        limit = DEFAULT_TIMEOUT if timeout is None else min(timeout, _FOR_EVER)

        pull = Pull(lambda pull: self._run(pull, next, version, device), self._version_check.install, limit)
        future = PullFuture(pull, self._queue, self._gate, lambda: self._native.available(next, version, _FOR_EVER))

        # The ranks of a sharded module must all write between the same two forward passes, so theirs start at a wait.
        if not self._weights.process_groups():
            self._queue.resume(pull)
        return future._then(_forget_casts)

    def _run(self, pull: Pull, next: bool, version: int | None, device: int | None) -> int:
        def check(waiting_for: str) -> None:
            self._queue.expire()
            pull.check(waiting_for)

        if device is not None:
            sys.modules["torch"].cuda.set_device(device)

        if self._weights.is_state_dict_collective():
            reserved = self._reserve_together(pull, next, version)
        else:
            reserved = self._reserve(pull, next, version)

        try:
            with self._gate.closed(self._weights.modules, check):
                self._queue.begin_writing(pull)
                return self._write(pull, reserved, self._weights.current_state())
        finally:
            reserved.give_up()

    def _reserve(self, pull: Pull, next: bool, version: int | None) -> _native.Reserved:
        reserved: _native.Reserved = self._queue.wait(pull, self._native.reserve(next, version, pull.time_left()))
        return reserved

    def _reserve_together(self, pull: Pull, next: bool, version: int | None) -> _native.Reserved:
        """No rank may go on to a collective unless all do, and with one version."""
        wanted = version
        while True:
            try:
                reserved = self._reserve(pull, next, wanted)
            except (MeshError, ValueError):
                # The other ranks are waiting in this collective, and learn of the failure from it.
                version_range(self._weights, None)
                raise

            oldest, newest = version_range(self._weights, reserved.version())
            if oldest == newest:
                return reserved

            reserved.give_up()
            if oldest is None:
                raise StoreError("the pull has failed on another rank of this model; pull again on every rank")
            if version is not None:
                raise ValueError(f"the ranks of this model ask for versions from {oldest} to {newest}; name one")
            wanted = newest

    def _write(self, pull: Pull, reserved: _native.Reserved, state: State) -> int:
        state.synchronize()
        was_mixed = self._gate.is_mixed

        try:
            views = _values.views(state.tensors)
            _values.count_change(state.tensors.values())

            self._gate.is_mixed = True
            reading = reserved.read_into(views)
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


def _forget_casts(version: int) -> int:
    """Autocast keeps its casts of parameters until it is left. Some versions of torch keep them for each thread."""
    if torch := sys.modules.get("torch"):
        torch.clear_autocast_cache()
    return version


def subscriber(name: str, weights: Any, *, cast: bool = False, relay: bool | None = None) -> Future[Subscriber]:
    """Pulls of `name` will land in this module or state dict, which may be sharded in any way, or be only a part.

    `cast` lets float32, bfloat16 and float16 convert on arrival. `relay` says whether it reads from and serves
    subscribers that have the same tensors; by default it does if a publisher is on another host.
    """
    source = Weights(weights)

    def started(native: _native.Subscriber) -> Subscriber:
        _native.release_dropped()
        return Subscriber(native, source)

    store = client()
    views = _values.views(source.current_state().tensors)
    return _native.Subscriber.start(store, name, views, cast, relay)._then(started)
