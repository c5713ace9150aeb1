"""Extents, points and slices as Monarch has them: a mesh may have no dimension, and an index drops its dimension."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

if TYPE_CHECKING:
    from typing_extensions import Self

R = TypeVar("R")


class Extent(Mapping[str, int]):
    """The size of each dimension, in order."""

    def __init__(self, labels: Sequence[str], sizes: Sequence[int]) -> None:
        self._sizes = dict(zip(labels, sizes, strict=True))

    @property
    def labels(self) -> list[str]:
        return list(self._sizes)

    @property
    def sizes(self) -> list[int]:
        return list(self._sizes.values())

    @property
    def nelements(self) -> int:
        return math.prod(self._sizes.values())

    def __getitem__(self, label: str) -> int:
        return self._sizes[label]

    def __iter__(self) -> Iterator[str]:
        return iter(self._sizes)

    def __len__(self) -> int:
        return len(self._sizes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Extent) and list(self.items()) == list(other.items())

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{label}: {size}" for label, size in self.items()) + "}"


class Point(Mapping[str, int]):
    """A place in an extent: a mapping from each dimension to a coordinate."""

    def __init__(self, rank: int, extent: Extent) -> None:
        self.rank = rank
        self.extent = extent

    def size(self, label: str) -> int:
        return self.extent[label]

    def __getitem__(self, label: str) -> int:
        rest = self.rank
        for name in reversed(self.extent.labels):
            rest, coordinate = divmod(rest, self.extent[name])
            if name == label:
                return coordinate
        raise KeyError(label)

    def __iter__(self) -> Iterator[str]:
        return iter(self.extent)

    def __len__(self) -> int:
        return len(self.extent)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Point) and (self.rank, self.extent) == (other.rank, other.extent)

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{label!r}: {self[label]}/{size}" for label, size in self.extent.items()) + "}"


class Layout(NamedTuple):
    """Which ranks of a whole mesh a part has, as a strided view. Its size doesn't grow with the mesh's."""

    offset: int
    dimensions: tuple[tuple[str, int, int], ...]
    """Each one's label, size and stride."""

    @staticmethod
    def dense(sizes: Mapping[str, int], offset: int = 0, stride: int = 1) -> Layout:
        dimensions: list[tuple[str, int, int]] = []
        for label, size in reversed(list(sizes.items())):
            dimensions.insert(0, (label, size, stride))
            stride *= size
        return Layout(offset, tuple(dimensions))

    def sizes(self) -> dict[str, int]:
        return {label: size for label, size, _ in self.dimensions}

    def extent(self) -> Extent:
        sizes = self.sizes()
        return Extent(list(sizes), list(sizes.values()))

    def ranks(self) -> list[int]:
        ranks = [self.offset]
        for _, size, stride in self.dimensions:
            ranks = [rank + index * stride for rank in ranks for index in range(size)]
        return ranks

    def position(self, rank: int) -> int:
        """Where a rank comes in `ranks()`."""
        position = 0
        rest = rank - self.offset
        for _, size, stride in self.dimensions:
            if size > 1:
                coordinate, rest = divmod(rest, stride)
                position = position * size + coordinate
        return position

    def select(self, label: str, selection: int | builtins.slice) -> Layout:
        if label not in self.sizes():
            raise TypeError(f"there is no dimension {label!r} in a mesh of {self.extent()}")

        at = list(self.sizes()).index(label)
        _, size, stride = self.dimensions[at]
        kept: tuple[tuple[str, int, int], ...] = ()
        if isinstance(selection, builtins.slice):
            indices = range(size)[selection]
            if not indices or indices.step < 0:
                raise ValueError(f"{label}={selection} is empty or goes backwards in a mesh of {self.extent()}")
            first = indices.start
            kept = ((label, len(indices), stride * indices.step),)
        else:
            first = operator.index(selection)
            if not 0 <= first < size:
                raise IndexError(f"{label}={selection} is out of range in a mesh of {self.extent()}")

        return Layout(self.offset + first * stride, self.dimensions[:at] + kept + self.dimensions[at + 1 :])


