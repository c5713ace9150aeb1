"""Pickles what is more than plain data. Classes and functions go by value unless the receiver can import them."""

import io
import sys
import types
from functools import cached_property, lru_cache, partial
from os.path import realpath
from typing import Any

import cloudpickle

from . import _script, _tensors

_judged_modules = {"__main__"}


def _is_importable(package: str) -> bool:
    """False for a module that was loaded from a path of its own, as test modules can be."""
    for finder in sys.meta_path:
        spec = finder.find_spec(package, None) if hasattr(finder, "find_spec") else None
        if spec is not None:
            loaded = getattr(sys.modules.get(package), "__file__", None)
            return not (spec.has_location and spec.origin and loaded) or realpath(spec.origin) == realpath(loaded)
    return False


def _judge(name: str) -> None:
    module = sys.modules.get(name)
    is_source = str(getattr(module, "__file__", "")).endswith(".py")
    if is_source and not _is_importable(name.partition(".")[0]):
        cloudpickle.register_pickle_by_value(module)
    _judged_modules.add(name)


def _to_be_bound(value: Any, reduced: Any) -> Any:
    """Has the receiver bind a definition of the script. The sixth item of a reduction is what sets its state."""
    if not isinstance(reduced, tuple) or len(reduced) < 6:
        return reduced
    return (*reduced[:5], partial(_script.restore, reduced[5], value.__qualname__, _script.is_global(value)))


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def _keep_state(value: object, state: object) -> None:
    pass


_CachedFunction: Any = type(lru_cache(len))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType):
            name = getattr(value, "__module__", None)
            if isinstance(name, str) and name not in _judged_modules:
                _judge(name)
            if name == "__main__":
                return _to_be_bound(value, super().reducer_override(value))
        elif type(value) is _CachedFunction and value.__module__ == "__main__":
            # cloudpickle would send only its name. It arrives with an empty cache.
            recipe = (value.__wrapped__, value.cache_parameters())
            return _to_be_bound(value, (_cached, recipe, (), None, None, _keep_state))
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
