"""The modules that a dict's tensors belong to.

A state dict doesn't know its module. Once the module has moved on to other tensors, as after `to()`, the dict's are
left behind, and syncing them would change nothing that anyone computes with.
"""

import gc
import sys
import weakref
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from .._tensors import is_tensor
from . import _values


def storage_of(value: Any) -> Any:
    """None if it is no torch tensor, or has no memory."""
    tensor = _values.inner(value)
    if not is_tensor(tensor) or tensor.layout != sys.modules["torch"].strided or not tensor.numel():
        return None
    return tensor.untyped_storage()


def storages_of(modules: Iterable[Any]) -> set[int]:
    """The identities of the storages under these modules' own parameters and buffers."""
    tensors = (chain(module._parameters.values(), module._buffers.values()) for module in modules)
    storages = map(storage_of, chain.from_iterable(tensors))
    return {storage._cdata for storage in storages if storage is not None}


def is_fsdp2(module: Any) -> bool:
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def reshard(modules: Iterable[Any]) -> None:
    """As `state_dict()` would. Until then, FSDP2 may have gathered copies in place of its shards."""
    for module in filter(is_fsdp2, modules):
        module.reshard()


def descendants(roots: Iterable[Any]) -> Iterator[Any]:
    for root in roots:
        yield from root.modules()


def _roots_with(storages: set[int]) -> list[Any]:
    """The outermost modules that have any of these storages."""
    module_type = sys.modules["torch"].nn.Module
    # Asking an object for its class, as isinstance does, would wake lazy proxies.
    modules = [found for found in gc.get_objects() if issubclass(type(found), module_type)]
    modules = [module for module in modules if {"_modules", "_parameters", "_buffers"} <= vars(module).keys()]
    children = {id(child) for module in modules for child in module._modules.values()}
    roots = (module for module in modules if id(module) not in children)
    return [root for root in roots if not storages.isdisjoint(storages_of(root.modules()))]


class Owners:
    """It holds neither the modules nor their memory."""

    def __init__(self, tensors: dict[str, Any]) -> None:
        storages = {storage._cdata for storage in map(storage_of, tensors.values()) if storage is not None}
        self._roots = [weakref.ref(root) for root in _roots_with(storages)] if storages else []
        self._owned: dict[str, weakref.ref[Any]] = {}
        """By name: the storage that the dict and a module last had in common."""
        self.check(tensors)

    def roots(self) -> list[Any]:
        return [root for root in (reference() for reference in self._roots) if root is not None]

    def check(self, tensors: dict[str, Any]) -> None:
        roots = self.roots()
        if len(roots) < len(self._roots):
            # What a module leaves at its end is the dict's own.
            self._roots, self._owned = [weakref.ref(root) for root in roots], {}
        if not roots:
            return

        modules = list(descendants(roots))
        reshard(modules)
        in_use = storages_of(modules)

        for name, value in tensors.items():
            storage = storage_of(value)
            if storage is not None and storage._cdata in in_use:
                self._owned[name] = weakref.ref(storage)
            elif storage is not None and name in self._owned and self._owned[name]() is storage:
                raise ValueError(
                    f"{name!r} has been left behind: its module has moved to other memory since this dict was made; "
                    "give the module itself, or update the dict from a new state_dict()"
                )
