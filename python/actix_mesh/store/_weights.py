"""What a module or a dict holds at the moment. Nothing is remembered of its tensors from one call to the next."""

import pickle
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from .. import _native
from .._tensors import is_tensor
from . import _dtensor, _merges, _owners, _ranks, _tree, _values
from ._names import Rename


def _is_weight(value: Any) -> bool:
    if _values.is_array(value):
        return _values.is_memory(value)
    return _values.is_memory(value) or isinstance(value, memoryview) or hasattr(type(value), "__dlpack__")


@dataclass
class State:
    """The weights at one moment."""

    source: Any
    """The dict, or what the module's `state_dict()` gave."""
    tree: _tree.Tree
    tensors: dict[str, Any]
    """By their published names. Each of several shards has a key of its own."""
    extras: dict[str, Any]
    """By its published name, a module's state that is no tensor, such as that from `get_extra_state`."""
    extra_names: dict[str, str]
    """By the name that each of those has in the tree, its published name."""
    adapted: dict[str, _merges.AdaptedWeight] = field(default_factory=dict)
    """A PEFT model's base weights, by the name of the extra that says what is merged into them, if anything is."""

    def synchronize(self) -> None:
        """Waits for the kernels that any thread has queued on the tensors' devices."""
        tensors = filter(is_tensor, map(_values.inner, self.tensors.values()))
        for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
            sys.modules["torch"].cuda.synchronize(device)


def is_module(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))


def state_of(source: Any, rename: Rename, of_module: bool = False) -> State:
    leaves, tree = _tree.flatten(source, _is_weight)

    tensors = []
    extra_names = {}
    for name, value in leaves.items():
        is_weight = _is_weight(value)
        is_synced = is_weight or of_module or "_extra_state" in name
        if not is_synced or (published := rename(name)) is None:
            continue

        if is_weight:
            tensors.append((published, value))
        else:
            extra_names[name] = published

    extras = {published: leaves[name] for name, published in extra_names.items()}
    return State(source, tree, _values.by_key(tensors), extras, extra_names)


class Weights:
    """A module, or a dict of tensors."""

    def __init__(self, source: Any, rename: Rename) -> None:
        self._source = source
        self._rename = rename
        self._is_module = is_module(source)
        self._owners = None if self._is_module else _owners.Owners(state_of(source, rename).tensors)
        """For a dict, the modules that its tensors belong to."""

    def current_state(self) -> State:
        if self._owners is None:
            state = state_of(self._source.state_dict(), self._rename, of_module=True)
            state.adapted = _merges.adapted_weights(self._source, state.source, self._rename)
            state.extras |= {name: weight.merges() for name, weight in state.adapted.items() if weight.is_merged()}
            return state

        state = state_of(self._source, self._rename)
        self._owners.check(state.tensors)
        return state

    def writable_state(self) -> State:
        """The current state, if the weights would compute with what is written to it."""
        state = self.current_state()
        if self._is_module:
            _merges.check_none_stay_merged(self._source, state.source, self._rename)
        return state

    def modules(self) -> list[Any]:
        """All that compute with the weights, as far as that is known."""
        roots = [self._source] if self._owners is None else self._owners.roots()
        return list(_owners.descendants(roots))

    def _fsdp1(self) -> Any:
        """The outermost module that the first FSDP wraps, if there is one."""
        wrapper = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
        modules = self.modules() if self._is_module and has_ranks() else []
        return next((module for module in modules if isinstance(module, wrapper)), None)

    def is_state_dict_collective(self) -> bool:
        """Whether `state_dict()` is a collective."""
        fsdp1 = self._fsdp1()
        return fsdp1 is not None and fsdp1.world_size > 1

    def rank_info(self, state: State) -> _ranks.RankInfo:
        """The rank that the DTensors have, or else the one that the first FSDP has."""
        info = _ranks.of_meshes(state.tensors.values())
        fsdp1 = self._fsdp1()
        if info.world_size == 1 and fsdp1 is not None:
            return _ranks.RankInfo(fsdp1.rank, fsdp1.world_size)
        return info

    def process_groups(self) -> list[Any]:
        """Those over which a module computes with other ranks' shards, in the same order on every rank."""
        if not self._is_module or not has_ranks():
            return []
        if (fsdp1 := self._fsdp1()) is not None:
            return [fsdp1.process_group] if fsdp1.world_size > 1 else []

        groups: dict[Any, None] = {}  # A set that keeps its order.
        for module in self.modules():
            for tensor in _sharded_parameters(module):
                for dim, placement in enumerate(tensor.placements):
                    if not placement.is_replicate() and tensor.device_mesh.size(dim) > 1:
                        groups[tensor.device_mesh.get_group(dim)] = None
        return list(groups)

    def load(self, state: State, attachments: list[bytes]) -> None:
        """Makes the weights compute with what has been written to `state`'s tensors."""
        # There is an attachment for each rank, and the lowest rank's value wins.
        own_names = list(state.extras | state.adapted)
        published: dict[str, Any] = {}
        for attachment in reversed(attachments):
            if attachment and own_names:
                published |= pickle.loads(attachment)

        matches = dict(zip(own_names, _native.match_names(own_names, list(published)), strict=True))
        extras = {name: published[found] for name, own in state.extra_names.items() if (found := matches[own])}
        for name, weight in state.adapted.items():
            weight.set_merges(published[found] if (found := matches[name]) else [])
        if extras:
            _tree.assign(state.source, state.tree, extras)

        if self._is_module and (extras or self._needs_loading(state)):
            torch = sys.modules["torch"]
            with torch.inference_mode(any(tensor.is_inference() for tensor in self._source.parameters())):
                self._source.load_state_dict(state.source)
            state.synchronize()

    def _needs_loading(self, state: State) -> bool:
        """Whether `state_dict()` made copies, or the module does more on loading than copy."""
        modules = self.modules()
        if any(map(_has_own_loading, modules)):
            return True

        own = _owners.storages_of(modules)
        return any(storage._cdata not in own for storage in _owners.storages_under(state.tensors.values()))


def has_ranks() -> bool:
    """Whether `torch.distributed` is initialized."""
    distributed = sys.modules["torch"].distributed
    return bool(distributed.is_available() and distributed.is_initialized())


def _sharded_parameters(module: Any) -> Iterable[Any]:
    if _owners.is_fsdp2(module):
        # After a forward pass, gathered copies may stand in the shards' places.
        state = module._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for group in groups:
            if group is not None:
                yield from (param.sharded_param for param in group.fsdp_params)

    yield from filter(_dtensor.is_dtensor, module._parameters.values())


def _has_own_loading(module: Any) -> bool:
    """Whether loading a state dict runs code of the user's, by an override or a hook."""
    kind = type(module)
    methods = (kind.load_state_dict, kind._load_from_state_dict, kind.set_extra_state)
    is_overridden = any(not method.__module__.startswith("torch.nn.") for method in methods)
    return is_overridden or bool(module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)
