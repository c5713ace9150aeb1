"""State dicts as safetensors files. Nesting and plain values go in the header as data, so loading runs no code."""

import ast
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .. import _native
from .._native import Future
from ..errors import StoreError
from . import _literals, _tree, _values
from ._progress import Progress, reported

_EXTRAS = "actix_mesh"
"""The entry of the header's metadata that has what safetensors itself can't."""
_FORMAT = 2
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, SyntaxError, RuntimeError, MemoryError)


@dataclass
class _Extras:
    """What one file's header has beside its tensors."""

    tree: _tree.Tree = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    """The leaves that are no tensors."""
    arrays: list[str] = field(default_factory=list)
    """The tensors that were numpy arrays."""


def _encode(what: str, value: Any) -> Any:
    try:
        return _literals.encode(value)
    except (TypeError, RecursionError) as error:
        advice = "save numbers, text and containers in its place, such as its state_dict()"
        raise TypeError(f"{what} can't go in a safetensors file, which holds no pickles: {error}; {advice}") from None


def _write_extras(extras: _Extras) -> str:
    fields = {
        "format": _FORMAT,
        "tree": _encode("one of the keys", extras.tree),
        "values": {name: _encode(repr(name), value) for name, value in extras.values.items()},
        "arrays": extras.arrays,
    }
    return json.dumps(fields, separators=(",", ":"), allow_nan=False)


def _read_extras(text: str, path: str) -> _Extras:
    if not text.startswith("{"):
        # Format 1 is the repr of a pair.
        tree, values = ast.literal_eval(text)
        return _Extras(tree, values)

    fields = json.loads(text)
    if fields["format"] != _FORMAT:
        raise StoreError(f"{path!r}: its header has format {fields['format']!r}; load it with a later actix-mesh")
    values = {name: _literals.decode(value) for name, value in fields["values"].items()}
    return _Extras(_literals.decode(fields["tree"]), values, fields["arrays"])


def save(
    state_dict: Mapping[Any, Any], path: str | os.PathLike[str], *, progress: Progress | None = None
) -> Future[None]:
    """Writes the values as they are now. Whatever fails, `path` holds what it held before, or all of the new file.

    `progress` is as for `Subscriber.pull`.
    """
    leaves, tree = _tree.flatten(state_dict)
    tensors = {name: value for name, value in leaves.items() if _values.is_memory(value)}
    others = {name: value for name, value in leaves.items() if name not in tensors}
    for name, tensor in tensors.items():
        if isinstance(tensor, _values.Shards):
            raise ValueError(f"{name!r}: a file has only whole tensors; put the shards, and save what a get returns")
    arrays = [name for name, tensor in tensors.items() if _values.is_array(_values.inner(tensor))]

    metadata = {"format": "pt"}
    is_flat_with_text_keys = all(key == node for key, node in tree.items())
    if others or arrays or not is_flat_with_text_keys:
        metadata[_EXTRAS] = _write_extras(_Extras(tree, others, arrays))

    path = os.path.expanduser(path)
    return reported(
        progress, lambda numbers: _native.save_checkpoint(path, _values.copies(tensors, "save"), metadata, numbers)
    )


def _assemble(fetched: dict[str, Any], files: list[_Extras]) -> dict[Any, Any]:
    """The state dict of these tensors and headers. It leaves `fetched` as it is, since a Ctrl-C may repeat the call."""
    tagged = dict(fetched)
    for extras in files:
        for name in extras.arrays:
            memory, dtype, shape, _ = fetched[name]
            tagged[name] = (memory, dtype, shape, _values.NUMPY)

    leaves = {name: _values.decode(value) for name, value in tagged.items()}
    for extras in files:
        leaves |= extras.values

    tree = _tree.merge((extras.tree for extras in files), leaves)
    return _tree.rebuild(tree, leaves)


def load(path: str | os.PathLike[str], *, progress: Progress | None = None) -> Future[dict[Any, Any]]:
    """Reads a safetensors file, a sharded index, or a folder with one of either. It needs no running store.

    `progress` is as for `Subscriber.pull`, and counts the bytes of all the files.
    """
    path = os.path.expanduser(path)

    def arrived(loaded: tuple[dict[str, Any], list[dict[str, str]]]) -> dict[Any, Any]:
        fetched, headers = loaded
        try:
            files = [_read_extras(header[_EXTRAS], path) for header in headers if _EXTRAS in header]
            return _assemble(fetched, files)
        except _MALFORMED as error:
            raise StoreError(f"{path!r}: its {_EXTRAS} metadata doesn't fit its tensors") from error

    return reported(progress, lambda numbers: _native.load_checkpoint(path, numbers))._then(arrived)
