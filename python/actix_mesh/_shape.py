"""Named dimensions, points in them, and values laid out along them."""

from __future__ import annotations

import builtins
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    from typing_extensions import Self

T = TypeVar("T", covariant=True)
Sizes = dict[str, int]


def format_dimensions(numbers: Mapping[str, int]) -> str:
    """Sizes or coordinates, as in `hosts=1, gpus=2`."""
    return ", ".join(f"{name}={number}" for name, number in numbers.items())


def checked_sizes(dimensions: Mapping[str, int]) -> Sizes:
    """The dimensions as given, behind `hosts`, which every mesh has."""
    sizes = {"hosts": 1}
    for name, size in dimensions.items():
        if isinstance(size, bool) or not hasattr(size, "__index__"):
            raise TypeError(f"the size of {name!r} must be a whole number, not {size!r}")
        if size < 1:
            raise ValueError(f"the size of {name!r} must be at least 1, not {size}")
        sizes[name] = operator.index(size)
    return sizes


class Point(Mapping[str, int]):
    """A place in a mesh: a mapping from each dimension to a coordinate."""

    def __init__(self, sizes: Sizes, rank: int) -> None:
        self.sizes = sizes
        """The size of each dimension of the mesh."""
        self.rank = rank
        """The position among all points, counted with the last dimension changing fastest."""

    def __getitem__(self, dimension: str) -> int:
        rest = self.rank
        for name, size in reversed(self.sizes.items()):
            rest, coordinate = divmod(rest, size)
            if name == dimension:
                return coordinate
        raise KeyError(dimension)

    def __iter__(self) -> Iterator[str]:
        return iter(self.sizes)

    def __len__(self) -> int:
        return len(self.sizes)

    def __hash__(self) -> int:
        return hash(frozenset(self.items()))

    def __repr__(self) -> str:
        return f"Point({format_dimensions(self)})"


def format_place(point: Point) -> str:
    """As errors name a member: `hosts=0, gpus=1 (rank 1)`."""
    return f"{format_dimensions(point)} (rank {point.rank})"


class Mesh:
    """What proc, actor and value meshes share."""

    _sizes: Sizes

    def _part(self, sizes: Sizes, ranks: list[int]) -> Self:
        """The mesh of these ranks, laid out along `sizes`."""
        raise NotImplementedError

    def _size_of(self, dimension: str) -> int:
        if dimension not in self._sizes:
            raise ValueError(f"there is no dimension {dimension!r} in a mesh of {format_dimensions(self._sizes)}")
        return self._sizes[dimension]

    def _indices(self, dimension: str, selection: int | builtins.slice | range) -> Sequence[int]:
        indices = range(self._size_of(dimension))
        try:
            if isinstance(selection, builtins.slice):
                chosen: Sequence[int] = indices[selection]
            elif isinstance(selection, range):
                chosen = [indices[index] for index in selection]
            else:
                chosen = [indices[selection]]
        except IndexError:
            chosen = []

        if not chosen:
            raise IndexError(f"{dimension}={selection} is out of range in a mesh of {format_dimensions(self._sizes)}")
        return chosen

    def _select(self, selections: Mapping[str, int | builtins.slice | range]) -> tuple[Sizes, list[int]]:
        """The sizes and the ranks of the part that is selected."""
        kept: dict[str, Sequence[int]] = {name: range(size) for name, size in self._sizes.items()}
        for name, selection in selections.items():
            kept[name] = self._indices(name, selection)

        # A rank is its coordinates read as the digits of a number, and each dimension appends one digit.
        ranks = [0]
        for name, indices in kept.items():
            ranks = [rank * self._sizes[name] + index for rank, index in itertools.product(ranks, indices)]

        sizes = {name: len(indices) for name, indices in kept.items()}
        return sizes, ranks

    def slice(self, /, **selections: int | builtins.slice | range) -> Self:
        """Part of the mesh: `slice(gpus=0)`, `slice(gpus=slice(0, 2))`. Its coordinates count from 0 again."""
        return self._part(*self._select(selections))

    def size(self, dimension: str | None = None) -> int:
        """The size of one dimension, or of the whole mesh."""
        return len(self) if dimension is None else self._size_of(dimension)

    @cached_property
    def sizes(self) -> Sizes:
        """The size of each dimension."""
        return dict(self._sizes)

    def __len__(self) -> int:
        return math.prod(self._sizes.values())


class ValueMesh(Mesh, Generic[T]):
    """One value for each point of a mesh. It iterates as `(point, value)`."""

    def __init__(self, sizes: Sizes, values: list[T]) -> None:
        self._sizes = sizes
        self._values = values

    def _part(self, sizes: Sizes, ranks: list[int]) -> Self:
        return type(self)(sizes, [self._values[rank] for rank in ranks])

    def item(self, /, **coordinates: int) -> T:
        """The value at one point. A dimension of size 1 may be left out."""
        sizes, ranks = self._select(coordinates)
        if len(ranks) > 1:
            missing = " and ".join(repr(name) for name, size in sizes.items() if size > 1)
            raise ValueError(f"give an index for {missing} too: the mesh is {format_dimensions(self._sizes)}")
        return self._values[ranks[0]]

    def values(self) -> list[T]:
        """The values, in rank order."""
        return list(self._values)

    def items(self) -> Iterable[tuple[Point, T]]:
        """Each point with its value, in rank order."""
        return list(self)

    def __iter__(self) -> Iterator[tuple[Point, T]]:
        return ((Point(self._sizes, rank), value) for rank, value in enumerate(self._values))

    def __repr__(self) -> str:
        return f"ValueMesh({format_dimensions(self._sizes)}: {self._values!r})"
