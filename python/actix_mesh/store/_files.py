"""State dicts as safetensors files. Nesting and plain values go in the header as literals, so loading runs no code."""

import ast
import os
from collections.abc import Mapping
from typing import Any

from .. import _native
from .._native import Future
from ..errors import StoreError
from . import _tree, _values

_EXTRAS = "actix_mesh"
_MALFORMED = (ValueError, TypeError, KeyError, SyntaxError, RecursionError, MemoryError)


def _check_is_literal(what: str, value: Any) -> None:
    try:
        ast.literal_eval(repr(value))
    except _MALFORMED:
        good = "only tensors, finite numbers, text, None, and lists, tuples and dicts of them can be saved"
        raise TypeError(f"{what} can't go in a safetensors file: {good}") from None


def save(state_dict: Mapping[Any, Any], path: str | os.PathLike[str]) -> Future[None]:
    """Writes one safetensors file. Whatever fails, `path` holds what it held before, or all of the new file."""
    leaves, tree = _tree.flatten(state_dict)
    others = {name: value for name, value in leaves.items() if not _values.is_memory(value)}
    for name, value in others.items():
        _check_is_literal(repr(name), value)
    _check_is_literal("one of the keys", tree)
    metadata = {"format": "pt"}
    if others or any(key != node for key, node in tree.items()):
        metadata[_EXTRAS] = repr((tree, others))
    return _native.save_checkpoint(os.path.expanduser(path), _values.views(leaves), metadata)


def load(path: str | os.PathLike[str]) -> Future[dict[Any, Any]]:
    """Reads a safetensors file, a sharded index, or a folder with either. It needs no running store."""

    def arrived(loaded: tuple[dict[str, Any], dict[str, str]]) -> dict[Any, Any]:
        fetched, metadata = loaded
        tensors = {name: _values.decode(value) for name, value in fetched.items()}
        try:
            tree, others = ast.literal_eval(metadata.get(_EXTRAS, "None, {}"))
            return _tree.rebuild(tree, tensors | others)
        except _MALFORMED as error:
            raise StoreError(f"{os.fspath(path)!r}: its {_EXTRAS} metadata doesn't fit its tensors") from error

    return _native.load_checkpoint(os.path.expanduser(path))._then(arrived)
