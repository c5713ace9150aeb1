"""The plain values of training state as JSON, so that reading them back runs no code.

What JSON has stands for itself. Anything else is an object with one entry, whose key names the type. Dicts are lists of
pairs, since their keys needn't be text.
"""

import argparse
import base64
import math
import pathlib
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from typing import Any

_SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_BASES: tuple[Any, ...] = (int, float, str, list, tuple)
"""The types whose subclasses may be saved as the type itself."""
_FACTORIES = {kind.__name__: kind for kind in (bool, int, float, str, list, tuple, set, dict)}
"""What a defaultdict may have as its default factory."""
_NOT_PLAIN = "OVT"
"""Numpy's kinds for objects, records and strings of any length."""


def encode(value: Any) -> Any:
    """A `TypeError` names the type that has no encoding."""
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}

    if kind is list:
        return [encode(item) for item in value]
    if kind in _SEQUENCES.values():
        return {kind.__name__: encode(list(value))}
    if isinstance(value, Mapping):
        return _encode_mapping(value)

    if kind in (bytes, bytearray):
        return {kind.__name__: base64.b64encode(value).decode()}
    if kind is complex:
        return {"complex": encode([value.real, value.imag])}
    if kind in (range, slice):
        return {kind.__name__: encode([value.start, value.stop, value.step])}
    if kind is deque:
        return {"deque": encode([list(value), value.maxlen])}
    if kind is argparse.Namespace:
        return {"Namespace": encode(vars(value))}
    if isinstance(value, pathlib.PurePath):
        return {"Path": str(value)}

    encoded = _encode_torch(value) or _encode_numpy(value)
    if encoded is not None:
        return encoded
    for base in _BASES:
        # A subclass that prints as its base adds nothing to it, unlike an enum or a named tuple.
        if isinstance(value, base) and kind.__repr__ is base.__repr__:
            return encode(base(value))
    raise TypeError(f"a {kind.__name__} is no plain value")


def _encode_mapping(value: Mapping[Any, Any]) -> Any:
    pairs = [encode(list(pair)) for pair in value.items()]
    for name, factory in _FACTORIES.items():
        if isinstance(value, defaultdict) and value.default_factory is factory:
            return {"defaultdict": [name, pairs]}

    kind = type(value).__name__ if type(value) in _MAPPINGS.values() else "dict"
    return {kind: pairs}


def _encode_torch(value: Any) -> Any:
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    if isinstance(value, torch.Size):
        return {"torch.Size": list(value)}
    if isinstance(value, torch.dtype):
        return {"torch.dtype": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"torch.device": str(value)}
    return None


def _encode_numpy(value: Any) -> Any:
    numpy = sys.modules.get("numpy")
    if numpy is None:
        return None
    if isinstance(value, numpy.dtype) and value.kind not in _NOT_PLAIN:
        return {"numpy.dtype": value.str}

    is_scalar = isinstance(value, numpy.generic)
    if (is_scalar or type(value) is numpy.ndarray) and value.dtype.kind not in _NOT_PLAIN:
        array = numpy.asarray(value)
        fields = encode([array.dtype.str, list(array.shape), array.tobytes()])
        return {"numpy.scalar" if is_scalar else "numpy.array": fields}
    return None


def decode(data: Any) -> Any:
    """What `encode` can't have given is a `ValueError`, a `TypeError` or a `KeyError`."""
    if isinstance(data, list):
        return [decode(item) for item in data]
    if not isinstance(data, dict):
        return data

    ((kind, encoded),) = data.items()
    body = decode(encoded)

    if kind in _SEQUENCES:
        return _SEQUENCES[kind](body)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(body))
    if kind.startswith("torch."):
        return _decode_torch(kind, body)
    if kind.startswith("numpy."):
        return _decode_numpy(kind, body)
    return _DECODERS[kind](body)


_DECODERS: dict[str, Any] = {
    "float": float,
    "bytes": base64.b64decode,
    "bytearray": lambda text: bytearray(base64.b64decode(text)),
    "complex": lambda parts: complex(*parts),
    "range": lambda parts: range(*parts),
    "slice": lambda parts: slice(*parts),
    "deque": lambda parts: deque(*parts),
    "defaultdict": lambda parts: defaultdict(_FACTORIES[parts[0]], parts[1]),
    "Namespace": lambda entries: argparse.Namespace(**entries),
    "Path": pathlib.Path,
}


def _decode_torch(kind: str, body: Any) -> Any:
    import torch

    if kind == "torch.dtype":
        dtypes = {name: dtype for name, dtype in vars(torch).items() if isinstance(dtype, torch.dtype)}
        return dtypes[body]
    return {"torch.Size": torch.Size, "torch.device": torch.device}[kind](body)


def _decode_numpy(kind: str, body: Any) -> Any:
    import numpy

    if kind == "numpy.dtype":
        return numpy.dtype(body)

    dtype, shape, data = body
    array = numpy.frombuffer(data, dtype).reshape(shape).copy()
    return {"numpy.array": array, "numpy.scalar": array[()]}[kind]
