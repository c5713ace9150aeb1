"""An op in progress, as torch wants to see it."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import _native
from ._dynamo import never_compiled

CopyBack = list[tuple[torch.Tensor, torch.Tensor]]
"""Strided outputs, each with the contiguous staging tensor that the op fills in its place."""

Watch = Callable[["Work", "torch.futures.Future[Any]"], None]
"""Has a thread complete a future once a work has ended."""


@never_compiled
class Work(dist.Work):  # type: ignore[misc, unused-ignore]
    """It has one native op, or for a coalesced call, those of all its parts."""

    def __init__(
        self,
        ops: Sequence[_native.Work],
        outputs: list[torch.Tensor],
        copy_back: CopyBack,
        watch: Watch,
        parts: Sequence["Work"] = (),
    ) -> None:
        super().__init__()
        self.ops = ops
        self.outputs = outputs
        self.copy_back = copy_back
        self._watch = watch
        self._parts = parts

        self._lock = threading.Lock()
        self._future: torch.futures.Future[Any] | None = None
        self._sender: int | None = None

    @property
    def needs_a_waiter(self) -> bool:
        """Whether its last step is taken only within `wait`."""
        return bool(self.copy_back)

    def tell_compiled_code(self) -> None:
        """Has `wait_tensor` on an output wait for this work.

        Torch's record goes only at that call, which may never come. So it holds no tensor unless it has to.
        """
        record = Work(self.ops, [], [], self._watch, [self] if self.needs_a_waiter else [])
        for output in self.outputs:
            torch._C._distributed_c10d._register_work(output, record)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """A timeout, unless it is zero, aborts the op when it passes."""
        self._sender = await_ops(self.ops, timeout.total_seconds() if timeout else None)
        for part in self._parts:
            part.wait()

        if self.copy_back:
            with self._lock, torch.inference_mode():
                for output, staging in self.copy_back:
                    output.copy_(staging)

                # Any thread may be the one that copies, and the result must be there for the streams of all.
                for device in _gpus_of([output for output, _ in self.copy_back]):
                    torch.cuda.current_stream(device).synchronize()
                self.copy_back = []
        return True

    def is_completed(self) -> bool:
        if not all(op.done() for op in self.ops):
            return False

        # A caller who sees True may read the outputs, so they are copied back first.
        with contextlib.suppress(Exception):
            self.wait()
        return True

    def exception(self) -> Exception | None:
        try:
            if self.is_completed():
                self.wait()
        except Exception as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self.outputs

    def source_rank(self) -> int:
        self.wait()
        if self._sender is None:
            raise ValueError("only a receive has a source rank")
        return self._sender

    _source_rank = source_rank

    def get_future(self) -> "torch.futures.Future[Any]":
        with self._lock:
            if self._future is not None:
                return self._future

            # With its devices, torch makes whoever waits for a callback's result wait for the callback's kernels too.
            ended: torch.futures.Future[Any] = torch.futures.Future(devices=_gpus_of(self.outputs))
            # Only an exception from a callback is an error to torch's C++ code; set_exception stores a value.
            future = ended.then(lambda _: self.result())
            self._future = future

        self._watch(self, ended)
        return future


def await_ops(ops: Sequence[_native.Work], seconds: float | None) -> int | None:
    """Gives the last op's sender. All share one deadline, and all have ended before the first error is raised."""
    began = time.monotonic()
    sender = None
    for index, op in enumerate(ops):
        try:
            sender = op.wait(_left(seconds, began) if index else seconds)
        except Exception:
            for later in ops[index + 1 :]:
                with contextlib.suppress(Exception):
                    later.wait(_left(seconds, began))
            raise
    return sender


def _gpus_of(tensors: Sequence[torch.Tensor]) -> list[torch.device]:
    return list({tensor.device for tensor in tensors if tensor.is_cuda})


def _left(seconds: float | None, began: float) -> float | None:
    return None if seconds is None else max(began + seconds - time.monotonic(), 1e-6)
