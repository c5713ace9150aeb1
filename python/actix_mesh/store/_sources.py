"""What a publisher makes a version from: a module, a dict, or pairs of a name and a tensor that come one at a time."""

import collections
import contextlib
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from . import _adapters, _ranks, _values
from ._names import Rename
from ._weights import State, Weights, has_ranks, is_module, state_of

Adapters = Literal["both", "merged", "separate"]


@dataclass
class Contents:
    """One version's. Each state is copied before the next is made, and let go of by then."""

    states: Iterator[State]
    is_piecemeal: bool
    """Whether there may be more than one."""
    rank_info: _ranks.RankInfo = field(default_factory=_ranks.RankInfo)
    """What the tensors say of this rank. It is worked out only if it is needed."""
    steps: Iterable[Any] = ()
    """What the states are made from. Each step may be a collective."""

    def kept_in_step(self) -> contextlib.AbstractContextManager[None]:
        return kept_in_step(lambda: self.steps)


@contextlib.contextmanager
def kept_in_step(steps: Callable[[], Iterable[Any]]) -> Iterator[None]:
    """If the body fails, takes the steps that are left, since other ranks may be waiting in them."""
    try:
        yield
    except Exception:
        if "torch" in sys.modules and has_ranks():
            # The first error is the one to report.
            with contextlib.suppress(Exception):
                collections.deque(steps(), maxlen=0)
        raise


def source_of(weights: Any, rename: Rename, adapters: Adapters | None) -> "ModelSource | PairSource":
    is_stream = callable(weights) or isinstance(weights, Iterable)
    if is_module(weights) or isinstance(weights, Mapping | str) or _values.is_memory(weights) or not is_stream:
        return ModelSource(weights, rename, adapters)
    return PairSource(weights, rename)


class ModelSource:
    """A module or a dict."""

    def __init__(self, weights: Any, rename: Rename, adapters: Adapters | None) -> None:
        self._weights = Weights(weights, rename)
        self._module = weights if is_module(weights) else None
        self._rename = rename
        self._adapters = adapters

        if self._module is None and adapters in ("both", "merged"):
            raise ValueError("only a module's adapters can be merged; give the PEFT model itself, and not a dict")

    def contents(self, needs_rank: bool) -> Contents:
        state = self._weights.current_state()
        rank_info = self._weights.rank_info(state) if needs_rank else _ranks.RankInfo()

        merges = self._module is not None and self._adapters != "separate"
        layers = _adapters.layers_of(self._module) if merges else {}
        if not layers:
            return Contents(iter([state]), False, rank_info)

        plain, by_layer = _adapters.split(state.source, layers)
        # Unlike a `map`, this ends at a failure of its own, after which the ranks are out of step.
        gathers = (_adapters.gathered(entries) for entries in by_layer.values())

        def states() -> Iterator[State]:
            detector = _values.ChangeDetector(state.tensors)
            yield state_of(plain, self._rename, of_module=True) if self._adapters == "merged" else state

            for prefix, layer in layers.items():
                must = self._adapters is not None
                yield state_of(_adapters.merged(prefix, layer, by_layer[prefix], next(gathers), must), self._rename)
            detector.check("commit")

        return Contents(states(), True, rank_info, gathers)


class PairSource:
    """An iterable of pairs, or a function that gives one."""

    def __init__(self, pairs: Any, rename: Rename) -> None:
        self._pairs = pairs
        """None once an iterable has been used."""
        self._rename = rename

    def contents(self, needs_rank: bool) -> Contents:
        pairs = iter(self._next_pairs())
        states = map(self._state_of, pairs)
        if not needs_rank:
            return Contents(states, True, steps=pairs)

        with kept_in_step(lambda: pairs):
            first = list(itertools.islice(states, 1))
            rank_info = _ranks.of_meshes(tensor for state in first for tensor in state.tensors.values())
        return Contents(itertools.chain(_drained(first), states), True, rank_info, pairs)

    def _next_pairs(self) -> Iterable[Any]:
        pairs = self._pairs
        if pairs is None:
            raise ValueError(
                "this publisher's pairs have been used up; pass new ones to publish(), "
                "or start the publisher with a function that gives them, such as model.named_parameters"
            )

        if callable(pairs):
            pairs = pairs()
        else:
            # Even a list can't serve twice, since nothing would show that its module had moved on from its tensors.
            self._pairs = None
        return pairs.items() if isinstance(pairs, Mapping) else pairs

    def _state_of(self, pair: Any) -> State:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
            raise TypeError(
                "weights are a module, a mapping, or pairs of a name and a tensor as from model.named_parameters(), "
                f"and these have a {type(pair).__name__} in a pair's place"
            )
        return state_of({pair[0]: pair[1]}, self._rename)


def _drained(states: list[State]) -> Iterator[State]:
    while states:
        yield states.pop()
