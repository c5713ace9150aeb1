"""Answers what torch asks about the backend for each kind of device.

Torch takes a backend that is written in Python as the whole process group. It drops the other backends of a list such
as "cpu:actix_mesh,cuda:nccl", and registers none with the group, whose own answers would therefore be empty.
"""

from collections.abc import Iterable
from datetime import timedelta

import torch
import torch.distributed as dist

NAME = "actix_mesh"
TYPES = ["cpu", "cuda"]


class Backend:
    """What `_get_backend` gives, as when a group is made with a `device_id`."""

    supports_coalescing = False
    supports_shrinking = False
    # Torch would split NCCL's new groups from a backend that says that it can.
    supports_splitting = False
    supports_time_estimate = False

    def __init__(self, group: dist.ProcessGroup, timeout: timedelta) -> None:
        self.rank = group.rank
        self.size = group.size
        self.set_timeout = self._set_default_timeout = group.set_timeout
        self.options = torch._C._distributed_c10d.Backend.Options(NAME, timeout)

    def name(self) -> str:
        return NAME

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False


def backends_of(group: dist.ProcessGroup) -> dict[str, str]:
    """The backend that the user has named for each type of device."""
    config = dist.distributed_c10d._world.pg_backend_config.get(group)
    if config is None:
        return dict.fromkeys(TYPES, NAME)
    return dict(pair.split(":") for pair in config.split(","))


def refuse_others(tensors: Iterable[torch.Tensor], other_backends: dict[str, str]) -> None:
    """A tensor that was meant for NCCL must not quietly take a slower way."""
    for tensor in tensors:
        if other := other_backends.get(tensor.device.type):
            raise ValueError(
                f"torch can't put {NAME} and {other} into one group, so this one takes no {tensor.device.type} "
                f'tensors; make a group for each backend, as with new_group(backend="{other}")'
            )
