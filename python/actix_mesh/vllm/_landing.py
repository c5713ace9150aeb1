"""The memory in which one worker's part of a version lands."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import _native
from ..store import _values

Box = Sequence[tuple[int, int]]
"""A start and a stop in each dimension of a published tensor."""
Places = Sequence[tuple[Box, Any]]
"""The boxes that a worker needs of one tensor, each with the view of a parameter that takes it."""

_CASTABLE = {torch.float32, torch.bfloat16, torch.float16}


@dataclass(frozen=True)
class Published:
    """One name of a version."""

    name: str
    plain_name: str
    """As a checkpoint has it, without the words that the trainer's wrappers add."""
    dtype: Any
    shape: tuple[int, ...]
    tied_names: tuple[str, ...] = ()
    """Other published names that are this tensor in the engine."""


def catalog_of(described: list[tuple[list[str], str, list[int]]]) -> list[Published]:
    rows = [(name, dtype, shape) for names, dtype, shape in described for name in names]
    plain_names = _native.plain_names([name for name, _, _ in rows])

    return [
        Published(name, plain_name, getattr(torch, dtype), tuple(shape))
        for (name, dtype, shape), plain_name in zip(rows, plain_names, strict=True)
        if plain_name is not None
    ]


class Landing:
    """As a rule that is the live parameters. What a pull can't write there lands in host memory first."""

    def __init__(self, catalog: list[Published], places_of: Callable[[str], Places | None]) -> None:
        """`places_of` gives `None` for a name that only the model's `load_weights` can place."""
        self.catalog = catalog
        self.wholes: list[tuple[str, Any]] = []
        """Those tensors, by their plain names."""
        self._copies: list[tuple[Any, Any]] = []
        """Live views, each with the box in host memory that it is copied from."""
        self._tensors: list[tuple[str, Any]] = []

        for tensor in catalog:
            places = places_of(tensor.plain_name)
            if places is None:
                whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
                self.wholes.append((tensor.plain_name, whole))
                parts = [whole]
            else:
                parts = [self._shard(tensor, box, live) for box, live in places]

            self._tensors += [(name, part) for name in (tensor.name, *tensor.tied_names) for part in parts]

    def _shard(self, tensor: Published, box: Box, live: Any) -> _values.Shard:
        offset = [start for start, _ in box]
        shape = tuple(stop - start for start, stop in box)

        can_convert = live.dtype == tensor.dtype or {live.dtype, tensor.dtype} <= _CASTABLE
        if can_convert and live.shape == shape:
            return _values.Shard(live, tensor.shape, offset)

        staged = torch.empty(shape, dtype=tensor.dtype, device="cpu")
        self._copies.append((live, staged))
        return _values.Shard(staged, tensor.shape, offset)

    @functools.cached_property
    def views(self) -> dict[str, _native.View]:
        return _values.views(_values.by_key(self._tensors))

    def drop_views(self) -> None:
        """A NIC's registrations end with them."""
        vars(self).pop("views", None)

    def copy_staged(self) -> None:
        for live, staged in self._copies:
            live.copy_(staged.view(live.shape))
