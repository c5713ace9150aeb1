"""Hands the records that Rust's threads have queued to `logging`, and names the actor on every record.

One thread takes them as they come. A future that ends takes those that still wait, so an operation's records come
before its result. Whoever takes records holds `_taking`, which keeps their order.
"""

import atexit
import contextlib
import functools
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from . import _context, _logging, _native

PATIENCE = 1.0
"""Seconds that a thread waits for another that is in a handler, which may be waiting for this one."""

package = logging.getLogger("actix_mesh")

_taking = threading.Lock()
_taker: int | None = None
"""The thread that holds `_taking`."""
_is_stuck = False
"""That thread has outlasted another's patience."""
_taken = 0
"""How many records have been."""
_forwarders: dict[int, threading.Thread] = {}
"""By process."""


def install() -> None:
    """What importing the package does to `logging`. It starts no thread, and adds no handler."""
    make_record = logging.Logger.makeRecord

    # A record factory would come before `extra`, which may then not have these names, and a program may replace it.
    @functools.wraps(make_record)
    def with_actor(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        scope = _context.current.get()
        if not hasattr(record, "actorName"):
            record.actorName = scope.name
        if not hasattr(record, "actorRank"):
            record.actorRank = None if scope.name is None else scope.point.rank
        return record

    logging.Logger.makeRecord = with_actor  # type: ignore[method-assign]
    vars(package)["_cache"] = _LevelCache()
    _report_levels()
    atexit.register(close)


class _LevelCache(dict[int, bool]):
    """`logging` has no hook for a change of levels, but it clears each logger's cache at every one."""

    def clear(self) -> None:
        super().clear()
        _report_levels()


def _report_levels() -> None:
    least = logging.root.manager.disable + 1
    _native.set_log_levels([min(max(_level_of(name), least), sys.maxsize) for name in _native.LOGGERS])


def _level_of(name: str) -> int:
    """It makes no logger, since `dictConfig` and `fileConfig` by default disable those that exist."""
    logger = logging.root.manager.loggerDict.get(name)
    return (logger if isinstance(logger, logging.Logger) else package).getEffectiveLevel()


def for_this_actor(target: Callable[[], None]) -> Callable[[], None]:
    """A new thread's target, whose records from Rust name the calling actor."""
    scope = _context.current.get()

    def run() -> None:
        if scope.name is not None:
            _native.log_for_actor(scope.name, scope.point.rank)
        target()

    return run


def forward() -> None:
    """Starts this process's thread, unless it has one."""
    thread = threading.Thread(target=_keep_taking, name="actix-mesh-logs", daemon=True)
    if _forwarders.setdefault(os.getpid(), thread) is not thread:
        return

    _native.open_records()
    level = _native.stderr_log_level()
    if level is not None and package.level == logging.NOTSET:
        package.setLevel(level)

    # From Python 3.12, an interpreter that is exiting starts no thread. Futures and `close` then take the records.
    with contextlib.suppress(RuntimeError):
        thread.start()


def _keep_taking() -> None:
    while _native.wait_for_records():
        with _taking:
            _take()


def flush() -> None:
    """Returns once the records that wait now have been handled, unless a handler is stuck or is the caller."""
    global _is_stuck
    if _taker != threading.get_ident() and not _take_within(0 if _is_stuck else PATIENCE):
        _is_stuck = True


def close() -> None:
    """Handles the last records. Later warnings go straight to stderr."""
    _native.close_records()

    taken_before = None
    while taken_before != _taken:
        taken_before = _taken
        if _take_within(PATIENCE):
            return

    # A handler is stuck, so stderr is the only way left.
    while record := _native.next_record():
        if record["level"] >= logging.WARNING and not record["is_on_stderr"]:
            _write(record)


def _take_within(seconds: float) -> bool:
    """False if another thread is still at it by then."""
    if not _taking.acquire(timeout=seconds):
        return False
    try:
        _take()
    finally:
        _taking.release()
    return True


def _take() -> None:
    global _taker, _is_stuck, _taken
    _taker = threading.get_ident()
    try:
        waiting, dropped = _native.waiting_records()
        for _ in range(waiting + 1):
            if (record := _native.next_record()) is None:
                break

            _taken += 1
            try:
                _handle(record)
            except Exception:  # A filter's or a factory's. Handlers deal with their own.
                _write(record)

        if dropped:
            package.warning("%d log records found no room in the queue; any warnings went to stderr", dropped)
    finally:
        _taker = None
        _is_stuck = False


def _handle(native: dict[str, Any]) -> None:
    logger = logging.getLogger(native["logger"])
    if not logger.isEnabledFor(native["level"]):
        return
    record = _to_python(logger, native)

    if native["is_on_stderr"]:
        if logger.filter(record):
            for handler in _handlers_off_stderr(logger):
                if record.levelno >= handler.level:
                    handler.handle(record)
    elif logger.hasHandlers() or _logging.follows_a_handler(logger.name):
        logger.handle(record)
    elif record.levelno >= logging.WARNING and logger.filter(record):
        _write(native)


def _to_python(logger: logging.Logger, native: dict[str, Any]) -> logging.LogRecord:
    record = logger.makeRecord(logger.name, native["level"], native["file"], native["line"], native["text"], (), None)
    record.actorName, record.actorRank = native["actor"] or (None, None)
    if record.levelno < logging.DEBUG:
        record.levelname = "TRACE"

    # It has the time of the event, and not that of its turn.
    record.relativeCreated -= (record.created - native["created"]) * 1000
    record.created = native["created"]
    record.msecs = record.created % 1 * 1000 // 1

    for name, value in native["fields"]:
        if not hasattr(record, name):
            setattr(record, name, value)
    return record


def _handlers_off_stderr(logger: logging.Logger | None) -> Iterator[logging.Handler]:
    while logger:
        for handler in logger.handlers:
            if getattr(handler, "stream", handler) not in (sys.stderr, sys.__stderr__):
                yield handler
        logger = logger.parent if logger.propagate else None


def _write(native: dict[str, Any]) -> None:
    """Shows a record as Rust does. There may be no stderr."""
    with contextlib.suppress(Exception):
        sys.stderr.write(f"{native['heading']}{native['text']}\n")
        sys.stderr.flush()


def _forget_other_threads() -> None:
    global _taking, _taker, _is_stuck
    _taking = threading.Lock()
    _taker = None
    _is_stuck = False
    _forwarders.clear()


os.register_at_fork(after_in_child=_forget_other_threads)
