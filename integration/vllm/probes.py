"""A vLLM worker extension, by which the tests look into workers and have things happen at exact moments."""

import os
import signal
import sys
import threading
from pathlib import Path

import psutil
import torch
from servers import wait_until
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class Probes:
    def save_parameters(self, folder):
        parameters = {name: tensor.data for name, tensor in self.get_model().named_parameters()}
        path = Path(folder) / f"{self.parallel_config.data_parallel_index}-{self.rank}.pt"
        torch.save(parameters, path)
        return str(path)

    def list_modules(self, prefix):
        return [name for name in sys.modules if name.startswith(prefix)]

    def die_within_next_pull(self, witness):
        """Kills the whole server once some weights have changed, and notes how many had not."""
        matrices = [tensor.data.view(-1) for tensor in self.get_model().parameters() if tensor.ndim == 2]
        samples = [matrix[-64:].view(torch.int16).numpy() for matrix in matrices]
        old = [sample.tobytes() for sample in samples]

        def watch():
            while (unchanged := sum(new.tobytes() == was for new, was in zip(samples, old, strict=True))) == len(old):
                pass
            os.write(note, str(unchanged).encode())
            os.killpg(0, signal.SIGKILL)

        note = os.open(witness, os.O_WRONLY | os.O_CREAT)
        threading.Thread(target=watch, daemon=True).start()

    def kill_before_next_read(self, pid):
        """The trainer then dies after it has last been seen alive."""
        from actix_mesh.vllm._model import Model

        def kill(model):
            Model.synchronize = synchronize
            trainer = psutil.Process(int(pid))
            trainer.kill()
            wait_until(lambda: trainer.status() == psutil.STATUS_ZOMBIE)

        synchronize, Model.synchronize = Model.synchronize, kill

    def fail_next(self, method, rank):
        """That is one of the worker's own."""

        def fail(*_):
            delattr(self, method)
            self._weight_update_active = False
            raise MemoryError("as the test has asked")

        if self.rank + self.parallel_config.data_parallel_index == int(rank):
            setattr(self, method, fail)

    def delay_next_preparation(self, rank, path):
        """It goes on once that file is there."""
        from actix_mesh import _native
        from actix_mesh.vllm._receiver import Receiver

        def delayed(receiver, update):
            Receiver._prepare = prepare
            promise = _native.Promise()
            threading.Thread(target=lambda: promise.succeed(wait_until(Path(path).exists)), daemon=True).start()
            Path(f"{path}.awaited").touch()

            yield _native.Future(promise)
            return (yield from prepare(receiver, update))

        if self.parallel_config.data_parallel_index == int(rank):
            prepare, Receiver._prepare = Receiver._prepare, delayed


def _all_gatherv(communicator, tensors, dim=0, sizes=None):
    by_rank = [None] * communicator.world_size
    torch.distributed.all_gather_object(by_rank, tensors, group=communicator.cpu_group)
    return [torch.cat(parts, dim) for parts in zip(*by_rank, strict=True)]


def _reduce_scatterv(communicator, tensor, dim, sizes):
    total = tensor.clone()
    torch.distributed.all_reduce(total, group=communicator.cpu_group)
    return total.split(sizes, dim)[communicator.rank_in_group]


# vLLM has these only for GPUs, and data-parallel ranks need them to share experts.
CpuCommunicator.all_gatherv = _all_gatherv
CpuCommunicator.reduce_scatterv = _reduce_scatterv
