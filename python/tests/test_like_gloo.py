"""What torch builds on a process group gives the same on our backend as on gloo. Two ranks run all the programs."""

import os
import threading
from datetime import timedelta

import pytest
from helpers import PATIENCE, Worker

from actix_mesh.actor import current_rank, proc_mesh

torch = pytest.importorskip("torch")
dist = torch.distributed

import torch.distributed.checkpoint as dcp  # noqa: E402
import torch_programs as programs  # noqa: E402
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType  # noqa: E402


def in_a_world(_, backend, store, program):
    import actix_mesh.torch  # noqa: F401

    # The process that torch starts for checkpoints listens at MASTER_ADDR, and uses gloo.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    torch.set_num_threads(1)

    rank = current_rank().rank
    dist.init_process_group(backend, store, timedelta(seconds=PATIENCE), 2, rank)
    try:
        result = program(rank)
        dist.barrier()
        return result
    finally:
        dist.destroy_process_group()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a program in a new world, and gives each rank's result."""
    with proc_mesh(gpus=2).get(PATIENCE) as mesh:
        ranks = mesh.spawn("rank", Worker).get(PATIENCE)

        def run(program, backend="actix_mesh"):
            store = f"file://{tmp_path_factory.mktemp('world')}/store"
            return ranks.run.call(in_a_world, backend, store, program).get(PATIENCE).values()

        yield run


@pytest.mark.parametrize("program", programs.PROGRAMS, ids=lambda program: program.__name__)
def test_a_program_gives_what_it_does_on_gloo(run, program):
    torch.testing.assert_close(run(program), run(program, "gloo"))


def load(folder):
    """The checkpoint's values, in a model that is cut another way."""
    module = programs.tensor_parallel(programs.model(7), programs.line())
    dcp.load(module.state_dict(), checkpoint_id=folder)
    return programs.whole(module)


class HeldWriter(dcp.FileSystemWriter):
    """It makes no collective until it is let go."""

    def __init__(self, folder, may_go):
        super().__init__(folder)
        self.may_go = may_go

    def prepare_local_plan(self, plan):
        assert self.may_go.wait(PATIENCE)
        return super().prepare_local_plan(plan)


def test_a_thread_saves_on_the_group_that_goes_on_training(run, tmp_path):
    def sharded():
        return programs.fully_shard(programs.model(), mesh=programs.line())

    def save_while_training(rank):
        module = sharded()
        saved = programs.train(module)
        may_go = threading.Event()
        saving = dcp.async_save(module.state_dict(), storage_writer=HeldWriter(tmp_path, may_go))

        # Rank 1's save begins before these steps and rank 0's after them, so the two have different orders.
        if rank == 1:
            may_go.set()
        trained = programs.train(module, steps=10)
        may_go.set()

        saving.result(PATIENCE)
        torch.testing.assert_close(load(tmp_path), saved, rtol=0, atol=0)
        return trained

    def only_train(rank):
        programs.train(module := sharded())
        return programs.train(module, steps=10)

    torch.testing.assert_close(run(save_while_training), run(only_train, "gloo"))


def test_a_process_saves_while_training_goes_on(run, tmp_path):
    def program(rank):
        module = programs.fully_shard(programs.model(), mesh=programs.line())
        for number in "12":
            saved = programs.whole(module)
            kind = AsyncCheckpointerType.PROCESS
            saving = dcp.async_save(module.state_dict(), checkpoint_id=tmp_path / number, async_checkpointer_type=kind)
            trained = programs.train(module)
            saving.result(PATIENCE)

            torch.testing.assert_close(load(tmp_path / number), saved, rtol=0, atol=0)
            assert not torch.equal(trained[0], saved[0])

    run(program)
