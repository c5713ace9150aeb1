"""What torch knows of a call and doesn't pass to a backend, so that it has to be learnt from the calling thread."""

import sys
import threading
from types import FrameType

import torch

_TORCHS_WRAPPERS = ("torch.distributed.c10d_logger", "torch._ops")
"""The modules whose frames have a call's `args` and `kwargs`: of a plain one, and of a functional or compiled one."""
_ON_THE_WAY = ("actix_mesh.torch.", "torch.distributed.distributed_c10d", "typing_extensions", "warnings")
"""The modules whose frames may lie between such a wrapper and the backend."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.saves_checkpoints = threading.current_thread().name.startswith("AsyncCheckpointExecutor")
        """Whether this is a thread on which `dcp.async_save` writes."""


this_thread = _Thread()


def gave_complex(tensor: torch.Tensor) -> bool:
    """Whether the collective that is being called, with this tensor first, was given complex numbers.

    Most of torch's functions turn those into pairs of floats. Such a view can't be told from the user's own floats:
    its base is real if the numbers were themselves a view, and it has none in inference mode. But torch's wrapper
    of the function or operator still has the arguments. Each way of calling must give the same answer, since one rank
    may run compiled code while another doesn't.
    """
    if tensor.is_complex():
        return True
    if tensor.shape[-1:] != (2,):
        return False

    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module in _TORCHS_WRAPPERS:
            variables = frame.f_locals
            return _has_complex([variables.get("args"), list(variables.get("kwargs", {}).values())])
        if not module.startswith(_ON_THE_WAY):
            break
        frame = frame.f_back
    return False


def _has_complex(argument: object) -> bool:
    if isinstance(argument, list | tuple):
        return any(map(_has_complex, argument))
    return isinstance(argument, torch.Tensor) and argument.is_complex()
