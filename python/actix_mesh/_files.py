"""Keeps what is buffered in open files from being lost when an actor or a proc ends."""

import _io
import contextlib
import gc
from collections.abc import Iterator
from typing import Any


def _all() -> list[Any]:
    """Every file object. Asking an object for its class, as isinstance does, would wake lazy proxies."""
    return [file for file in gc.get_objects() if issubclass(type(file), _io._IOBase)]


@contextlib.contextmanager
def held() -> Iterator[None]:
    """The collector may close a raw file before the buffer on top of it. Files that outlive it close from the top."""
    files = _all()
    yield
    files.clear()


def flush_all() -> None:
    for file in _all():
        with contextlib.suppress(Exception):
            # A reader that waits for input holds the lock that a flush needs.
            if file.writable():
                file.flush()
