"""Carries what is sent to a port to the process that opened it.

A process that has opened a port runs one actor, the post office. It hands each *letter* to the *sink* that has the
port's number. Letters are calls of that actor, so those of one sender keep their order. A letter stays pickled until
its reader wants it, so no user's code runs on the office's thread.
"""

import _pickle
import functools
import itertools
import os
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from . import _native
from ._endpoints import endpoint
from ._marks import with_port
from ._raised import Description
from ._singles import actor_on, proc_with_id

Letter = bytes | Description
"""A pickled value, or an exception."""
Sink = Callable[[Letter, Callable[[bool], object]], None]
"""It takes a letter, and says through the function, now or later, whether that was accepted. It must not block."""
Address = tuple[str, int]
"""A proc's id, and a port's number there."""
Key = tuple[bytes, int | None]
"""A `send`, and the rank of one of its actors. Of two letters with the same key, only the first is delivered."""

_KEYS_KEPT = 1 << 14

_NAME = "$ports"
_numbers = itertools.count()
_sinks: dict[int, Sink] = {}
_lock = threading.Lock()
_starting: "_native.Future[Any] | None" = None


class _Office:
    def __init__(self) -> None:
        self._keys: OrderedDict[Key, None] = OrderedDict()

    def _is_repeat(self, key: Key) -> bool:
        """An actor may die just after it has answered, and its caller then reports that too."""
        if key in self._keys:
            return True

        self._keys[key] = None
        if len(self._keys) > _KEYS_KEPT:
            self._keys.popitem(last=False)
        return False

    @endpoint
    @with_port
    def deliver(self, receipt: Any, number: int, letter: Letter, key: Key | None) -> None:
        def tell(is_accepted: bool) -> None:
            receipt.answer(_pickle.dumps(is_accepted))

        sink = _sinks.get(number)
        if sink is None:
            tell(False)
        elif key and self._is_repeat(key):
            tell(True)
        else:
            sink(letter, tell)

    @endpoint
    def close_key(self, key: Key) -> None:
        self._is_repeat(key)


def open_address(sink: Sink, number: int | None = None) -> Address:
    """A port that others must find unaided has a `number` of its own choice, below 0."""
    global _starting
    with _lock:
        if _starting is None:
            _starting = proc_with_id(_native.own_proc_id())._spawn(_NAME, _Office, (), {})
    _starting.get()

    if number is None:
        number = next(_numbers)
    _sinks[number] = sink
    return _native.own_proc_id(), number


def close_address(address: Address) -> None:
    _sinks.pop(address[1], None)


def post(address: Address, letter: Letter, key: Key | None = None) -> _native.Future[bool]:
    """The future tells whether the letter was accepted."""
    proc, number = address
    accepted: _native.Future[bool] = _office_of(proc).deliver.call_one(number, letter, key)
    return accepted


def close_key(address: Address, key: Key) -> _native.Future[None]:
    """Has later letters with this key dropped. The future ends once this process's earlier letters have arrived."""
    closed: _native.Future[None] = _office_of(address[0]).close_key.call_one(key)
    return closed


@functools.lru_cache(maxsize=1024)
def _office_of(proc: str) -> Any:
    return actor_on(proc, _NAME, ["deliver", "close_key"])


def raising(error: Exception) -> Letter:
    """A letter whose reader raises `error` itself, and not an `ActorError`."""
    return _pickle.dumps(_Raising(error))


class _Raising:
    def __init__(self, error: Exception) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _raise, (self._error,)


def _raise(error: Exception) -> None:
    raise error


def _forget_in_fork() -> None:
    global _lock, _starting
    _lock = threading.Lock()
    _starting = None
    _sinks.clear()
    _office_of.cache_clear()


os.register_at_fork(after_in_child=_forget_in_fork)
