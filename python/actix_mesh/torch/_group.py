"""The process group that torch calls.

Collectives pair up across the ranks by their order alone. So every call counts as one collective, even one whose
arguments are bad: that is *refused*, which fails it on the other ranks too, and the next call is in step again.

`dcp.async_save` makes collectives on a thread of its own while training makes others, and the two fall in a different
order on each rank. So that thread has a second native group.
"""

import atexit
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, ParamSpec

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _allow_inflight_collective_as_graph_input

from .. import _native
from . import _callers, _devices, _rendezvous, _tags
from ._dynamo import never_compiled
from ._monitored_barrier import monitored_barrier
from ._options import options
from ._sparse import SparseSum
from ._tensors import NOTHING, Lists, Parts, Tensors, even_parts, listed, only, reduction, row_parts, source, target
from ._watcher import Watcher
from ._work import CopyBack, Work

_P = ParamSpec("_P")


def _collective(method: Callable[_P, Work]) -> Callable[_P, Work]:
    """If a call raises before its op has begun, the other ranks' calls fail too, rather than wait for it."""

    @functools.wraps(method)
    def guarded(*args: _P.args, **kwargs: _P.kwargs) -> Work:
        try:
            work = method(*args, **kwargs)
        except Exception as error:
            group: Any = args[0]
            group._ordered().refuse(f"{type(error).__name__}: {error}")
            raise

        # Strided outputs are filled even if nobody waits, and asking for the future sees to that.
        if work.needs_a_waiter and getattr(args[-1], "asyncOp", True):
            work.get_future()
        if _allow_inflight_collective_as_graph_input() and getattr(args[-1], "asyncOp", True):
            work.tell_compiled_code()
        return work

    return guarded


