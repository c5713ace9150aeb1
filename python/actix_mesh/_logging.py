"""Gives a spawned proc the log levels and formats of the process that spawns an actor on it.

A proc has only its output to write to. It does so through `logging.lastResort`, which serves until an actor adds a
handler, so an actor's own `basicConfig` still works.
"""

import contextlib
import functools
import logging
import pickle
import sys
from typing import NamedTuple

from . import _native


class Console(NamedTuple):
    """How a handler shows records."""

    level: int
    is_stdout: bool = False
    style: bytes = pickle.dumps((logging.Formatter(), []))
    """Its formatter and its filters. They are unpickled only when they are needed, since that can import a library."""


class Settings(NamedTuple):
    """A process's logging. Both dicts go by the logger's name, and the root's is empty."""

    levels: dict[str, int]
    consoles: dict[str, Console]
    disabled_up_to: int


_followed = Settings({}, {}, logging.NOTSET)
"""What the last spawn brought."""


def settings() -> Settings:
    """This process's. A spawned proc passes on the handlers that it follows, unless it has its own."""
    levels = {"": logging.root.level}
    consoles = dict(_followed.consoles)

    for name, logger in {"": logging.root, **logging.root.manager.loggerDict}.items():
        if not isinstance(logger, logging.Logger):
            continue
        if logger.level:
            levels[name] = logger.level

        handlers = [handler for handler in logger.handlers if not isinstance(handler, logging.NullHandler)]
        if handlers:
            # The first that writes to the terminal, or else the first of all.
            consoles[name] = _describe(max(handlers, key=_is_on_terminal))

    # Each proc has that level from its own ACTIX_MESH_LOG.
    if levels.get("actix_mesh") == _native.stderr_log_level():
        levels.pop("actix_mesh", None)

    return Settings(levels, consoles, logging.root.manager.disable)


def _is_on_terminal(handler: logging.Handler) -> bool:
    return getattr(handler, "stream", None) in (sys.stdout, sys.stderr)


def _describe(handler: logging.Handler) -> Console:
    from ._pickling import dumps

    style = b""
    with contextlib.suppress(Exception):
        style = dumps((handler.formatter or logging.Formatter(), handler.filters))
    return Console(handler.level, getattr(handler, "stream", None) is sys.stdout, style)


def follow(spawners: Settings) -> None:
    """Takes over what has changed since the last spawn, so that what an actor has set for itself stays."""
    global _followed

    for name, level in (dict.fromkeys(_followed.levels, logging.NOTSET) | spawners.levels).items():
        if _followed.levels.get(name) != level:
            logging.getLogger(name).setLevel(level)
    if spawners.disabled_up_to != _followed.disabled_up_to:
        logging.disable(spawners.disabled_up_to)

    is_first_spawn = not _followed.levels
    if is_first_spawn:
        logging.lastResort = _LastResort()
    _followed = spawners


def follows_a_handler(logger: str) -> bool:
    """Whether the spawner has a handler for that logger's records."""
    return _nearest_console(logger) is not None


def _nearest_console(logger: str) -> Console | None:
    while logger and logger not in _followed.consoles:
        logger = logger.rpartition(".")[0]
    return _followed.consoles.get(logger)


class _LastResort(logging.Handler):
    """Shows a record as the spawner's nearest handler would."""

    def emit(self, record: logging.LogRecord) -> None:
        console = _nearest_console(record.name) or Console(logging.WARNING)
        if record.levelno < console.level:
            return

        try:
            style = _load(console.style)
            if style.filter(record):
                (sys.stdout if console.is_stdout else sys.stderr).write(_format(record, style) + "\n")
        except Exception:
            self.handleError(record)


_BASIC = logging.Formatter(logging.BASIC_FORMAT)


@functools.lru_cache(maxsize=64)
def _load(pickled: bytes) -> logging.Handler:
    style = logging.Handler()
    try:
        style.formatter, style.filters = pickle.loads(pickled)
    except Exception:
        style.formatter = _BASIC
    return style


def _format(record: logging.LogRecord, style: logging.Handler) -> str:
    try:
        return style.format(record)
    except (AttributeError, KeyError, ValueError):  # The spawner's records have fields that this one lacks.
        return _BASIC.format(record)
