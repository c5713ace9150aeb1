"""A PEFT model's layers as a plain model has them, with their adapters merged.

Each layer is copied, and PEFT's own code merges the copy. So every kind of adapter gives the bits that
`merge_and_unload` would, the trainer's weights are never written, and only one layer is held at a time.
"""

import copy
import logging
import sys
from collections.abc import Iterator
from typing import Any

from .._tensors import is_tensor
from . import _dtensor
from ._values import Shard

_log = logging.getLogger(__name__)

_UNNAMED_WRAPPERS = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")
"""The children whose names `state_dict()` leaves out."""


def _unwrapped(module: Any) -> Any:
    for name in _UNNAMED_WRAPPERS:
        if name in module._modules:
            return _unwrapped(module._modules[name])
    return module


def _find(module: Any, kinds: Any, looks_inside: bool, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The modules of these kinds, each after what its names in the state dict start with."""
    module = _unwrapped(module)
    if isinstance(module, kinds):
        yield prefix, module
        if not looks_inside:
            return

    for name, child in module._modules.items():
        if child is not None:
            yield from _find(child, kinds, looks_inside, f"{prefix}{name}.")


def layers_of(model: Any) -> dict[str, Any]:
    """The outermost modules that have adapters, by what their names in the state dict start with."""
    if "peft" not in sys.modules:
        return {}

    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    return dict(_find(model, BaseTunerLayer | AuxiliaryTrainingWrapper, looks_inside=False))


def tuner_layers(model: Any) -> dict[str, Any]:
    """Likewise, those that can merge adapters into a base weight, however they are nested."""
    if "peft" not in sys.modules:
        return {}

    from peft.tuners.tuners_utils import BaseTunerLayer

    return dict(_find(model, BaseTunerLayer, looks_inside=True))


def split(entries: dict[str, Any], layers: dict[str, Any]) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """A state dict's entries that are in none of the layers, and then each layer's, by their names within it."""
    plain = {}
    by_layer: dict[str, dict[str, Any]] = {prefix: {} for prefix in layers}

    for name, value in entries.items():
        prefixes = (name[: index + 1] for index, letter in enumerate(name) if letter == ".")
        prefix = next((prefix for prefix in prefixes if prefix in layers), None)
        if prefix is None:
            plain[name] = value
        else:
            by_layer[prefix][name.removeprefix(prefix)] = value
    return plain, by_layer


def gathered(entries: dict[str, Any]) -> dict[str, Any]:
    """A layer's tensors, whole. If it has DTensors, this is a collective."""
    with sys.modules["torch"].no_grad():
        tensors = {name: value for name, value in entries.items() if is_tensor(value)}
        return {name: value.full_tensor() if _dtensor.is_dtensor(value) else value for name, value in tensors.items()}


def merged(prefix: str, layer: Any, entries: dict[str, Any], wholes: dict[str, Any], must: bool) -> dict[str, Any]:
    """This rank's parts of the layer's tensors after the merge. If that fails, there are none, unless it `must`."""
    torch = sys.modules["torch"]

    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        try:
            copies = {name: torch.nn.Parameter(whole.clone(), requires_grad=False) for name, whole in wholes.items()}
            result = _merge(_twin(layer, "", copies)).state_dict(keep_vars=True)
        except Exception as error:
            # Such a layer still syncs to a model that has the same adapters.
            reason = f"the adapters of {prefix.removesuffix('.')!r} can't be merged ({error})"
            if must:
                raise ValueError(f"{reason}; publish them with adapters='separate'") from error
            _log.debug(reason)
            return {}

    originals = {id(twin): entries[name] for name, twin in copies.items()}
    return {prefix + name: _own_part(whole, originals.get(id(whole))) for name, whole in result.items()}


def _twin(module: Any, prefix: str, tensors: dict[str, Any]) -> Any:
    """A copy that has these tensors, and no hooks. Under FSDP, a module can't be deep-copied, or even has none."""
    module = _unwrapped(module)
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        is_container = isinstance(value, dict | list | set)
        vars(twin)[name] = copy.copy(value) if is_container else value
        if is_container and "_hooks" in name:
            vars(twin)[name].clear()

    twin._parameters = {name: None for name, value in module._parameters.items() if value is None}
    for path, tensor in tensors.items():
        name = path.removeprefix(prefix)
        if path.startswith(prefix) and "." not in name:
            vars(twin).pop(name, None)
            (twin._buffers if name in module._buffers else twin._parameters)[name] = tensor

    for name, child in module._modules.items():
        if child is not None:
            twin._modules[name] = _twin(child, f"{prefix}{name}.", tensors)
    return twin


def _merge(layer: Any) -> Any:
    """The plain module that computes what the layer does."""
    if not all(parameter.is_floating_point() for parameter in layer.parameters()):
        raise ValueError("its weights are quantized")

    is_merged = getattr(layer, "merged", False)
    if is_merged and layer.disable_adapters:
        layer.unmerge()
    should_merge = not is_merged and not layer.disable_adapters

    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(merge=should_merge, safe_merge=False, adapter_names=None)
    if should_merge:
        layer.merge()
    return layer.get_base_layer()


def _own_part(whole: Any, original: Any) -> Any:
    if not _dtensor.is_dtensor(original):
        return whole.detach()

    part, shape, offset = _dtensor.local_part(original)
    box = tuple(slice(start, start + size) for start, size in zip(offset, part.shape, strict=True))
    return Shard(whole.detach()[box], shape, offset)
