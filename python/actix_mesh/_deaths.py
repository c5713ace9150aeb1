"""Learns that procs have ended. One thread does that for the whole process, from the first watch on."""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from . import _native
from ._threads import start


class End(NamedTuple):
    """How a proc ended."""

    cause: str
    is_clean: bool
    exit_status: int | None
    signal: int | None


Watcher = Callable[[str, End], None]
"""It gets a proc's id, and must neither block nor raise."""


class _State:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        """All of supervision shares this lock. A finalizer may take it at any point, so two could deadlock."""
        self.ends: _native.Ends | None = None
        self.watchers: dict[str, set[Watcher]] = {}
        """By id. A key stays until its proc ends, since Rust goes on watching that."""
        self.is_exiting = False


state = _State()
os.register_at_fork(after_in_child=lambda: _State.__init__(state))


def end_of(proc: str) -> End | None:
    """None unless the proc is known to have ended."""
    end = _native.end_of(proc)
    return end and End(*end)


def watch(proc: str, watcher: Watcher) -> None:
    with state.lock:
        if state.ends is None:
            ends = _native.Ends()
            start("actix-mesh-deaths", partial(_tell, ends))
            # This runs before the exit handler that stops the proc, and with it any children that hang.
            atexit.register(setattr, state, "is_exiting", True)
            state.ends = ends

        if proc not in state.watchers:
            state.ends.watch(proc)
        state.watchers.setdefault(proc, set()).add(watcher)


def unwatch(proc: str, watcher: Watcher) -> None:
    with state.lock:
        state.watchers.get(proc, set()).discard(watcher)


def _tell(ends: _native.Ends) -> None:
    while True:
        try:
            _tell_one(*ends.next())
        except RuntimeError:
            # A watcher could start no thread. Later deaths must still be told.
            sys.excepthook(*sys.exc_info())


def _tell_one(proc: str, end: tuple[str, bool, int | None, int | None]) -> None:
    with state.lock:
        # After a Ctrl-C in `watch`, an end may come twice, or for no key.
        for watcher in state.watchers.pop(proc, ()):
            if not state.is_exiting:
                watcher(proc, End(*end))
