"""Torch tensors as memory, and in messages. Nothing here imports torch, except to build a tensor that has arrived."""

import contextlib
import os
import sys
import threading
from typing import Any


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


class _Pin:
    """Keeps a storage's memory in place, which a reference to it doesn't: FSDP frees it with `resize_(0)`.

    While any pin of it lives, the storage only borrows its memory, and torch refuses to resize a storage that does.
    """

    _lock = threading.RLock()
    _loans: dict[tuple[int, int], list[Any]] = {}
    """By storage and address: the storage that owns the memory meanwhile, and the number of pins."""

    def __init__(self, torch: Any, storage: Any) -> None:
        self._storage, self._key = storage, None
        key = (storage._cdata, storage.data_ptr())
        with self._lock:
            # Counted first: the collector can run another pin's __del__ at any line.
            loan = self._loans.setdefault(key, [None, 0])
            loan[1] += 1
            self._key = key
            if loan[0] is None:
                loan[0] = self._borrow(torch, storage)

    @staticmethod
    def _borrow(torch: Any, storage: Any) -> Any:
        # share_memory_() frees the memory even of a storage that can't be resized.
        if not storage.resizable() and storage.is_shared():
            return None
        if hasattr(storage, "_swap_data_ptr_"):
            owner = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), storage.device, storage.nbytes())
            storage._swap_data_ptr_(owner)
            return owner
        # An older torch has one way to forbid resizing, which lasts, needs numpy and works only on the CPU.
        with contextlib.suppress(RuntimeError, TypeError):
            torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).numpy()
        return None

    def __del__(self) -> None:
        with self._lock:
            if self._key is None:
                return
            loan = self._loans[self._key]
            loan[1] -= 1
            if loan[1] == 0:
                owner = self._loans.pop(self._key)[0]
                # After share_memory_() the storage has other memory, and this can go.
                if owner is not None and self._storage.data_ptr() == self._key[1]:
                    self._storage._swap_data_ptr_(owner)


os.register_at_fork(after_in_child=lambda: setattr(_Pin, "_lock", threading.RLock()))


def borrow(tensor: Any) -> tuple[Any, ...] | None:
    """Where a tensor's memory is, how it is laid out, and what keeps it there. None for all else."""
    if not is_tensor(tensor):
        return None
    torch = sys.modules["torch"]
    if not (tensor.is_cpu or tensor.is_cuda):
        raise ValueError(f"a tensor on {tensor.device} has no memory that can be reached; move it to the CPU")
    if not _is_dense(torch, tensor):
        raise ValueError("only a plain dense tensor is memory; use to_dense(), dequantize() or to_local() first")
    check_has_memory(tensor)
    writable = not (tensor.is_conj() or tensor.is_neg())
    if not writable:
        tensor = tensor.resolve_conj().resolve_neg()
    pin = _Pin(torch, tensor.untyped_storage())
    dtype, on_gpu = str(tensor.dtype).removeprefix("torch."), tensor.is_cuda
    # A stream may be copying to or from pinned host memory, too.
    has_stream = on_gpu or (torch.cuda.is_initialized() and tensor.is_pinned())
    stream = torch.cuda.current_stream(tensor.device if on_gpu else None).cuda_stream if has_stream else 0
    if has_stream and not on_gpu and not stream and torch.cuda.device_count() > 1:
        # Every GPU's default stream is 0, and pinned memory doesn't tell which one is meant.
        torch.cuda.current_stream().synchronize()
    return tensor.data_ptr(), writable, dtype, tensor.element_size(), tensor.shape, tensor.stride(), on_gpu, stream, pin


def pin_under(lender: Any) -> _Pin | None:
    """A pin of the tensor, if any, that an array or a memoryview has its memory from."""
    array = getattr(sys.modules.get("numpy"), "ndarray", ())
    while isinstance(lender, (memoryview, array)):
        lender = lender.obj if isinstance(lender, memoryview) else lender.base
    return _Pin(sys.modules["torch"], lender.untyped_storage()) if is_tensor(lender) else None


def _is_dense(torch: Any, tensor: Any) -> bool:
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
        return False
    # A subclass that takes over dispatch, such as DTensor, only wraps other tensors.
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def reduce(tensor: Any) -> Any:
    """Pickles a tensor's own elements, on the CPU. Torch's way takes all of the storage under a view."""
    import ctypes
    import pickle

    import torch

    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not _is_dense(torch, tensor):
        return (tensor.detach().cpu() if tensor.is_cuda else tensor).__reduce_ex__(5)
    check_has_memory(tensor)
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    data = (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()) if dense.nbytes else bytearray()
    if dense.nbytes:
        vars(data)["owner"] = dense
    is_parameter = type(tensor) is torch.nn.Parameter
    fields = (pickle.PickleBuffer(data), tensor.dtype, tuple(tensor.shape), tensor.requires_grad, is_parameter)
    return rebuild, (*fields, vars(tensor) or None)


def rebuild(data: bytearray, dtype: Any, shape: Any, requires_grad: bool, is_parameter: bool, extras: Any) -> Any:
    import torch

    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if data:
        tensor.view(-1).view(torch.uint8).copy_(torch.frombuffer(data, dtype=torch.uint8))
    tensor = torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)
    vars(tensor).update(extras or {})
    return tensor


def check_has_memory(tensor: Any) -> None:
    """A tensor keeps its shape when its storage is resized, and then points at memory that it doesn't have."""
    count = tensor.numel()
    if not count:
        return
    if not tensor.is_contiguous():
        count = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    needed, has = (tensor.storage_offset() + count) * tensor.element_size(), tensor.untyped_storage().nbytes()
    if has < needed:
        raise ValueError(
            f"the tensor needs {needed} bytes, but its storage was resized to {has}; "
            "under FSDP, use it while it is unsharded, or use a clone"
        )
