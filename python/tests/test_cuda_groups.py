"""The torch.distributed backend on CUDA tensors, with each rank in a process of its own and on a GPU."""

import itertools
from datetime import timedelta
from unittest import mock

import pytest
from helpers import PATIENCE, until
from pretend_gpu import GpuWorker, needs_gpu, needs_stand_in, torch

from actix_mesh import rdma
from actix_mesh.actor import current_rank, proc_mesh

dist = torch.distributed
pytestmark = needs_gpu

SIZE = 2
SMALL = 6
LARGE = 100_002
_seeds = itertools.count()


def join(_, store):
    import actix_mesh.torch  # noqa: F401

    rank = current_rank().rank
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)

    # Torch checks a `device_id` against the accelerator that it was built for.
    with mock.patch.multiple(
        torch.accelerator, current_accelerator=lambda: device, device_count=torch.cuda.device_count
    ):
        dist.init_process_group("actix_mesh", store, timedelta(seconds=PATIENCE), SIZE, rank, device_id=device)


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    """A decorator that runs its function on every rank, with the interface of pretend_gpu.py and the rank."""

    def seeded(self, function, seed):
        torch.manual_seed(seed)
        function(self.gpu, dist.get_rank())

    with proc_mesh(gpus=SIZE).get(PATIENCE) as mesh:
        ranks = mesh.spawn("rank", GpuWorker).get(PATIENCE)
        ranks.run.call(join, f"file://{tmp_path_factory.mktemp('stores')}/store").get(PATIENCE)
        yield lambda function: ranks.run.call(seeded, function, next(_seeds)).get(PATIENCE)
        ranks.run.call(lambda _: dist.destroy_process_group()).get(PATIENCE)


def of_all(*shape):
    """Values for each rank, which all ranks know. They are whole numbers, so that sums are exact."""
    return torch.randint(-99, 99, (SIZE, *shape)).float()


def same(actual, expected):
    assert actual.is_cuda
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0)


def every_collective(rank, width, put):
    """`put` gives a CUDA tensor that has these values once the current stream has done its work."""
    every = of_all(SIZE, width)
    ours = every[rank]

    def room(*shape):
        return put(torch.full((*shape, width), -1.0))

    dist.all_reduce(data := put(ours))
    same(data, every.sum(0))
    dist.all_reduce(data := put(ours.half()), dist.ReduceOp.AVG)
    same(data, every.mean(0).half())
    dist.reduce(data := put(ours), 1, dist.ReduceOp.MIN)
    same(data, every.amin(0) if rank == 1 else ours)
    dist.reduce_scatter_tensor(data := room(1), put(ours))
    same(data[0], every.sum(0)[rank])
    dist.reduce_scatter(data := room(), list(put(ours)))
    same(data, every.sum(0)[rank])

    dist.broadcast(data := put(ours), 1)
    same(data, every[1])
    dist.all_gather_into_tensor(data := room(SIZE * SIZE), put(ours))
    same(data, every.flatten(0, 1))
    dist.all_gather(list(data := room(SIZE, SIZE)), put(ours))
    same(data, every)
    data = room(SIZE, SIZE)
    dist.gather(put(ours), list(data) if rank == 0 else None, 0)
    same(data, every if rank == 0 else torch.full_like(every, -1))
    dist.scatter(data := room(), list(put(ours)) if rank == 1 else None, 1)
    same(data, every[1, rank])
    dist.all_to_all_single(data := room(SIZE), put(ours))
    same(data, every[:, rank])
    dist.all_to_all(list(data := room(SIZE)), list(put(ours)))
    same(data, every[:, rank])

    works = [dist.irecv(data := room(SIZE), 1 - rank), dist.isend(put(ours), 1 - rank)]
    assert all(work.wait() for work in works)
    same(data, every[1 - rank])


@pytest.mark.parametrize("width", [SMALL, LARGE])
@pytest.mark.parametrize("strided", [False, True], ids=["contiguous", "strided"])
def test_every_collective_comes_after_the_current_streams_work(on_ranks, width, strided):
    @on_ranks
    def _(gpu, rank):
        def put(values):
            if strided:
                values = torch.stack([values, values], dim=-1)
            tensor = torch.zeros_like(values, device="cuda")
            gpu.fill_late(tensor, values)
            return tensor[..., 0] if strided else tensor

        with torch.cuda.stream(torch.cuda.Stream()):
            every_collective(rank, width, put)


