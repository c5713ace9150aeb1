"""The modules that a dict's tensors belong to.

A state dict doesn't know its module. Once the module has moved on to other tensors, as after `to()`, the dict's are
left behind, and syncing them would change nothing that anyone computes with.
"""

import gc
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from .. import _native
from .._tensors import is_tensor
from . import _values


def storage_of(value: Any) -> Any:
    """None if it is no torch tensor, or has no memory."""
    tensor = _values.inner(value)
    if not is_tensor(tensor) or tensor.layout != sys.modules["torch"].strided or not tensor.numel():
        return None
    return tensor.untyped_storage()


def storages_under(values: Iterable[Any]) -> list[Any]:
    """The storages of those values that have one."""
    return [storage for storage in map(storage_of, values) if storage is not None]


def storages_of(modules: Iterable[Any]) -> set[int]:
    """The identities of the storages under these modules' own parameters and buffers."""
    tensors: list[Any] = []
    for module in modules:
        tensors += module._parameters.values()
        tensors += module._buffers.values()
    return {storage._cdata for storage in storages_under(tensors)}


def is_fsdp2(module: Any) -> bool:
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def reshard(modules: Iterable[Any]) -> None:
    """As `state_dict()` would. Until then, FSDP2 may have gathered copies in place of its shards."""
    for module in filter(is_fsdp2, modules):
        module.reshard()


def descendants(roots: Iterable[Any]) -> Iterator[Any]:
    for root in roots:
        yield from root.modules()


def outermost_modules(modules: list[Any]) -> list[Any]:
    """Those that are not the child of another among them."""
    children: set[int] = set()
    for module in modules:
        children.update(map(id, module._modules.values()))
    return [module for module in modules if id(module) not in children]


def _roots_with(storages: set[int]) -> list[Any]:
    """The outermost modules that have any of these storages."""
    module_type = sys.modules["torch"].nn.Module
    # Asking an object for its class, as isinstance does, would wake lazy proxies.
    modules = [found for found in gc.get_objects() if issubclass(type(found), module_type)]
    # One that is still being built or unpickled lacks these.
    modules = [module for module in modules if {"_modules", "_parameters", "_buffers"} <= vars(module).keys()]

    roots = outermost_modules(modules)
    return [root for root in roots if not storages.isdisjoint(storages_of(root.modules()))]


class Owners:
    """The modules that had a dict's tensors when this was made. It holds neither them nor their memory."""

    def __init__(self, tensors: dict[str, Any]) -> None:
        storages = {storage._cdata for storage in storages_under(tensors.values())}
        self._roots = [weakref.ref(root) for root in _roots_with(storages)] if storages else []
        self._owned: dict[str, weakref.ref[Any]] = {}
        """By name: the storage that the dict and a module last had in common."""
        self.check(tensors)

    def roots(self) -> list[Any]:
        """The outermost modules that are still there."""
        roots = (reference() for reference in self._roots)
        return [root for root in roots if root is not None]

    def check(self, tensors: dict[str, Any]) -> None:
        """Raises if a module has moved on from one of the tensors."""
        roots = self.roots()
        if len(roots) < len(self._roots):
            # What a module leaves at its end is the dict's own.
            self._roots = [weakref.ref(root) for root in roots]
            self._owned = {}
        if not roots:
            return

        modules = list(descendants(roots))
        reshard(modules)
        in_use = storages_of(modules)

        for name, value in tensors.items():
            storage = storage_of(value)
            if storage is None:
                continue

            if storage._cdata in in_use:
                self._owned[name] = weakref.ref(storage)
            elif name in self._owned and self._owned[name]() is storage:
                raise ValueError(
                    f"{_native.name_of(name)!r} has been left behind: its module has moved to other memory since this "
                    "dict was made; give the module itself, or update the dict from a new state_dict()"
                )
