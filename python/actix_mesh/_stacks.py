"""Describes where every thread and every asyncio task is, for `status`. Rust calls it on a thread of its own."""

import gc
import linecache
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from . import _frames

MAX_FRAMES = 200
"""Of a deeper stack, the most recent calls are given."""

Place = tuple[str, int, str]
"""A file, a line in it, and a function's name."""
Described = tuple[int, str, int, list[tuple[str, int, str, str]]]
"""A thread's id and name, the number of its tasks with this stack or 0 for its own, and each place with its source."""


def describe() -> list[Described]:
    stacks = _frames.stacks()
    del stacks[threading.get_ident()]
    found = [(thread, 0, _places(reversed(stack))) for thread, stack in stacks.items()]
    del stacks

    found += [(thread, count, places) for (thread, places), count in Counter(_waiting_tasks()).items()]
    names = {thread.ident: thread.name for thread in threading.enumerate()}

    # The main thread comes first, and each thread's tasks follow it.
    main = threading.main_thread().ident
    found.sort(key=lambda one: (one[0] != main, names.get(one[0], ""), one[0], one[1] > 0))
    return [
        (thread, _text(names.get(thread, f"{thread:#x}")), tasks, [_with_source(*place) for place in places])
        for thread, tasks, places in found
    ]


def _places(frames: Iterable[FrameType]) -> tuple[Place, ...]:
    places = [(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name) for frame in frames]
    return tuple(places[-MAX_FRAMES:])


def _with_source(file: str, line: int, function: str) -> tuple[str, int, str, str]:
    return _text(file), max(line, 0), _text(function), _text(linecache.getline(file, line).strip())


def _text(text: str) -> str:
    """Escapes lone surrogates, which Rust's strings can't hold."""
    return text.encode(errors="backslashreplace").decode()


def _waiting_tasks() -> Iterator[tuple[int, tuple[Place, ...]]]:
    """Each one's thread, or 0 if its loop doesn't tell, and its stack. A task that runs is in its thread's stack."""
    if "asyncio" not in sys.modules:
        return
    import asyncio

    for loop in _loops():
        for task in asyncio.all_tasks(loop):
            coroutine = task.get_coro()
            if not getattr(coroutine, "cr_running", False):
                with _frames.no_collections():
                    places = _places(_awaited_frames(coroutine))
                yield getattr(loop, "_thread_id", None) or 0, places


def _awaited_frames(awaited: object) -> Iterator[FrameType]:
    """A task's own `get_stack` gives only the outermost."""
    while frame := getattr(awaited, "cr_frame", None) or getattr(awaited, "gi_frame", None):
        yield frame
        awaited = getattr(awaited, "cr_await", None) or getattr(awaited, "gi_yieldfrom", None)


def _loops() -> set[Any]:
    """asyncio lists the tasks of a loop, but not the loops."""
    import asyncio

    if sys.version_info >= (3, 14):
        # Each object refers to its class.
        kinds: list[type] = [asyncio.AbstractEventLoop]
        for kind in kinds:
            kinds += kind.__subclasses__()
        return {found for found in gc.get_referrers(*kinds) if type(found) in kinds}

    # Copying the weak set's own set can't be disturbed by a thread that adds a task.
    registry = vars(asyncio.tasks)["_scheduled_tasks" if sys.version_info >= (3, 12) else "_all_tasks"]
    tasks = [reference() for reference in registry.data.copy()]
    return {task.get_loop() for task in tasks if task is not None}
