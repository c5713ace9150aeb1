"""Makes a spawned proc stand in for the script that started it, which it never runs.

The script's classes and functions arrive by value. Each is then bound in this proc's `__main__`, where plain `pickle`
looks for it. A class arrives as one object however often it is sent. A function arrives as a new copy each time, with
the globals that it had then; the latest has the name, and earlier ones stay picklable as `name@number`.
"""

import functools
import itertools
import os
import sys
import weakref
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

from . import _context

_numbers = itertools.count(1)
_earlier: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def is_global(value: Any) -> bool:
    """Whether the script has this definition under its own name, or had it."""
    name = value.__qualname__
    return vars(sys.modules["__main__"]).get(name) is value or _earlier.get(name) is value


def restore(set_state: Callable[[Any, Any], object], name: str, bind: bool, value: Any, state: object) -> None:
    """Finishes unpickling one of the script's definitions. cloudpickle leaves out where a class is nested."""
    set_state(value, state)
    name = name.partition("@")[0]
    if value.__qualname__ != name:
        value.__qualname__ = name
    if not (bind and _context.is_spawned):
        return

    main = vars(sys.modules["__main__"])
    previous: Any = main.get(name)
    main[name] = value

    is_earlier_copy = previous is not value and getattr(previous, "__qualname__", None) == name
    if is_earlier_copy and not isinstance(previous, type):
        previous.__qualname__ = f"{name}@{next(_numbers)}"
        _earlier[previous.__qualname__] = previous


def _find_earlier(alias: str) -> object:
    """The `__getattr__` of `__main__`, by which pickle finds `name@number`."""
    # A process that was forked before that copy came has the function as it was then, as a fork of the script would.
    found = _earlier.get(alias) or vars(sys.modules["__main__"]).get(alias.partition("@")[0])
    if found is None:
        raise AttributeError(f"the script's {alias!r} has not been sent to this proc; move it to a module")
    return found


def stand_in(name: str) -> None:
    """Given the script's `import_name`, `multiprocessing` imports that in its children, as under the script."""
    main = vars(sys.modules["__main__"])
    main["__getattr__"] = _find_earlier

    if os.path.isabs(name):
        main["__file__"] = name
    elif name:
        main["__spec__"] = ModuleSpec(name, None)


@functools.cache
def import_name() -> str:
    """The script's path, or its name after `python -m`. It is empty if importing it would run its main program."""
    main = vars(sys.modules["__main__"])
    path = main.get("__file__")
    is_safe_to_import = _context.is_spawned or (path and _has_guard(path))
    if not is_safe_to_import:
        return ""

    if spec := main.get("__spec__"):
        return str(spec.name)
    return os.path.abspath(path) if path else ""


def on_this_host(spawners: str) -> str:
    """The `import_name` of a script that may run elsewhere. A launcher's ranks can have it in different folders."""
    if not os.path.isabs(spawners) or os.path.exists(spawners):
        return spawners

    own = import_name()
    return own if os.path.basename(own) == os.path.basename(spawners) else ""


def _has_guard(path: str) -> bool:
    """Whether the script has `if __name__ == "__main__"` at its top level."""
    import ast

    try:
        with open(path, "rb") as file:
            statements = ast.parse(file.read()).body
    except (OSError, SyntaxError, ValueError):
        return False

    tests = {ast.unparse(statement.test) for statement in statements if isinstance(statement, ast.If)}
    return bool(tests & {"__name__ == '__main__'", "'__main__' == __name__"})
