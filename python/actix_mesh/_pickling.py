"""Pickles what is more than plain data. Classes and functions go by value unless the receiver can import them.

Pickles that users have stored name `_cached` and `_keep_state`, and also `_script.restore` and `_tensors.rebuild`. So
those must keep their names and arguments.
"""

import io
import sys
import types
from functools import cached_property, lru_cache, partial
from os.path import realpath
from typing import Any

import cloudpickle

from . import _script, _tensors

_seen_modules = {"__main__"}


def _is_importable(package: str) -> bool:
    """False for a module that was loaded from a path of its own, as test modules can be."""
    for finder in sys.meta_path:
        spec = finder.find_spec(package, None) if hasattr(finder, "find_spec") else None
        if spec is None:
            continue

        loaded: str | None = getattr(sys.modules.get(package), "__file__", None)
        if not (spec.has_location and spec.origin and loaded):
            return True
        return realpath(spec.origin) == realpath(loaded)
    return False


def _send_by_value_unless_importable(name: str) -> None:
    module = sys.modules.get(name)
    is_source = str(getattr(module, "__file__", "")).endswith(".py")
    if is_source and not _is_importable(name.partition(".")[0]):
        cloudpickle.register_pickle_by_value(module)
    _seen_modules.add(name)


def _with_binding(value: Any, reduced: Any) -> Any:
    """Has the receiver bind a definition of the script. The sixth item of a reduction is what sets its state."""
    if not isinstance(reduced, tuple) or len(reduced) < 6:
        return reduced

    set_state = partial(_script.restore, reduced[5], value.__qualname__, _script.is_global(value))
    return (*reduced[:5], set_state)


def _with_file_name(code: types.CodeType, reduced: Any) -> Any:
    """From 3.1.3 cloudpickle leaves it out, and a traceback or a stack would then show no file and no source."""
    build, parts = reduced
    return build, tuple(code.co_filename if part == "<dynamic-code>" else part for part in parts)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def _keep_state(value: object, state: object) -> None:
    """The state setter of a cached function, which has no state to set."""


_CachedFunction: Any = type(lru_cache(len))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType):
            name = getattr(value, "__module__", None)
            if isinstance(name, str) and name not in _seen_modules:
                _send_by_value_unless_importable(name)
            if name == "__main__":
                return _with_binding(value, super().reducer_override(value))
        elif type(value) is _CachedFunction and value.__module__ == "__main__":
            # cloudpickle would send only its name. It arrives with an empty cache.
            recipe = (value.__wrapped__, value.cache_parameters())
            return _with_binding(value, (_cached, recipe, (), None, None, _keep_state))
        elif type(value) is types.CodeType:
            return _with_file_name(value, self.dispatch_table[types.CodeType](value))
        elif type(value) is cached_property:
            # Before Python 3.12 it holds a lock.
            return cached_property, (value.func,), {"attrname": value.attrname}
        elif _tensors.is_tensor(value):
            return _tensors.reduce(value)

        return super().reducer_override(value)


def dumps(value: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file, protocol=5).dump(value)
    return file.getvalue()
