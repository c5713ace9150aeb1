"""Reads the frames of other threads. Their locals are off limits: before Python 3.13, reading those can crash."""

import gc
import inspect
import os
import sys
import threading
import types
from collections.abc import Iterator
from contextlib import contextmanager

Stack = list[types.FrameType]
"""The innermost frame comes first."""

_SUSPENDABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_lock = threading.Lock()
_has_paused_collections = False


def stack_from(frame: types.FrameType | None) -> Stack:
    stack = []
    while frame is not None:
        stack.append(frame)
        frame = frame.f_back
    return stack


def stacks() -> dict[int, Stack]:
    """Every thread's stack, by the thread's id."""
    with no_collections():
        for _ in range(3):
            found = {thread: stack_from(frame) for thread, frame in sys._current_frames().items()}

            # A generator that has yielded during the walk no longer leads to its caller.
            is_cut_short = any(stack[-1].f_code.co_flags & _SUSPENDABLE for stack in found.values())
            if not is_cut_short:
                break
        return found


@contextmanager
def no_collections() -> Iterator[None]:
    """Python 3.11 may collect in the middle of making another thread's frame object, and let that thread end it."""
    global _has_paused_collections
    with _lock:
        _has_paused_collections = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            _resume_collections()


def _resume_collections() -> None:
    global _has_paused_collections
    if _has_paused_collections:
        gc.enable()
        _has_paused_collections = False


def _unlock_in_fork() -> None:
    global _lock
    _lock = threading.Lock()
    _resume_collections()


os.register_at_fork(after_in_child=_unlock_in_fork)
