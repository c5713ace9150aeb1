"""Channels: a port that any proc may send to, and the receiver in the process that opened it.

Invariants:

- A value leaves the receiver's queue only while someone waits for it, so a timeout or a cancellation loses none.
- A send's future ends once its value is within the first `ROOM` bytes of the queue. Senders that wait are so held back.
"""

from __future__ import annotations

import _pickle
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from . import _post
from ._native import Future, Promise
from ._post import Address, Letter
from ._raised import describe
from .errors import ActorError, DeadlineError, ForkError, PortClosedError

T = TypeVar("T")

if TYPE_CHECKING:
    import typing_extensions

    Value = typing_extensions.TypeVar("Value", default=Any)
else:
    Value = TypeVar("Value")

ROOM = 64 << 20
_OVERHEAD = 128
"""What a queued letter costs besides its own bytes."""


def read(letter: Letter) -> Any:
    if isinstance(letter, bytes):
        return _pickle.loads(letter)
    raise ActorError(*letter)


class Port(Generic[T]):
    """The sending end of a channel. It can be sent in messages, and one proc's values arrive in order."""

    def __init__(self, address: Address) -> None:
        self._address = address

    def send(self, value: T) -> Future[None]:
        """Sends the value now. The future ends once the receiver has it, and fails if the receiver is gone."""
        from ._pickling import dumps  # cloudpickle is slow to import.

        return self._send(dumps(value))

    def fail(self, error: BaseException) -> Future[None]:
        """Sends an exception in a value's place. The receiver gets it as an `ActorError`."""
        if not isinstance(error, BaseException):
            raise TypeError(f"fail takes an exception, not {error!r}")
        return self._send(describe("a port's sender", error))

    def _send(self, letter: Letter) -> Future[None]:
        return _post.post(self._address, letter)._then(check_accepted)

    def _share(self) -> Address:
        """Its address, for others to answer to."""
        return self._address

    def __reduce__(self) -> tuple[Any, ...]:
        return Port, (self._share(),)

    def __repr__(self) -> str:
        proc, number = self._address
        return f"Port({number} of {proc})"


def check_accepted(is_accepted: bool) -> None:
    if not is_accepted:
        raise PortClosedError("the port is closed: its receiver was closed or dropped, or its call has been answered")


class PortReceiver(Generic[T]):
    """The receiving end of a channel. Closing or dropping it closes the port."""

    def __init__(self, address: Address, queue: _Queue) -> None:
        self._queue = queue
        self._close = weakref.finalize(self, _close, address, queue)
        self._close.atexit = False

    def recv(self) -> Future[T]:
        """A future of the next value. It takes that only when you wait for it, so giving up on it loses nothing."""
        return _Receipt(self, Promise(detached=True))._then(read)

    def close(self) -> None:
        """Discards what is queued. Sends and receives then fail with `PortClosedError`."""
        self._close()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a PortReceiver stays in the process that opened it; send its Port")


class channel(tuple[Port[Value], PortReceiver[Value]]):
    """A port, which can be sent in messages, and the receiver of what is sent to it. `channel[int]()` types both."""

    __slots__ = ()

    def __new__(cls) -> channel[Value]:
        queue = _Queue()
        address = _post.open_address(queue.put)
        return super().__new__(cls, (Port(address), PortReceiver(address, queue)))


def _close(address: Address, queue: _Queue) -> None:
    # In a fork, the queue's lock may be held for ever.
    if queue.process == os.getpid():
        _post.close_address(address)
        queue.close()


def _cost(letter: Letter) -> int:
    parts = [letter] if isinstance(letter, bytes) else letter
    return _OVERHEAD + sum(len(part) for part in parts if isinstance(part, str | bytes))


class _Queue:
    def __init__(self) -> None:
        # The garbage collector may close the queue on a thread that is using it.
        self.lock = threading.RLock()
        self.process = os.getpid()
        self.is_closed = False
        self._accepted: deque[Letter] = deque()
        self._bytes = 0
        self._held: deque[tuple[Letter, Callable[[bool], object]]] = deque()
        """Letters that there is no room for yet, whose senders have not been told."""
        self._news: tuple[Promise, Future[None]] | None = None

    def put(self, letter: Letter, tell: Callable[[bool], object]) -> None:
        with self.lock:
            self._held.append((letter, tell))
            self._settle()

    def take(self) -> Letter | None:
        """The caller holds the lock."""
        if not self._accepted:
            return None

        letter = self._accepted.popleft()
        self._bytes -= _cost(letter)
        self._settle()
        return letter

    def news(self) -> Future[None]:
        """Ends when it is worth taking again. The caller holds the lock."""
        if self._news is None:
            promise = Promise()
            self._news = promise, Future(promise)
        return self._news[1]

    def announce(self) -> None:
        news, self._news = self._news, None
        if news:
            news[0].succeed(None)

    def close(self) -> None:
        with self.lock:
            self.is_closed = True
            self._accepted.clear()
            self._settle()

    def _settle(self) -> None:
        """Answers the senders that need not wait any longer."""
        while self._held and (self.is_closed or self._bytes < ROOM):
            letter, tell = self._held.popleft()
            if not self.is_closed:
                self._accepted.append(letter)
                self._bytes += _cost(letter)
            tell(not self.is_closed)

        if self._accepted or self.is_closed:
            self.announce()


class _Receipt(Future):  # type: ignore[type-arg]
    """The future of `recv`. Each wait first tries to take a letter for its promise."""

    def __new__(cls, _receiver: PortReceiver[Any], promise: Promise) -> _Receipt:
        return super().__new__(cls, promise)

    def __init__(self, receiver: PortReceiver[Any], promise: Promise) -> None:
        self._queue = receiver._queue
        self._pending: tuple[Promise, PortReceiver[Any]] | None = promise, receiver
        """Until it is settled. It keeps the receiver open."""

    def _take(self) -> Future[None] | None:
        """None if the promise is settled, and otherwise what to wait for before the next try."""
        if self._queue.process != os.getpid():
            raise ForkError("this process is a fork, and a receiver doesn't survive fork; open a new channel here")

        with self._queue.lock:
            if self._pending is None:
                return None

            promise, _ = self._pending
            if (letter := self._queue.take()) is not None:
                promise.succeed(letter)
            elif self._queue.is_closed:
                promise.fail(PortClosedError("the receiver is closed"), "the receiver is closed")
            else:
                return self._queue.news()

            self._pending = None
            return None

    def get(self, timeout: float | None = None) -> Any:
        start = time.monotonic()
        left = timeout
        while (news := self._take()) is not None:
            try:
                news.get(left)
            except DeadlineError:
                raise DeadlineError(f"nothing came to the port within {timeout} s") from None
            left = None if timeout is None else max(0, timeout - (time.monotonic() - start))
        return super().get()

    def done(self) -> bool:
        return self._take() is None

    def cancel(self) -> bool:
        with self._queue.lock:
            if self._pending is None:
                return False

            super().cancel()
            self._pending = None
            self._queue.announce()
        return True

    def __await__(self) -> Generator[Any, None, Any]:
        return self  # type: ignore[return-value]

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, _value: Any) -> Any:
        while (news := self._take()) is not None:
            try:
                return news.send(None)
            except StopIteration:
                continue

        # It must not yield from here on: a cancellation would lose the value.
        raise StopIteration(super().get())

    def throw(self, error: Any, *_legacy: Any) -> Any:
        self.cancel()
        raise error
