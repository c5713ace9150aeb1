"""Nested state dicts as flat ones, whose names are the paths joined by dots.

Flattening gives the leaves by name, and a `Tree` that records the nesting. `{"a": {"b": x}, "c": y}` has the leaves
`{"a.b": x, "c": y}` and the tree `{"a": {"b": "a.b"}, "c": "c"}`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

from . import _values

Tree = Any
"""Dicts, lists and tuples, with each leaf's name in its place."""


def _children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if type(value) in (list, tuple):
        return list(enumerate(value))
    return []


def _like(container: Any, children: Iterable[tuple[Any, Any]]) -> Any:
    """A container of the same kind, with other children. Any mapping becomes a dict."""
    if isinstance(container, Mapping):
        return dict(children)
    return type(container)(child for _, child in children)


def memory_in(value: Any, is_memory: Callable[[Any], bool] = _values.is_memory) -> Iterator[Any]:
    """The tensors, however deep."""
    if is_memory(value):
        yield value
    else:
        for _, child in _children(value):
            yield from memory_in(child, is_memory)


def flatten(state_dict: Any, is_memory: Callable[[Any], bool] = _values.is_memory) -> tuple[dict[str, Any], Tree]:
    """A container with no tensor in it is one leaf."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"a state dict is a mapping, such as model.state_dict(), not a {type(state_dict).__name__}")

    leaves: dict[str, Any] = {}
    tree = _flatten(state_dict, "", leaves, is_memory)
    return leaves, tree


def _flatten(container: Any, prefix: str, leaves: dict[str, Any], is_memory: Callable[[Any], bool]) -> Tree:
    children = []
    for key, value in _children(container):
        name = f"{prefix}{key}"
        is_branch = not is_memory(value) and next(memory_in(value, is_memory), None) is not None

        if is_branch:
            children.append((key, _flatten(value, f"{name}.", leaves, is_memory)))
        elif name in leaves:
            raise ValueError(f"two entries of the state dict are both {name!r} once flattened; rename one")
        else:
            leaves[name] = value
            children.append((key, name))
    return _like(container, children)


def merge(trees: Iterable[Tree], leaves: Mapping[str, Any]) -> Tree:
    """One tree with the branches of all, such as pipeline stages'. Where they clash, a leaf keeps the place."""
    merged: Tree = {}
    for tree in trees:
        merged = _merge(merged, tree, leaves)
    return merged


def _merge(one: Tree, other: Tree, leaves: Mapping[str, Any]) -> Tree:
    if one == other:
        return one

    # An empty container is a leaf on its rank, and gives way to what another rank has there.
    if isinstance(one, str):
        return other if _is_empty(leaves.get(one)) else one
    if isinstance(other, str):
        return one if _is_empty(leaves.get(other)) else other
    if isinstance(one, Mapping) != isinstance(other, Mapping):
        return one

    children = dict(_children(one))
    for key, child in _children(other):
        children[key] = _merge(children[key], child, leaves) if key in children else child
    return _like(one, children.items())


def _is_empty(value: Any) -> bool:
    return isinstance(value, Mapping | list | tuple) and not value


def _build(tree: Tree, leaf: Callable[[str], Any]) -> Any:
    """The tree, with `leaf(name)` in place of each name."""
    if isinstance(tree, str):
        return leaf(tree)
    return _like(tree, ((key, _build(child, leaf)) for key, child in _children(tree)))


def rebuild(tree: Tree, leaves: dict[str, Any]) -> dict[Any, Any]:
    """Leaves that the tree has no place for go at the top, under their flat names."""
    unplaced = dict(leaves)
    placed: dict[Any, Any] = _build(tree, unplaced.pop)

    branches = nodes(tree) if unplaced else {}
    return placed | {name: value for name, value in unplaced.items() if name not in branches}


def nodes(tree: Tree, prefix: str = "") -> dict[str, Tree]:
    """Every branch and leaf, by its flat name."""
    found = {}
    for key, child in _children(tree):
        found[f"{prefix}{key}"] = child
        found |= nodes(child, f"{prefix}{key}.")
    return found


def pick(names: Iterable[str], tree: Tree, leaves: Mapping[str, Any]) -> dict[str, Any]:
    """The leaf or the whole branch of each name that has one."""
    by_name = nodes(tree)
    picked = {}

    for name in names:
        if name in by_name:
            picked[name] = _build(by_name[name], leaves.__getitem__)
        elif name in leaves:
            picked[name] = leaves[name]
        elif below := [flat for flat in leaves if flat.startswith(f"{name}.")]:
            picked[name] = {flat.removeprefix(f"{name}."): leaves[flat] for flat in below}
    return picked


def assign(container: Any, tree: Tree, values: dict[str, Any]) -> Any:
    """Puts `values` in their places, and gives the container, or a new one if it can't be changed."""
    if isinstance(tree, str):
        return values.get(tree, container)

    children = [(key, assign(container[key], node, values)) for key, node in _children(tree)]
    if not isinstance(container, MutableMapping | list):
        return _like(container, children)

    for key, child in children:
        container[key] = child
    return container
