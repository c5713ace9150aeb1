"""Runs one subscriber's pulls one at a time, on a thread that lasts only as long as there are any.

A pull first reserves its version, then waits until nothing uses the weights, and only then writes. Until it writes, a
wait that is given up pauses it. Once it writes, a wait lasts until its end, since half a version is of use to nobody.

Invariants:

- A pull is *wanted* from `resume` until `pause`. The thread runs the wanted pulls in the order in which they were made.
- `pause` and `begin_writing` take one lock, and each fails after the other. So a caller whose wait has ended early
  knows that the weights stay as they are.
- A paused pull starts again from its beginning, but keeps its deadline.
"""

import contextlib
import itertools
import math
import threading
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any

from .. import _native, _records
from .._native import Future
from ..errors import DeadlineError
from ._gate import Gate

DEFAULT_TIMEOUT = 300.0
_HEAD_START = 1.0
"""Seconds that a paused pull gets to begin writing once its version is there, however short the next wait is."""

_EXPIRY_CHECK = 0.05
"""Seconds between two looks at the deadlines of the pulls that are queued."""

_numbers = itertools.count()


@dataclass(eq=False)
class Pull:
    """One pull's state, which its future and the queue share."""

    run: Callable[["Pull"], int]
    """Does the work. It blocks only in `Queue.wait` and in the gate, and calls `begin_writing` before it writes."""
    on_resume: Callable[[], None]
    """Runs on the thread that starts it, or waits for it again."""
    timeout: float
    promise: _native.Promise = field(default_factory=_native.Promise)
    number: int = field(default_factory=lambda: next(_numbers))
    began: float = field(default_factory=time.monotonic)

    waiters: int = 0
    """The threads that are blocked on it."""
    is_awaited: bool = False
    """An asyncio task is waiting for it."""

    is_wanted: bool = False
    is_cancelled: bool = False
    is_writing: bool = False
    is_last_try: bool = False
    """Somebody has tried to pause it while it was writing, and is waiting for it to end."""
    has_ended: bool = False
    step: Future[Any] | None = None
    """What its thread is blocked on."""

    def time_left(self) -> float:
        """In seconds, rounded up to whole milliseconds."""
        left = self.began + self.timeout - time.monotonic()
        return max(0, math.ceil(left * 1000) / 1000)

    def check(self, waiting_for: str) -> None:
        """Raises if the pull must not go on."""
        if not self.is_wanted:
            raise Paused
        if not self.time_left():
            raise self.missed(waiting_for)

    def missed(self, waiting_for: str) -> DeadlineError:
        return DeadlineError(f"the deadline of {self.timeout:g}s passed while waiting for {waiting_for}")


class Paused(Exception):
    """Nobody wants the pull to go on for now."""


def ends_within(step: Future[Any], seconds: float) -> bool:
    with contextlib.suppress(Exception):
        step.get(seconds)
    return step.done()


