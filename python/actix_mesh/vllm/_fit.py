"""Whether a feed's tensors are those of an engine's model, found out before anything is written.

vLLM's loaders crop a tensor that is too large, and ignore a bias that the model lacks. Some find a missing tensor only
after they have loaded the others. So the feed is first compared with the same model as `transformers` would build it.
"""

import copy
import math
import re
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers

from ._landing import Published

_HEAD = "lm_head.weight"
_EMBEDDING = re.compile(r"(embed\w*|wte)\.weight$")


@dataclass(frozen=True)
class Reference:
    """The shapes that a trainer would have, by name. It is empty where they can't be known."""

    shapes: dict[str, tuple[int, ...]]
    required: set[str]

    @classmethod
    def of(cls, config: Any, needs_all: bool) -> "Reference":
        # A quantised checkpoint has other tensors, and a model with code of its own is no class of that library.
        kind = getattr(transformers, next(iter(config.architectures or ()), ""), None)
        if kind is None or getattr(config, "quantization_config", None):
            return cls({}, set())

        try:
            with torch.device("meta"):
                model = kind._from_config(copy.deepcopy(config), attn_implementation="eager")
        except Exception:
            # vLLM has config classes of its own for some models, which that library can't build from.
            return cls({}, set())

        shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}

        # Only vLLM knows whether it has tied the head.
        required = {name for name, _ in model.named_parameters() if needs_all and not name.endswith(_HEAD)}
        return cls(shapes, required)

    def check(self, catalog: list[Published]) -> None:
        names = {tensor.plain_name for tensor in catalog}
        for tensor in catalog:
            self._check_one(tensor.plain_name, tensor.shape)

        # A feed that has other names is in a checkpoint's older layout, which only vLLM can judge.
        if names <= self.shapes.keys() and (missing := sorted(self.required - names)):
            raise misfit(f"it lacks {len(missing)} of the model's, such as {missing[:3]}; publish them all")

    def _check_one(self, name: str, shape: tuple[int, ...]) -> None:
        if ".base_layer." in name:
            raise misfit(f"{name!r} is without its adapters; publish the PEFT model itself, which merges them")

        # Some checkpoints have a tensor transposed.
        if name in self.shapes and math.prod(shape) != math.prod(self.shapes[name]):
            raise misfit(f"{name!r} has the shape {shape}, and by the engine's config {self.shapes[name]}")

        layer, _, kind = name.rpartition(".")
        if kind == "bias" and name not in self.shapes and f"{layer}.weight" in self.shapes:
            raise misfit(f"by the engine's config there is no {name!r}")


def with_head_tied(catalog: list[Published]) -> list[Published]:
    """For a model whose head is its embedding. vLLM would ignore the head, so a pull must find the two equal."""
    for head in catalog:
        if not head.plain_name.endswith(_HEAD):
            continue

        others = [tensor for tensor in catalog if tensor is not head]
        embeddings = [each for each in others if each.shape == head.shape and _EMBEDDING.search(each.plain_name)]
        if embeddings:
            return [replace(each, tied_names=(head.name,)) if each is embeddings[0] else each for each in others]
    return catalog


def misfit(reason: str) -> ValueError:
    return ValueError(f"the feed's tensors don't fit this engine's model: {reason}")
