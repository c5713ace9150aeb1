"""Makes a spawned proc stand in for the script that started it, which it never runs.

The script's classes and functions arrive by value. Each is then bound in this proc's `__main__`, where plain `pickle`
looks for it. A class arrives as one object however often it is sent. A function arrives as a new copy each time, with
the globals that it had then; the latest has the name, and earlier ones stay picklable as `name@number`.
"""

import functools
import itertools
import os
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from . import _context

_numbers = itertools.count(1)
_earlier: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def is_top_level(value: type | types.FunctionType) -> bool:
    """Whether it is defined at the top of the script."""
    return value.__module__ == "__main__" and _name_of(value).isidentifier()


def _name_of(value: type | types.FunctionType) -> str:
    return value.__qualname__.partition("@")[0]


def restore(set_state: Callable[[Any, Any], object], value: Any, state: object) -> None:
    """Finishes unpickling one of the script's definitions."""
    set_state(value, state)
    if not is_top_level(value):
        return
    name = _name_of(value)
    if isinstance(value, types.FunctionType):
        value.__qualname__ = name
    if not _context.is_spawned:
        return

    main = vars(sys.modules["__main__"])
    previous, main[name] = main.get(name), value
    if isinstance(previous, types.FunctionType) and previous is not value and is_top_level(previous):
        previous.__qualname__ = f"{name}@{next(_numbers)}"
        _earlier[previous.__qualname__] = previous


def _find_earlier(alias: str) -> object:
    # A process that was forked before that copy came has the function as it was then, as a fork of the script would.
    found = _earlier.get(alias) or vars(sys.modules["__main__"]).get(alias.partition("@")[0])
    if found is None:
        raise AttributeError(f"the script's {alias!r} has not been sent to this proc; move it to a module")
    return found


def stand_in(path: str) -> None:
    """Prepares `__main__`. Given a path, `multiprocessing` imports that in its children, as under the script."""
    main = vars(sys.modules["__main__"])
    main["__getattr__"] = _find_earlier
    if path:
        main["__file__"] = path


@functools.cache
def importable_path() -> str:
    """The script's path, if importing it doesn't run its main program."""
    path = getattr(sys.modules["__main__"], "__file__", None)
    if not isinstance(path, str) or _context.is_spawned:
        return path or ""
    import ast

    try:
        with open(path, "rb") as file:
            statements = ast.parse(file.read()).body
    except (OSError, SyntaxError, ValueError):
        return ""
    tests = {ast.unparse(statement.test) for statement in statements if isinstance(statement, ast.If)}
    is_guarded = bool(tests & {"__name__ == '__main__'", "'__main__' == __name__"})
    # A package's main module can't be imported by its path.
    return os.path.abspath(path) if is_guarded and not sys.modules["__main__"].__package__ else ""