@never_compiled
class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc, unused-ignore]
    """Made by `init_process_group("actix_mesh")` and `new_group`. Use it through `torch.distributed`."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._store = store
        self._rank = rank
        self._size = size
        self._pid = os.getpid()
        self._name = ""
        self._description = ""
        self._timeout = timeout
        self._changed_timeout: float | None = None
        """In seconds, once it is no longer the one that the native groups have."""
        self._monitored_barriers = itertools.count(_tags.MONITORED_BARRIER)

        self._natives = _rendezvous.join(store, rank, size, timeout, count=2)
        self._native, self._for_checkpoints = self._natives
        self._watcher = Watcher()
        atexit.register(self.abort)

    def bytes_read(self) -> dict[str, int]:
        """What this rank has read one-sidedly in this group, by transport. Inline payloads don't count."""
        counts = dict(self._native.bytes_read())
        return {name: counts[name] + count for name, count in self._for_checkpoints.bytes_read()}

    def abort(self) -> None:
        """Leaves the group at once. Pending ops fail, here and on the ranks that need this one."""
        atexit.unregister(self.abort)
        if os.getpid() == self._pid:
            for closing in [native.close() for native in self._natives]:
                closing.get()
            self._watcher.stop()

    def shutdown(self) -> None:
        self.abort()

    def set_timeout(self, timeout: timedelta) -> None:
        if timeout <= timedelta(0):
            raise ValueError(f"a group's timeout must be more than zero, not {timeout}")
        self._timeout = timeout
        self._changed_timeout = timeout.total_seconds()

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Any = None,
    ) -> "ProcessGroup | None":
        """A group of some of these ranks, which only they need to ask for. The others get None."""
        ranks = sorted(ranks)
        if not ranks or len(set(ranks)) < len(ranks) or ranks[0] < 0 or ranks[-1] >= self._size:
            raise ValueError(f"{ranks} are not one or more different ranks of a group of {self._size}")
        if self._rank not in ranks:
            return None

        name = group_name or f"{self._name}:split:{ranks}"
        store = dist.PrefixStore(f"{name}/{ranks}", self._store)
        group = ProcessGroup(store, ranks.index(self._rank), len(ranks), timeout or self._timeout)
        group.setGroupName(name)
        group.setGroupDesc(group_desc or f"{self._description}:split")
        return group

    def get_group_store(self) -> dist.Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(kind) for kind, name in _devices.backends_of(self).items() if name == _devices.NAME]

    @functools.cached_property
    def _other_backends(self) -> dict[str, str]:
        """Torch records them only after it has made the group."""
        return {kind: name for kind, name in _devices.backends_of(self).items() if name != _devices.NAME}

    def _get_backend(self, device: torch.device) -> _devices.Backend:
        return _devices.Backend(self, self._timeout)

    def _has_hooks(self) -> bool:
        return False

    def getBackendName(self) -> str:
        return _devices.NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _ordered(self) -> _native.Group:
        """The native group in whose order this thread's collectives go."""
        return self._for_checkpoints if _callers.this_thread.saves_checkpoints else self._native

    def _check_devices(self, tensors: Iterable[Tensor]) -> None:
        if self._other_backends:
            _devices.refuse_others(tensors, self._other_backends)

    def _seconds(self, timeout: timedelta | None) -> float | None:
        """Torch's options have a negative timeout unless the caller has set one."""
        return timeout.total_seconds() if timeout and timeout.days >= 0 else self._changed_timeout

    def _start(self, kind: str, opts: Any, inputs: Parts, outputs: Parts, op: str = "", root: int = 0) -> Work:
        tensors = inputs[0] + outputs[0]
        if tensors and tensors[0].is_meta and all(tensor.is_meta for tensor in tensors):
            # As on gloo, it takes no place in the order, since one rank may trace a model by itself.
            return Work([], outputs[0] or inputs[0], [], self._watcher.in_order)

        self._check_devices(tensors)
        label = "complex" if tensors and _callers.gave_complex(tensors[0]) else None
        timeout = self._seconds(opts.timeout)

        copy_back: CopyBack = []
        sources = [source(tensor) for tensor in inputs[0]], inputs[1]
        targets = [target(tensor, copy_back) for tensor in outputs[0]], outputs[1]

        started = self._ordered().collective(kind, sources, targets, (op, root, timeout, label))
        return Work([started], outputs[0] or inputs[0], copy_back, self._watcher.in_order)

    def _coalesced(self, method: Callable[..., Work], calls: Iterable[tuple[Any, ...]], opts: Any) -> Work:
        """Makes every call, even after a bad one, so that the ranks stay in step."""
        works = []
        errors = []
        for arguments in calls:
            try:
                works.append(method(*arguments, opts))
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]

        ops = [op for work in works for op in work.ops]
        outputs = [output for work in works for output in work.outputs]
        return Work(ops, outputs, [], self._watcher.in_order, works)

    def _check_paired(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        """A coalesced call is one collective for each input, so each of them is refused."""
        if len(outputs) != len(inputs):
            reason = f"a coalesced call needs an output for each of its {len(inputs)} inputs, not {len(outputs)}"
            for _ in inputs:
                self._ordered().refuse(reason)
            raise ValueError(reason)

    @_collective
    def barrier(self, *given: Any, **named: Any) -> Work:
        return self._start("barrier", options(given, named), NOTHING, NOTHING)

    @_collective
    def allreduce(self, tensors: Tensors, *given: Any, **named: Any) -> Work:
        opts = options(given, named, "op")
        tensor = only(tensors)
        op = reduction(opts, tensor.dtype)
        if not tensor.is_sparse:
            return self._start("all_reduce", opts, NOTHING, ([tensor], None), op)

        if op != "SUM":
            raise ValueError(f"a sparse tensor can only be summed, not reduced by {op}; use to_dense()")
        self._check_devices([tensor])
        timeout = self._seconds(opts.timeout)
        return SparseSum(self._ordered(), self._rank, self._size, tensor, timeout, self._watcher.in_order)

    @_collective
    def broadcast(self, tensors: Tensors, *given: Any, **named: Any) -> Work:
        opts = options(given, named, "root")
        data = ([only(tensors)], None)
        if self._rank == opts.rootRank:
            return self._start("broadcast", opts, data, NOTHING, root=opts.rootRank)
        return self._start("broadcast", opts, NOTHING, data, root=opts.rootRank)

    @_collective
    def reduce(self, tensors: Tensors, *given: Any, **named: Any) -> Work:
        opts = options(given, named, "root", "op")
        tensor = only(tensors)
        op = reduction(opts, tensor.dtype)
        if self._rank == opts.rootRank:
            return self._start("reduce", opts, NOTHING, ([tensor], None), op, opts.rootRank)
        return self._start("reduce", opts, ([tensor], None), NOTHING, op, opts.rootRank)

    @_collective
    def allgather(self, outputs: Lists, inputs: Tensors, *given: Any, **named: Any) -> Work:
        return self._start("all_gather", options(given, named), ([only(inputs)], None), listed(outputs))

    @_collective
    def all_gather_single(self, output: Tensor, input: Tensor, *given: Any, **named: Any) -> Work:
        return self._start("all_gather", options(given, named), ([input], None), even_parts(output, self._size))

    @_collective
    def reduce_scatter(self, outputs: Tensors, inputs: Lists, *given: Any, **named: Any) -> Work:
        opts = options(given, named, "op")
        output = only(outputs)
        return self._start("reduce_scatter", opts, listed(inputs), ([output], None), reduction(opts, output.dtype))

    @_collective
    def reduce_scatter_single(self, output: Tensor, input: Tensor, *given: Any, **named: Any) -> Work:
        opts = options(given, named, "op")
        parts = even_parts(input, self._size)
        return self._start("reduce_scatter", opts, parts, ([output], None), reduction(opts, output.dtype))

    @_collective
    def gather(self, outputs: Lists, inputs: Tensors, *given: Any, **named: Any) -> Work:
        opts = options(given, named, "root")
        parts = listed(outputs) if self._rank == opts.rootRank else NOTHING
        return self._start("gather", opts, ([only(inputs)], None), parts, root=opts.rootRank)

    @_collective
    def scatter(self, outputs: Tensors, inputs: Lists, *given: Any, **named: Any) -> Work:
        opts = options(given, named, "root")
        parts = listed(inputs) if self._rank == opts.rootRank else NOTHING
        return self._start("scatter", opts, parts, ([only(outputs)], None), root=opts.rootRank)

    @_collective
    def alltoall(self, outputs: Tensors, inputs: Tensors, *given: Any, **named: Any) -> Work:
        return self._start("all_to_all", options(given, named), (list(inputs), None), (list(outputs), None))

    @_collective
    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        *given: Any,
        **named: Any,
    ) -> Work:
        inputs = row_parts(input, input_rows, self._size)
        outputs = row_parts(output, output_rows, self._size)
        return self._start("all_to_all", options(given, named), inputs, outputs)

    def allreduce_coalesced(self, tensors: Sequence[Tensor], opts: Any = None) -> Work:
        return self._coalesced(self.allreduce, (([tensor],) for tensor in tensors), opts)

    def allgather_coalesced(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        for of_rank in outputs:
            self._check_paired(of_rank, inputs)

        # The outputs come by rank and then by input, and each call takes one input's.
        calls = []
        for index, input in enumerate(inputs):
            of_input = [of_rank[index] for of_rank in outputs]
            calls.append(([of_input], [input]))
        return self._coalesced(self.allgather, calls, opts)

    def all_gather_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        self._check_paired(outputs, inputs)
        return self._coalesced(self.all_gather_single, zip(outputs, inputs, strict=True), opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        self._check_paired(outputs, inputs)
        return self._coalesced(self.reduce_scatter_single, zip(outputs, inputs, strict=True), opts)

    # The names that earlier versions of torch call.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """It always names all the ranks that are late."""
        tag = next(self._monitored_barriers)
        monitored_barrier(self._native, self._rank, self._size, tag, self._seconds(timeout))

    def send(self, tensors: Sequence[Tensor], dst: int, tag: int = 0) -> Work:
        tensor = only(tensors)
        self._check_devices([tensor])
        started = self._native.send(dst, _tags.of_user(tag), source(tensor), self._changed_timeout)
        return Work([started], [tensor], [], self._watcher.alone)

    def recv(self, tensors: Sequence[Tensor], src: int | None, tag: int = 0) -> Work:
        tensor = only(tensors)
        copy_back: CopyBack = []
        self._check_devices([tensor])
        started = self._native.recv(src, _tags.of_user(tag), target(tensor, copy_back), self._changed_timeout)
        return Work([started], [tensor], copy_back, self._watcher.alone)

    def recv_anysource(self, tensors: Sequence[Tensor], tag: int = 0) -> Work:
        return self.recv(tensors, None, tag)
