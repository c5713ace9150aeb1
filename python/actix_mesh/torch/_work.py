"""An op in progress, as torch wants to see it."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import _native

CopyBack = list[tuple[torch.Tensor, torch.Tensor]]
"""Strided outputs, each with the contiguous tensor that stands in for it."""


class Work(dist.Work):  # type: ignore[misc, unused-ignore]
    """It has one native op, or for a coalesced call, those of all its parts."""

    def __init__(
        self,
        ops: Sequence[_native.Work],
        outputs: list[torch.Tensor],
        copy_back: CopyBack,
        watch: Callable[["Work", "torch.futures.Future[Any]"], None],
        parts: Sequence["Work"] = (),
    ) -> None:
        super().__init__()
        self.ops, self.outputs, self.copy_back = ops, outputs, copy_back
        self._watch, self._parts = watch, parts
        self._lock = threading.Lock()
        self._future: torch.futures.Future[Any] | None = None
        self._sender: int | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        """A timeout, unless it is zero, aborts the op when it passes."""
        self._await_ops(self.ops, timeout.total_seconds() if timeout else None)
        for part in self._parts:
            part.wait()
        if self.copy_back:
            with self._lock, torch.inference_mode():
                for output, stand_in in self.copy_back:
                    output.copy_(stand_in)
                self.copy_back = []
        return True

    def _await_ops(self, ops: Sequence[_native.Work], seconds: float | None) -> None:
        """All share one deadline, and all have ended before the first error is raised."""
        began = time.monotonic()
        for at, op in enumerate(ops):
            try:
                self._sender = op.wait(_left(seconds, began) if at else seconds)
            except Exception:
                for later in ops[at + 1 :]:
                    with contextlib.suppress(Exception):
                        later.wait(_left(seconds, began))
                raise

    def is_completed(self) -> bool:
        if not all(op.done() for op in self.ops):
            return False
        with contextlib.suppress(Exception):
            self.wait()
        return True

    def exception(self) -> Exception | None:
        try:
            if self.is_completed():
                self.wait()
        except Exception as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self.outputs

    def source_rank(self) -> int:
        self.wait()
        if self._sender is None:
            raise ValueError("only a receive has a source rank")
        return self._sender

    _source_rank = source_rank

    def get_future(self) -> "torch.futures.Future[Any]":
        with self._lock:
            if self._future is not None:
                return self._future
            ended: torch.futures.Future[Any] = torch.futures.Future()
            # Only an exception from a callback is an error to torch's C++ code; set_exception stores a value.
            self._future = future = ended.then(lambda _: self.result())
        self._watch(self, ended)
        return future


def _left(seconds: float | None, began: float) -> float | None:
    return None if seconds is None else max(began + seconds - time.monotonic(), 1e-6)


def _announce(work: Work, ended: "torch.futures.Future[Any]") -> None:
    with contextlib.suppress(Exception):
        work.wait()
    ended.set_result(None)


class Watcher:
    """The threads that complete one group's futures. Torch crashes if one outlives the interpreter."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[Work, torch.futures.Future[Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="actix-mesh-works", daemon=True)
        self._thread.start()
        self._threads = [self._thread]
        self._is_stopped = False
        self._lock = threading.Lock()

    def alone(self, work: Work, ended: "torch.futures.Future[Any]") -> None:
        """For sends and receives, which end in any order."""
        thread = threading.Thread(target=_announce, args=(work, ended), name="actix-mesh-work", daemon=True)
        with self._lock:
            thread.start()
            self._threads = [other for other in self._threads if other.is_alive()] + [thread]

    def in_order(self, work: Work, ended: "torch.futures.Future[Any]") -> None:
        """For collectives, which share one thread."""
        # A future's callback may wait for a further collective, as DDP's hooks do: it can't queue behind itself.
        if threading.current_thread() is not self._thread and self._thread.is_alive():
            with self._lock:
                if not self._is_stopped:
                    self._queue.put((work, ended))
                    return
        _announce(work, ended)

    def _serve(self) -> None:
        while watched := self._queue.get():
            _announce(*watched)
            del watched

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            self._queue.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()