@pytest.mark.parametrize("strided", [False, True], ids=["contiguous", "strided"])
def test_a_result_is_there_for_every_stream_once_its_future_is(on_ranks, strided):
    @on_ranks
    def _(gpu, rank):
        every = of_all(LARGE)
        memory = torch.zeros(LARGE, device="cuda")
        data = memory[::2] if strided else memory
        torch.cuda.synchronize()

        with torch.cuda.stream(torch.cuda.Stream()):
            gpu.fill_late(memory, every[rank])
            future = dist.all_reduce(data, async_op=True).get_future()
        with torch.cuda.stream(torch.cuda.Stream()):
            same(future.wait()[0], every.sum(0)[:: 2 if strided else 1])


def test_a_storage_can_be_freed_as_soon_as_its_collective_has_been_waited_for(on_ranks):
    @on_ranks
    def _(gpu, rank):
        every = of_all(LARGE)
        for _ in range(20):
            shard = every[rank].cuda()
            dist.all_gather_into_tensor(whole := torch.empty(SIZE * LARGE, device="cuda"), shard)
            shard.untyped_storage().resize_(0)
            same(whole, every.flatten())
            whole.untyped_storage().resize_(0)


def test_subgroups_and_coalesced_calls_take_cuda_tensors(on_ranks):
    @on_ranks
    def _(gpu, rank):
        every = of_all(LARGE)
        group = dist.new_group([0, 1])
        tensors = [every[rank].cuda(), every[rank, :SMALL].cuda()]
        group.allreduce_coalesced(tensors).wait()
        same(tensors[0], every.sum(0))
        same(tensors[1], every.sum(0)[:SMALL])

        ops = [dist.P2POp(dist.isend, every[rank].cuda(), 1 - rank), dist.P2POp(dist.irecv, tensors[0], 1 - rank)]
        assert all(work.wait() for work in dist.batch_isend_irecv(ops))
        same(tensors[0], every[1 - rank])
        dist.destroy_process_group(group)


def test_only_the_groups_that_were_used_last_keep_their_outboxes(on_ranks):
    @on_ranks
    def _(gpu, rank):
        before = rdma.stats()["exposures"]
        groups = [dist.new_group() for _ in range(24)]
        for group in groups + groups[:2]:
            every = of_all(LARGE)
            dist.broadcast(data := every[rank].cuda(), 0, group)
            same(data, every[0])
        until(lambda: rdma.stats()["exposures"] <= before + 16)

        for group in groups:
            dist.destroy_process_group(group)
        until(lambda: rdma.stats()["exposures"] <= before)


def test_a_gpu_and_a_cpu_tensor_meet_in_one_collective(on_ranks):
    @on_ranks
    def _(gpu, rank):
        every = of_all(LARGE)
        data = every[rank].to("cuda" if rank else "cpu", copy=True)
        dist.all_reduce(data)
        assert torch.equal(data.cpu(), every.sum(0))

        dist.all_gather_object(objects := [None] * SIZE, rank)
        assert objects == list(range(SIZE))


@needs_stand_in
def test_moves_go_by_ipc_and_nothing_through_pageable_memory(on_ranks):
    @on_ranks
    def _(gpu, rank):
        def setups():
            calls = ["cuIpcOpenMemHandle_v2", "cuMemAlloc_v2", "cuMemHostAlloc", "cuMemHostRegister_v2"]
            return [gpu.count(call) for call in calls]

        pageable = gpu.count("pageable bytes")
        for width in (SMALL, LARGE):
            every_collective(rank, width, torch.Tensor.cuda)

        # Small ones are left out, since a send and a receive that overlap take a second pinned buffer.
        after_first = setups()
        every_collective(rank, LARGE, torch.Tensor.cuda)

        assert gpu.count("imports") > 0 and setups() == after_first
        assert gpu.count("pageable bytes") == pageable


def test_ddp_averages_gradients_on_the_gpu(on_ranks):
    @on_ranks
    def _(gpu, rank):
        batches = torch.randn(3, SIZE, 4, 64).cuda()
        alone = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.Linear(512, 8)).cuda()
        replica = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.Linear(512, 8)).cuda()
        if rank == 0:
            replica.load_state_dict(alone.state_dict())
        replica = torch.nn.parallel.DistributedDataParallel(replica)

        for batch in batches:
            for model, inputs in [(alone, batch), (replica, batch[rank])]:
                model.zero_grad()
                model(inputs).square().mean().backward()

            for ours, expected in zip(replica.parameters(), alone.parameters(), strict=True):
                assert ours.grad.is_cuda
                torch.testing.assert_close(ours.grad.cpu(), expected.grad.cpu(), rtol=1e-3, atol=1e-5)
