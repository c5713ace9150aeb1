"""A `torch.distributed` backend for CPU and CUDA tensors. Importing this module registers it:

import actix_mesh.torch

torch.distributed.init_process_group("actix_mesh")
"""

import torch.distributed as dist

from . import _devices
from ._group import ProcessGroup

__all__ = ["ProcessGroup"]

dist.Backend.register_backend(_devices.NAME, ProcessGroup, devices=_devices.TYPES)
