"""Which of a PEFT model's adapters `merge_adapter()` has moved into its base weights.

`state_dict()` doesn't say so, and the same tensors compute something else in a model that believes otherwise. So a
merge travels beside the base weight, under a name made from that weight's published one. A weight that comes with no
word of a merge has none in it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from . import _adapters, _dtensor
from ._names import Rename

_BASE = "base_layer."

Merge = tuple[list[str], dict[str, Any]]
"""A layer's merged adapters, and the tensors that it needs to undo that, such as DoRA's norms."""


@dataclass
class AdaptedWeight:
    """A base weight that is synced."""

    device: Any
    layers: list[Any]
    """Those that can merge into it, the outermost first. Adapters on stacked experts make several."""

    def is_merged(self) -> bool:
        return any(layer.merged_adapters for layer in self.layers)

    def merges(self) -> list[Merge]:
        return [(list(layer.merged_adapters), _moved(getattr(layer, "_caches", {}), "cpu")) for layer in self.layers]

    def set_merges(self, merges: list[Merge]) -> None:
        for depth, layer in enumerate(self.layers):
            adapters, caches = merges[depth] if depth < len(merges) else ([], {})
            layer.merged_adapters = list(adapters)
            if hasattr(layer, "_caches"):
                layer._caches = _moved(caches, self.device)


def _moved(tensors: dict[str, Any], device: Any) -> dict[str, Any]:
    return {name: tensor.to(device) for name, tensor in tensors.items() if not _dtensor.is_dtensor(tensor)}


def adapted_weights(model: Any, entries: Mapping[str, Any], rename: Rename) -> dict[str, AdaptedWeight]:
    """Those among the model's state dict `entries`, by the name under which their merges travel."""
    layers = _adapters.tuner_layers(model)
    if not layers:
        return {}

    found = {}
    for name, value in entries.items():
        prefixes = (name[:index] for index in range(len(name)) if name.startswith(_BASE, index))
        around = [layers[prefix] for prefix in prefixes if prefix in layers] if _BASE in name else []
        if around and hasattr(value, "device") and (published := rename(name)) is not None:
            found[f"{published}.merged_adapters"] = AdaptedWeight(value.device, around)
    return found


def check_none_stay_merged(model: Any, entries: Mapping[str, Any], rename: Rename) -> None:
    """Refuses new adapters for a layer that keeps its base weight, if the old ones are merged into that."""
    merged = {prefix: layer for prefix, layer in _adapters.tuner_layers(model).items() if layer.merged_adapters}
    if not merged:
        return

    _, by_layer = _adapters.split(dict(entries), merged)
    for prefix, names in by_layer.items():
        synced = [name for name in names if rename(prefix + name) is not None]
        if synced and not any(name.startswith(_BASE) for name in synced):
            raise ValueError(
                f"the adapters of {prefix.removesuffix('.')!r} are merged into a weight that isn't synced, so new ones "
                "would have no effect; call unmerge_adapter() before the pull"
            )
