"""What a module or a dict holds at the moment. Nothing is remembered of its tensors from one call to the next."""

import pickle
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from .._tensors import is_tensor
from . import _dtensor, _owners, _ranks, _tree, _values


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
    extras: dict[str, Any]
    """A module's state that is no tensor, such as that from `get_extra_state`."""

    def attachment(self) -> bytes:
        """The extras, as they travel with a version."""
        from .._pickling import dumps

        return dumps(self.extras) if self.extras else b""

    def synchronize(self) -> None:
        """Waits for the kernels that any thread has queued on the tensors' devices."""
        tensors = filter(is_tensor, map(_values.inner, self.tensors.values()))
        for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
            sys.modules["torch"].cuda.synchronize(device)


class Weights:
    """A module, or a dict of tensors."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self._is_module = isinstance(source, getattr(sys.modules.get("torch.nn"), "Module", ()))
        self._owners = None if self._is_module else _owners.Owners(self._state_of(source).tensors)
        """For a dict, the modules that its tensors belong to."""

    def _state_of(self, source: Any) -> State:
        leaves, tree = _tree.flatten(source, _is_weight)
        tensors = {name: value for name, value in leaves.items() if _is_weight(value)}
        extras = {
            name: value
            for name, value in leaves.items()
            if name not in tensors and (self._is_module or "_extra_state" in name)
        }
        return State(source, tree, tensors, extras)

    def current_state(self) -> State:
        if self._owners is None:
            return self._state_of(self._source.state_dict())

        state = self._state_of(self._source)
        self._owners.check(state.tensors)
        return state

    def modules(self) -> list[Any]:
        """All that compute with the weights, as far as that is known."""
        roots = [self._source] if self._owners is None else self._owners.roots()
        return list(_owners.descendants(roots))

    def _fsdp1(self) -> Any:
        """The outermost module that the first FSDP wraps, if there is one."""
        wrapper = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
        modules = self.modules() if self._is_module and _has_ranks() else []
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
        if not self._is_module or not _has_ranks():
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
        published: dict[str, Any] = {}
        for attachment in reversed(attachments):
            if attachment and state.extras:
                published |= pickle.loads(attachment)

        extras = {name: published[name] for name in state.extras if name in published}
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


def _has_ranks() -> bool:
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