def _split_sizes(label: str, size: int, parts: Sequence[str], known: Mapping[str, int]) -> dict[str, int]:
    """The sizes of a dimension's parts, of which one may be unknown."""
    unknown = [part for part in parts if part not in known]
    if len(unknown) > 1:
        raise ValueError(f"give a size for all but one of {unknown}, as in {unknown[0]}=2")

    rest, remainder = divmod(size, math.prod(known.get(part, 1) for part in parts))
    if remainder or (rest != 1 and not unknown):
        raise ValueError(f"dimension {label!r} of size {size} doesn't split evenly into {parts} with {dict(known)}")
    return {part: known.get(part, rest) for part in parts}


class Mesh:
    """What host, proc, actor and value meshes share."""

    _layout: Layout

    def _part(self, layout: Layout, positions: list[int]) -> Self:
        """The mesh of the members that are at these positions here."""
        raise NotImplementedError

    def _view(self, layout: Layout) -> Self:
        return self._part(layout, [self._layout.position(rank) for rank in layout.ranks()])

    def slice(self, /, **selections: int | builtins.slice) -> Self:
        """Part of the mesh. An index drops its dimension, and a `slice` keeps it."""
        layout = self._layout
        for label, selection in selections.items():
            layout = layout.select(label, selection)
        return self._view(layout)

    def split(self, /, **arguments: Sequence[str] | int) -> Self:
        """Splits dimensions into new ones, as in `split(gpus=("dp", "tp"), tp=2)`."""
        splits: dict[str, Sequence[str]] = {}
        known: dict[str, int] = {}
        for name, value in arguments.items():
            if name in self.sizes and not isinstance(value, str | int):
                splits[name] = value
            elif name not in self.sizes and isinstance(value, int) and value > 0:
                known[name] = value
            else:
                raise ValueError(f"{name}={value!r}: give a tuple of names for a dimension, and a size for a new one")

        dimensions: list[tuple[str, int, int]] = []
        for label, size, stride in self._layout.dimensions:
            sizes = _split_sizes(label, size, splits.get(label, [label]), known)
            dimensions += Layout.dense(sizes, stride=stride).dimensions

        labels = [label for label, _, _ in dimensions]
        if len(set(labels)) < len(labels):
            raise ValueError(f"two dimensions would have one name: {labels}")
        if unused := known.keys() - labels:
            raise ValueError(f"no dimension is split into {min(unused)!r}")
        return self._view(Layout(self._layout.offset, tuple(dimensions)))

    def rename(self, /, **names: str) -> Self:
        return self.split(**{old: (new,) for old, new in names.items()})

    def flatten(self, name: str) -> Self:
        """The same members along one dimension. They must be a run of ranks without gaps."""
        flat = Layout.dense({name: len(self)}, self._layout.offset)
        if flat.ranks() != self._layout.ranks():
            raise ValueError("can't flatten a slice that has gaps between its ranks")
        return self._view(flat)

    def size(self, dim: str | Sequence[str] | None = None) -> int:
        """The number of members along some dimensions, or along all."""
        sizes = self.sizes
        labels = sizes if dim is None else [dim] if isinstance(dim, str) else dim
        return math.prod(sizes[label] for label in labels)

    @property
    def sizes(self) -> dict[str, int]:
        return self._layout.sizes()

    @property
    def extent(self) -> Extent:
        return self._layout.extent()

    def __len__(self) -> int:
        return self.size()


class ValueMesh(Mesh, Generic[R]):
    """One value for each point of a mesh. It iterates as `(point, value)`."""

    def __init__(self, layout: Layout, values: list[R]) -> None:
        self._layout = layout
        self._values = values

    def _part(self, layout: Layout, positions: list[int]) -> Self:
        return type(self)(layout, [self._values[position] for position in positions])

    def get(self, rank: int) -> R:
        return self._values[rank]

    def item(self, /, **coordinates: int) -> R:
        """The value at one point, which takes a coordinate for every dimension."""
        if wrong := coordinates.keys() ^ self.sizes.keys():
            raise KeyError(f"item takes exactly the dimensions of {self.extent}, and {min(wrong)!r} is amiss")
        return self.slice(**coordinates)._values[0]

    def values(self) -> list[R]:
        return list(self._values)

    def items(self) -> Iterator[tuple[Point, R]]:
        extent = self.extent
        return ((Point(rank, extent), value) for rank, value in enumerate(self._values))

    def __iter__(self) -> Iterator[tuple[Point, R]]:
        return self.items()

    def __repr__(self) -> str:
        import pprint
        import textwrap

        pairs: tuple[Any, ...] = tuple(self)
        return f"ValueMesh({self.extent}):\n" + textwrap.indent(pprint.pformat(pairs), "  ")
