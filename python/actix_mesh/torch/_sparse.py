"""The all-reduce of a sparse tensor, which DDP makes for a sparse embedding's gradient.

The ranks gather how many entries each of them has. That is the only collective, so the call takes one place in the
group's order and doesn't block. Each rank then sends its entries to all others, and all add them up in rank order.
"""

import itertools
import threading
from datetime import timedelta

import torch

from .. import _native
from . import _tags
from ._dynamo import never_compiled
from ._tensors import even_parts
from ._work import Watch, Work, await_ops

_numbers = itertools.count()


@never_compiled
class SparseSum(Work):
    def __init__(
        self, group: _native.Group, rank: int, size: int, tensor: torch.Tensor, timeout: float | None, watch: Watch
    ) -> None:
        self._group = group
        self._rank = rank
        self._timeout = timeout
        self._ours = tensor.detach().cpu().coalesce()

        self._sum_lock = threading.Lock()
        self._has_ended = False
        self._error: Exception | None = None

        header = torch.tensor([_tags.SPARSE + next(_numbers), self._ours._nnz()], device="cpu")
        self._headers = header.new_empty(size, 2)
        label = f"sparse all_reduce of {tensor.dtype} {list(tensor.shape)} with {tensor.sparse_dim()} sparse dimensions"
        parts = even_parts(self._headers, size)
        gathering = group.collective("all_gather", ([header], None), parts, ("", 0, timeout, label))
        super().__init__([gathering], [tensor], [], watch)

    @property
    def needs_a_waiter(self) -> bool:
        return True

    def is_completed(self) -> bool:
        return self._has_ended

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else None

        # The gather is awaited outside the lock, so that any waiter's timeout can abort it.
        try:
            super().wait(timeout)
        except Exception:
            self._has_ended = True
            raise

        with self._sum_lock:
            if not self._has_ended:
                try:
                    self._add_up(self._exchange(seconds))
                except Exception as error:
                    self._error = error
                self._has_ended = True

        if self._error is not None:
            raise self._error
        return True

    def _exchange(self, seconds: float | None) -> list[list[torch.Tensor]]:
        """Every rank's indices and values."""
        indices = self._ours.indices().contiguous()
        values = self._ours.values().contiguous()
        headers = self._headers.tolist()
        our_tag = headers[self._rank][0]

        entries = []
        ops = []
        for rank, (tag, count) in enumerate(headers):
            if rank == self._rank:
                entries.append([indices, values])
                continue

            entries.append([indices.new_empty(len(indices), count), values.new_empty(count, *values.shape[1:])])
            ops += [self._group.recv(rank, tag, part, self._timeout) for part in entries[-1]]
            ops += [self._group.send(rank, our_tag, part, self._timeout) for part in (indices, values)]

        await_ops(ops, seconds)
        return entries

    def _add_up(self, entries: list[list[torch.Tensor]]) -> None:
        (output,) = self.outputs
        with torch.inference_mode(output.is_inference()), torch.no_grad():
            indices = torch.cat([indices for indices, _ in entries], dim=1)
            values = torch.cat([values for _, values in entries])
            total = torch.sparse_coo_tensor(indices, values, output.shape, device="cpu", check_invariants=True)
            output.copy_(total.coalesce().to(output.device))

        if output.is_cuda:
            torch.cuda.current_stream(output.device).synchronize()
