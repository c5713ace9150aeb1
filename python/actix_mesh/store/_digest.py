"""A number that equal values share in every process.

Their pickles don't: they vary with the order of sets and dicts, with which equal objects are identical, and with the
process that defined a class.
"""

import hashlib
import io
import pickle
import types
from collections import Counter, defaultdict
from typing import Any

from .._pickling import dumps
from .._tensors import is_tensor


class _Canonical(pickle.Pickler):
    """Writes a stable stand-in for each value whose pickle would vary. Its output is never unpickled."""

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType):
            return f"{value.__module__}.{value.__qualname__}"
        if type(value) in (set, frozenset):
            return ("set", *sorted(map(_canonical, value)))
        if type(value) in (dict, Counter, defaultdict):
            return ("dict", *sorted(map(_canonical, value.items())))
        if is_tensor(value):
            return ("tensor", dumps(value))
        return None


def _canonical(value: Any) -> bytes:
    file = io.BytesIO()
    pickler = _Canonical(file, protocol=5)
    pickler.fast = True  # With no memo, it doesn't matter which equal objects are identical.
    pickler.dump(value)
    return file.getvalue()


def digest(value: Any, pickled: bytes) -> int:
    try:
        data = _canonical(value)
    except (pickle.PicklingError, RecursionError, TypeError, ValueError):
        # It refers to itself, or only cloudpickle knows it.
        data = pickled
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "big")
