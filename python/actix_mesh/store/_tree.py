"""Nested state dicts as flat ones, whose names are the paths joined by dots."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from ._values import is_memory

Tree = Any
"""Dicts, lists and tuples, with each leaf's name in its place."""


def _children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    return list(enumerate(value)) if type(value) in (list, tuple) else []


def _has_memory(value: Any) -> bool:
    return is_memory(value) or any(_has_memory(child) for _, child in _children(value))


def _like(container: Any, children: Iterator[tuple[Any, Any]]) -> Any:
    return dict(children) if isinstance(container, Mapping) else type(container)(child for _, child in children)


def flatten(state_dict: Any) -> tuple[dict[str, Any], Tree]:
    """A container with no tensor in it is one leaf."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"a state dict is a mapping, such as model.state_dict(), not a {type(state_dict).__name__}")
    leaves: dict[str, Any] = {}

    def branch(container: Any, prefix: str) -> Tree:
        return _like(container, ((key, walk(child, f"{prefix}{key}")) for key, child in _children(container)))

    def walk(value: Any, name: str) -> Tree:
        if not is_memory(value) and _has_memory(value):
            return branch(value, f"{name}.")
        if name in leaves:
            raise ValueError(f"two entries of the state dict are both {name!r} once flattened; rename one")
        leaves[name] = value
        return name

    return leaves, branch(state_dict, "")


def rebuild(tree: Tree | None, leaves: dict[str, Any]) -> dict[Any, Any]:
    """Leaves that the tree lacks, such as another pipeline stage's, go at the top under their flat names."""
    unplaced = dict(leaves)

    def walk(node: Tree) -> Any:
        if isinstance(node, str):
            return unplaced.pop(node)
        return _like(node, ((key, walk(child)) for key, child in _children(node)))

    placed: dict[Any, Any] = walk(tree or {})
    return placed | unplaced


def assign(container: Any, tree: Tree, values: dict[str, Any]) -> Any:
    """Puts `values` in their places, and gives the container, or a new one if it can't be changed."""
    if isinstance(tree, str):
        return values.get(tree, container)
    children = [(key, assign(container[key], node, values)) for key, node in _children(tree)]
    if not isinstance(container, MutableMapping | list):
        return _like(container, iter(children))
    for key, child in children:
        container[key] = child
    return container
