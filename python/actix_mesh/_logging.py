"""Gives a spawned proc the log levels and formats of the process that spawns an actor on it.

A proc has only its output to write to. It does so through `logging.lastResort`, which serves until an actor adds a
handler, so an actor's own `basicConfig` still works.
"""

import logging
import sys
from typing import Literal, NamedTuple


class Console(NamedTuple):
    """How a handler shows records."""

    level: int
    is_stdout: bool = False
    format: str | None = None
    date_format: str | None = None
    style: Literal["%", "{", "$"] = "%"


class Settings(NamedTuple):
    levels: dict[str, int]
    consoles: dict[str, Console]
    disabled_up_to: int


_followed = Settings({}, {}, logging.NOTSET)


def settings() -> Settings:
    levels, consoles = {"": logging.root.level}, dict(_followed.consoles)
    for name, logger in {"": logging.root, **logging.root.manager.loggerDict}.items():
        if not isinstance(logger, logging.Logger):
            continue
        if logger.level:
            levels[name] = logger.level
        if handlers := [handler for handler in logger.handlers if not isinstance(handler, logging.NullHandler)]:
            consoles[name] = _describe(max(handlers, key=_is_on_terminal))
    return Settings(levels, consoles, logging.root.manager.disable)


def _is_on_terminal(handler: logging.Handler) -> bool:
    return getattr(handler, "stream", None) in (sys.stdout, sys.stderr)


def _describe(handler: logging.Handler) -> Console:
    plain = Console(handler.level, getattr(handler, "stream", None) is sys.stdout)
    formatter = handler.formatter
    if formatter is None:
        return plain
    if type(formatter) is not logging.Formatter:
        return plain._replace(format=logging.BASIC_FORMAT)
    described = plain._replace(format=formatter._fmt, date_format=formatter.datefmt)
    if isinstance(formatter._style, logging.StrFormatStyle):
        return described._replace(style="{")
    if isinstance(formatter._style, logging.StringTemplateStyle):
        return described._replace(style="$")
    return described


def follow(spawners: Settings) -> None:
    """Takes over what has changed since the last spawn, so that what an actor has set for itself stays."""
    global _followed
    for name, level in spawners.levels.items():
        if _followed.levels.get(name) != level:
            logging.getLogger(name).setLevel(level)
    if spawners.disabled_up_to != _followed.disabled_up_to:
        logging.disable(spawners.disabled_up_to)
    if not _followed.levels:
        logging.lastResort = _LastResort()
    _followed = spawners


class _LastResort(logging.Handler):
    """Shows a record as the spawner's nearest handler would."""

    def emit(self, record: logging.LogRecord) -> None:
        name = record.name
        while name and name not in _followed.consoles:
            name = name.rpartition(".")[0]
        console = _followed.consoles.get(name, Console(logging.WARNING))
        if record.levelno < console.level:
            return
        try:
            (sys.stdout if console.is_stdout else sys.stderr).write(_format(record, console) + "\n")
        except Exception:
            self.handleError(record)


def _format(record: logging.LogRecord, console: Console) -> str:
    try:
        return logging.Formatter(console.format, console.date_format, console.style).format(record)
    except ValueError:  # A filter of the spawner's adds fields that this record lacks.
        return logging.Formatter(logging.BASIC_FORMAT).format(record)
