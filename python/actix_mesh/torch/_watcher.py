"""The threads that complete torch's futures.

A future's callbacks run on the thread that completes it, and may block. So one group's futures must not queue behind
another's, and yet an idle group must cost no thread. A group therefore borrows a thread from a pool for as long as it
has futures pending, and completes them there in order.

Torch crashes if such a thread outlives the interpreter. So when a group ends, it joins its own threads, the pool's idle
ones, and those that the pool had no room for.
"""

import contextlib
import os
import queue
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ._work import Work


class _Worker:
    """A thread that runs jobs in order, until it is given None."""

    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._serve, name="actix-mesh-works", daemon=True)
        self.thread.start()

    def _serve(self) -> None:
        while job := self.jobs.get():
            job()
            del job  # It holds tensors.


_lock = threading.Lock()
"""It guards the pool, and every watcher's state."""
_idle: list[_Worker] = []
_MOST_IDLE = 8
_dismissed: list[threading.Thread] = []
"""Threads that have been told to end, and may not have yet."""


def _borrow() -> _Worker | None:
    """None if no thread can be started, as at a limit, or in an exit handler of Python 3.12."""
    try:
        return _idle.pop() if _idle else _Worker()
    except RuntimeError:
        return None


def _give_back(worker: _Worker) -> None:
    if len(_idle) < _MOST_IDLE:
        _idle.append(worker)
        return

    worker.jobs.put(None)
    _dismissed[:] = [thread for thread in _dismissed if thread.is_alive()] + [worker.thread]


def _complete(work: Work, ended: "torch.futures.Future[Any]") -> None:
    with contextlib.suppress(Exception):
        work.wait()
    ended.set_result(None)


class Watcher:
    """Completes one group's futures once their ops have ended."""

    def __init__(self) -> None:
        self._worker: _Worker | None = None
        """The borrowed thread. There is one exactly while collectives' futures are pending."""
        self._pending = 0
        self._lone_threads: list[threading.Thread] = []
        self._is_stopped = False
        self._pid = os.getpid()

    def alone(self, work: Work, ended: "torch.futures.Future[Any]") -> None:
        """For sends and receives, which end in any order, and so have a thread each."""
        thread = threading.Thread(target=_complete, args=(work, ended), name="actix-mesh-work", daemon=True)
        with _lock:
            thread.start()
            self._lone_threads = [other for other in self._lone_threads if other.is_alive()] + [thread]

    def in_order(self, work: Work, ended: "torch.futures.Future[Any]") -> None:
        """For collectives, which end in the order of their calls."""
        with _lock:
            if self._can_queue() and (worker := self._worker or _borrow()):
                self._worker = worker
                self._pending += 1
                worker.jobs.put(partial(self._run, work, ended))
                return

        _complete(work, ended)

    def _can_queue(self) -> bool:
        if self._is_stopped or self._pid != os.getpid():
            return False
        # A future's callback may wait for a further collective, as DDP's hooks do: it can't queue behind itself.
        return self._worker is None or self._worker.thread is not threading.current_thread()

    def _run(self, work: Work, ended: "torch.futures.Future[Any]") -> None:
        _complete(work, ended)

        with _lock:
            self._pending -= 1
            if self._worker is not None and not self._pending:
                _give_back(self._worker)
                self._worker = None

    def stop(self) -> None:
        """Waits for the pending futures, whose ops must have been made to end."""
        with _lock:
            self._is_stopped = True
            workers = _idle.copy()
            _idle.clear()
            dismissed = _dismissed.copy()
            if self._worker is not None:
                workers.append(self._worker)
                self._worker = None

        for worker in workers:
            worker.jobs.put(None)
        for thread in self._lone_threads + dismissed + [worker.thread for worker in workers]:
            if thread is not threading.current_thread():
                thread.join()


def _reset_in_fork() -> None:
    global _lock
    _lock = threading.Lock()
    _idle.clear()
    _dismissed.clear()


os.register_at_fork(after_in_child=_reset_in_fork)