class Queue:
    """One subscriber's wanted pulls, and the thread that runs them."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._wanted: list[Pull] = []
        self._current: Pull | None = None
        self._thread: threading.Thread | None = None

    def resume(self, pull: Pull) -> None:
        """Queues a new or a paused pull."""
        with self._lock:
            if pull.is_wanted or pull.is_cancelled or pull.has_ended:
                return

            pull.on_resume()
            pull.is_wanted = True
            self._wanted.append(pull)

            if self._thread is None:
                serve = _records.for_this_actor(self._serve)
                self._thread = threading.Thread(target=serve, name="actix-mesh-pull", daemon=True)
                self._thread.start()

    def pause(self, pull: Pull) -> bool:
        """False if it is too late."""
        with self._lock:
            if pull.is_writing or pull.has_ended:
                pull.is_last_try = True
                return False

            pull.is_wanted = False
            if pull in self._wanted:
                self._wanted.remove(pull)
            if pull.step is not None:
                pull.step.cancel()
            return True

    def cancel(self, pull: Pull) -> None:
        """A pull that has begun to write runs to its end first."""
        with self._lock:
            pull.is_cancelled = True
            if self.pause(pull):
                self._end(pull, ValueError("it has been closed"))

    def break_off(self, pull: Pull) -> None:
        """Stops a pull that is writing, which leaves the weights mixed."""
        with self._lock:
            if pull.step is not None:
                pull.step.cancel()

    def close(self) -> None:
        """Ends the pulls that have not begun to write, and waits for the one that has."""
        with self._lock:
            thread = self._thread
            for pull in [*self._wanted, self._current]:
                if pull is not None:
                    self.cancel(pull)

        if thread is not None and thread is not threading.current_thread():
            thread.join()

    def wait(self, pull: Pull, step: Future[Any]) -> Any:
        """Blocks the queue's thread for a step's result, in such a way that a pause can cancel the step."""
        with self._lock:
            pull.step = step
            if not pull.is_wanted:
                step.cancel()

        try:
            while not ends_within(step, _EXPIRY_CHECK):
                self.expire()
            return step.get()
        except Exception:
            raise
        except BaseException:
            # No signal reaches this thread, so the step was cancelled.
            raise Paused from None
        finally:
            pull.step = None

    def wait_beside(self, pull: Pull, other: Future[Any], waiting_for: str) -> None:
        """Blocks the queue's thread until somebody else's future has ended in any way. A pause leaves it running."""
        while not other.done():
            self.expire()
            pull.check(waiting_for)
            with contextlib.suppress(BaseException):
                other.get(_EXPIRY_CHECK)

    def expire(self) -> None:
        """Ends the pulls whose deadlines have passed while they were queued."""
        with self._lock:
            for pull in [pull for pull in self._wanted if not pull.time_left()]:
                self._end(pull, pull.missed("this subscriber's earlier pull to end"))

    def begin_writing(self, pull: Pull) -> None:
        with self._lock:
            pull.check("its turn")
            pull.is_writing = True

    def start_over(self, pull: Pull) -> bool:
        """Lets a pull whose write has broken off be paused again. False if it must end instead."""
        with self._lock:
            if pull.is_last_try or not pull.time_left():
                return False
            pull.is_writing = False
            return True

    def _serve(self) -> None:
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        """False if no pull is wanted. Its locals end with it, so that the thread keeps no pull that has ended."""
        with self._lock:
            pull = min(self._wanted, key=lambda pull: pull.number, default=None)
            self._current = pull
            if pull is None:
                self._thread = None
                return False
            self._wanted.remove(pull)

        try:
            outcome: int | BaseException = pull.run(pull)
        except Paused:
            return True
        except BaseException as error:
            outcome = error

        self._end(pull, outcome)
        return True

    def _end(self, pull: Pull, outcome: int | BaseException) -> None:
        with self._lock:
            pull.has_ended = True
            if pull in self._wanted:
                self._wanted.remove(pull)

        if isinstance(outcome, BaseException):
            pull.promise.fail(outcome, str(outcome))
        else:
            pull.promise.succeed(outcome)


class PullFuture(Future):  # type: ignore[type-arg]
    """The future of a pull. It writes nothing after a wait has timed out or been interrupted, until the next wait."""

    def __new__(cls, pull: Pull, *_: object) -> "PullFuture":
        return super().__new__(cls, pull.promise)

    def __init__(self, pull: Pull, queue: Queue, gate: Gate, watch: Callable[[], Future[int]]) -> None:
        self._pull = pull
        self._queue = queue
        self._gate = gate
        self._watch = watch
        self._available: Future[int] | None = None
        """Set once it has been paused. It ends when there is a version to pull."""

    def get(self, timeout: float | None = None) -> Any:
        """Blocks for the version. If the pull is writing when the time is up, this waits for its end."""
        if super().done():
            return super().get()
        if self._gate.is_held_here():
            raise ValueError("a pull can't write while this thread is inside hold(); wait for it outside, or await it")

        has_version_waiting = self._available is not None and self._available.done()
        if has_version_waiting and timeout is not None and timeout >= 0:
            timeout = max(timeout, _HEAD_START)

        with self._gate.idle():
            self._pull.waiters += 1
            try:
                self._queue.resume(self._pull)
                return super().get(timeout)
            except BaseException as error:
                has_other_waiters = self._pull.waiters > 1 or self._pull.is_awaited
                if has_other_waiters or self._pause():
                    raise

                # It is too late to pause. A timeout then gives way to the pull's own result.
                self._wait_out_the_write()
                if not isinstance(error, DeadlineError):
                    raise
            finally:
                self._pull.waiters -= 1

        return super().get()

    def _pause(self) -> bool:
        if not self._queue.pause(self._pull):
            return False
        if self._available is None:
            with contextlib.suppress(ValueError):
                self._available = self._watch()
        return True

    def _wait_out_the_write(self) -> None:
        """Waits for the end, unless Ctrl-C comes, which then breaks the write off."""
        try:
            with contextlib.suppress(Exception):
                super().get()
        except BaseException:
            if not super().done():
                self._queue.break_off(self._pull)
                with contextlib.suppress(Exception):
                    super().get()
            raise

    def done(self) -> bool:
        """Looking starts a pull that has not begun, but resumes none that was paused."""
        if self._available is None:
            self._queue.resume(self._pull)
        return super().done()

    def cancel(self) -> bool:
        if not super().cancel():
            return False
        self._queue.cancel(self._pull)
        return True

    def __await__(self) -> Generator[Any, None, Any]:
        return self  # type: ignore[return-value]

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, _value: Any) -> Any:
        self._pull.is_awaited = True
        if not self._pull.is_wanted:
            self._queue.resume(self._pull)
        return super().send(_value)

    def throw(self, error: Any, *_legacy: Any) -> Any:
        import asyncio

        self._pull.is_awaited = False
        if isinstance(error, asyncio.CancelledError):
            self.cancel()
        else:
            self._pause()
        return super().throw(error, *_legacy)

    def __del__(self) -> None:
        if self._available is not None:
            with contextlib.suppress(Exception):
                self._available.cancel()
