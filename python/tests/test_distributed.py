"""The torch.distributed backend. Three ranks are started once, and each test runs a function on all of them."""

import itertools
import multiprocessing
import os
import traceback
from datetime import timedelta
from pathlib import Path

import cloudpickle
import pytest
from helpers import PATIENCE, run_python, until, write_script

from actix_mesh.errors import GroupDeadlineError, GroupError, RankGoneError

torch = pytest.importorskip("torch")
dist = torch.distributed
ReduceOp = dist.ReduceOp

SIZE = 3
LARGE = 100_003
TIMEOUT = timedelta(seconds=PATIENCE)
_stores = itertools.count()


def serve(rank, pipe):
    import actix_mesh.torch  # noqa: F401

    torch.set_num_threads(1)
    while True:
        function, store = cloudpickle.loads(pipe.recv_bytes())
        try:
            if store:
                dist.init_process_group("actix_mesh", store, TIMEOUT, SIZE, rank)
            function(rank)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())
        if dist.is_initialized():
            dist.destroy_process_group()


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    """A decorator that runs its function on every rank, in a new world unless `join` is false."""
    context = multiprocessing.get_context("spawn")
    folder = tmp_path_factory.mktemp("stores")
    pipes = [context.Pipe() for _ in range(SIZE)]
    ranks = [context.Process(target=serve, args=(rank, pipes[rank][1]), daemon=True) for rank in range(SIZE)]
    for rank, (_, theirs) in zip(ranks, pipes, strict=True):
        rank.start()
        theirs.close()

    def run(function, join=True):
        order = cloudpickle.dumps((function, join and f"file://{folder}/{next(_stores)}"))
        for pipe, _ in pipes:
            pipe.send_bytes(order)
        failures = [f"rank {rank}: {failure}" for rank, (pipe, _) in enumerate(pipes) if (failure := pipe.recv())]
        assert not failures, "\n".join(failures)

    yield run
    for rank in ranks:
        rank.kill()
        rank.join()


def values(seed, *shape, dtype=torch.float32):
    """Small whole numbers, so that sums and products are exact in any order."""
    return torch.randint(0 if dtype is torch.bool else 1, 5, shape, generator=torch.Generator().manual_seed(seed)).to(
        dtype
    )


def of_all(*shape, **options):
    return torch.stack([values(rank, *shape, **options) for rank in range(SIZE)])


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_reductions_of_every_dtype(on_ranks):
    @on_ranks
    def _(rank):
        dtypes = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool]
        for dtype in [*dtypes, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]:
            for count in (0, 5, LARGE):
                every = of_all(count, dtype=dtype).double()
                cases = [(ReduceOp.SUM, every.sum(0)), (ReduceOp.PRODUCT, every.prod(0))]
                cases += [(ReduceOp.MIN, every.amin(0)), (ReduceOp.MAX, every.amax(0))]
                for op, expected in cases + [(ReduceOp.AVG, every.sum(0) / SIZE)] * (dtype is not torch.bool):
                    data = values(rank, count, dtype=dtype)
                    dist.all_reduce(data, op)
                    same(data, expected.to(dtype))
        data = torch.tensor(1 << rank)
        dist.all_reduce(data, ReduceOp.BOR)
        assert data == 7
        data = torch.tensor([rank + 1j])
        dist.reduce(data, 1)
        assert data == (3 + 3j if rank == 1 else rank + 1j)
        assert any(dist.group.WORLD.bytes_read().values())


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("width", [4, LARGE // 3])
def test_every_collective_moves_the_right_elements(on_ranks, width, strided):
    @on_ranks
    def _(rank):
        def laid_out(tensor):
            return torch.stack([tensor, -tensor], dim=-1)[..., 0] if strided else tensor.clone()

        def room(*shape):
            return laid_out(values(99, *shape, width))

        every = of_all(SIZE, width)
        ours = laid_out(every[rank])
        dist.all_reduce(data := laid_out(ours))
        same(data, every.sum(0))
        dist.broadcast(data := laid_out(ours), 2)
        same(data, every[2])
        dist.all_gather(parts := [room(other + 1) for other in range(SIZE)], ours[: rank + 1])
        same(parts, [every[other, : other + 1] for other in range(SIZE)])
        dist.all_gather_into_tensor(data := room(SIZE * SIZE), ours)
        same(data, every.flatten(0, 1))
        dist.reduce_scatter(data := room(), list(ours))
        same(data, every.sum(0)[rank])
        dist.reduce_scatter_tensor(data := room(1), ours, ReduceOp.MAX)
        same(data[0], every.amax(0)[rank])
        dist.gather(ours, parts := [room(SIZE) for _ in range(SIZE)] if rank == 1 else None, 1)
        same(parts, list(every) if rank == 1 else None)
        dist.scatter(data := room(), list(ours) if rank == 2 else None, 2)
        same(data, every[2, rank])
        dist.all_to_all(parts := [room() for _ in range(SIZE)], list(ours))
        same(parts, list(every[:, rank]))
        dist.all_to_all_single(data := room(SIZE), ours)
        same(data, every[:, rank])
        dist.all_to_all_single(data := room(SIZE * rank), ours, [rank] * SIZE, [0, 1, 2])
        same(data, every[:, [slice(0), slice(1), slice(1, 3)][rank]].flatten(0, 1))
        dist.all_reduce_coalesced(parts := [laid_out(ours), laid_out(ours[0])])
        same(parts, [every.sum(0), every.sum(0)[0]])
        same(ours, every[rank])


def test_objects_and_functional_collectives(on_ranks):
    @on_ranks
    def _(rank):
        from torch.distributed import _functional_collectives as functional

        texts = ["é" * LARGE * other for other in range(SIZE)]
        dist.all_gather_object(got := [None] * SIZE, texts[rank])
        assert got == texts
        dist.broadcast_object_list(got := [{"from": rank}], 1)
        assert got == [{"from": 1}]
        dist.scatter_object_list(got := [None], texts, 0)
        assert got == [texts[rank]]
        dist.gather_object(rank, got := [None] * SIZE if rank == 0 else None)
        assert rank or got == [0, 1, 2]
        same(functional.all_reduce(values(rank, 9), "sum", dist.group.WORLD) + 0, of_all(9).sum(0))


def test_receives_match_by_tag_and_tell_the_sender(on_ranks):
    @on_ranks
    def _(rank):
        if rank:
            works = [dist.isend(values(10 * rank + tag, 2, LARGE).t(), 0, tag=tag) for tag in (1, 2)]
            assert all(work.wait() for work in works)
        else:
            senders = set()
            data = torch.empty(2, LARGE).t()
            for tag in (2, 2, 1, 1):
                senders.add((sender := dist.recv(data, tag=tag), tag))
                same(data, values(10 * sender + tag, 2, LARGE).t())
            assert len(senders) == 4
        ring = [dist.P2POp(dist.isend, values(rank, LARGE), (rank + 1) % SIZE)]
        ring.append(dist.P2POp(dist.irecv, data := torch.empty(LARGE), (rank - 1) % SIZE))
        assert all(work.wait() for work in dist.batch_isend_irecv(ring))
        same(data, values((rank - 1) % SIZE, LARGE))


def test_async_work_goes_on_by_itself(on_ranks):
    @on_ranks
    def _(rank):
        polled, awaited, forgotten = (values(rank, LARGE) for _ in range(3))
        if rank:
            dist.recv(torch.empty(0), 0)
        dist.all_reduce(forgotten, async_op=True)
        work = dist.all_reduce(polled, async_op=True)
        future = dist.all_reduce(awaited, async_op=True).get_future()
        if rank == 0:
            assert not work.is_completed() and not future.done()
            for other in (1, 2):
                dist.send(torch.empty(0), other)
        while not work.is_completed():
            os.sched_yield()
        assert work.is_success()
        chained = future.then(lambda done: dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0])
        same([forgotten, polled, chained.wait() / SIZE], [of_all(LARGE).sum(0)] * 3)

        # An older torch can't take back a ban on resizing.
        if hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
            polled.untyped_storage().resize_(0)


def test_subgroups_do_not_mix(on_ranks):
    @on_ranks
    def _(rank):
        groups = {ranks: dist.new_group(list(ranks)) for ranks in [(0, 1), (1, 2), (0, 1, 2), (2,)]}
        ours = [(ranks, values(rank, LARGE)) for ranks in groups if rank in ranks]
        order = reversed(ours) if rank == 1 else ours
        for work in [dist.all_reduce(data, group=groups[ranks], async_op=True) for ranks, data in order]:
            work.wait()
        for ranks, data in ours:
            same(data, of_all(LARGE)[list(ranks)].sum(0))


def test_one_ranks_mistake_fails_all_and_the_group_goes_on(on_ranks):
    @on_ranks
    def _(rank):
        mistakes = [
            (lambda: dist.all_reduce(torch.ones(5)), GroupError, "of 5 F32"),
            (lambda: dist.all_reduce(torch.ones(4).int()), GroupError, "of 4 I32"),
            (lambda: dist.barrier(), GroupError, "barrier"),
            (lambda: dist.all_reduce(torch.ones(1, 4).to_sparse_csr()), ValueError, "dense CPU and CUDA tensors"),
            (lambda: dist.all_reduce(torch.ones(1).expand(4)), ValueError, "expanded"),
            (lambda: dist.all_reduce(torch.ones(4).to(torch.float8_e5m2)), ValueError, "not defined for"),
            (lambda: dist.all_gather_into_tensor(torch.ones(4), torch.ones(1)), ValueError, "split evenly"),
            (lambda: dist.all_to_all_single(torch.ones(3), torch.ones(3), [1, 1, 2]), ValueError, "split sizes"),
        ]
        for mistake, own_error, reason in mistakes:
            with pytest.raises(own_error if rank == 1 else GroupError, match=reason):
                mistake() if rank == 1 else dist.all_reduce(torch.ones(4))
        with pytest.raises(RuntimeError, match="disagree"):
            dist.all_reduce(torch.ones(rank), async_op=True).get_future().wait()
        with pytest.raises(GroupDeadlineError):
            dist.irecv(torch.ones(1), tag=9).wait(timedelta(milliseconds=20))
        dist.all_reduce(data := torch.ones(4))
        same(data, torch.full((4,), 3.0))


def test_dtypes_that_move_as_bytes_must_agree(on_ranks):
    @on_ranks
    def _(rank):
        with pytest.raises(GroupError, match=r"disagree.*torch\.bool"):
            dist.broadcast(values(rank, 4, dtype=torch.bool if rank == 1 else torch.uint8), 0)
        dist.broadcast(data := values(rank, 4, dtype=torch.bool), 0)
        same(data, values(0, 4, dtype=torch.bool))


@pytest.mark.parametrize("floats", [(8,), (4, 2)])
def test_ranks_must_agree_on_complex_against_float(on_ranks, floats):
    @on_ranks
    def _(rank):
        from torch.distributed import _functional_collectives as functional

        def data(rows=1):
            return torch.ones(rows, 4, dtype=torch.complex64) if rank == 1 else torch.ones(rows, *floats)

        def parts():
            return [data() for _ in range(SIZE)]

        calls = [
            lambda: dist.all_reduce(data()),
            lambda: dist.all_reduce(tensor=data(), async_op=True).wait(),
            lambda: dist.all_reduce_coalesced([data(), data()]),
            lambda: functional.all_reduce(data(), "sum", dist.group.WORLD) + 0,
            lambda: dist.broadcast(data(), 0),
            lambda: dist.reduce(data(), 0),
            lambda: dist.all_gather(parts(), data()),
            lambda: dist.all_gather_into_tensor(data(SIZE), data()),
            lambda: dist.gather(data(), parts() if rank == 0 else None, 0),
            lambda: dist.scatter(data(), parts() if rank == 0 else None, 0),
            lambda: dist.reduce_scatter_tensor(data(), data(SIZE)),
            lambda: dist.all_to_all(parts(), parts()),
            lambda: dist.all_to_all_single(data(SIZE), data(SIZE)),
        ]
        for call, inference in itertools.product(calls, [False, True]):
            with torch.inference_mode(inference), pytest.raises(GroupError, match="disagree.*complex"):
                call()


def test_complex_numbers_agree_whether_a_call_is_functional_or_not(on_ranks):
    """So it is when only some ranks run compiled code."""

    @on_ranks
    def _(rank):
        from torch.distributed import _functional_collectives as functional

        def data(seed=rank, rows=1):
            return values(seed, rows, 4) * (1 + 2j)

        if rank == 1:
            total = functional.all_reduce(data(), "sum", dist.group.WORLD)
            first = functional.broadcast(data(), 0, dist.group.WORLD)
            gathered = functional.all_gather_tensor(data(), 0, dist.group.WORLD)
        else:
            dist.all_reduce(total := data())
            dist.broadcast(first := data(), 0)
            dist.all_gather_into_tensor(gathered := data(rows=SIZE), data())

        every = torch.cat([data(other) for other in range(SIZE)])
        same([total + 0, first + 0, gathered + 0], [every.sum(0, keepdim=True), data(0), every])


def test_sparse_sums_have_the_same_bits_everywhere_and_must_agree(on_ranks):
    @on_ranks
    def _(rank):
        with pytest.raises(GroupError, match=r"disagree.*sparse all_reduce of torch.float32 \[5\]"):
            dist.all_reduce(torch.ones(5 if rank == 1 else 4).to_sparse())
        with pytest.raises(ValueError, match="can only be summed"):
            dist.all_reduce(torch.ones(4).to_sparse(), ReduceOp.MAX)

        # The call doesn't wait for the other ranks, and the sum is made though nobody waits for it.
        every = torch.randn(SIZE, 1000, generator=torch.Generator().manual_seed(0)).relu()
        if rank:
            dist.recv(torch.empty(0), 0)
        work = dist.all_reduce(data := every[rank].to_sparse(), async_op=True)
        for other in (1, 2) if rank == 0 else ():
            dist.send(torch.empty(0), other)
        until(work.is_completed)

        torch.testing.assert_close(data.to_dense(), every.sum(0))
        dist.broadcast(first := data.to_dense(), 0)
        same(data.to_dense(), first)


def test_a_monitored_barrier_names_every_late_rank_to_all(on_ranks):
    @on_ranks
    def _(rank):
        world = dist.group.WORLD
        if rank:
            dist.barrier()
        with pytest.raises(GroupDeadlineError, match=r"ranks \[1, 2\] did not reach"):
            world.monitored_barrier(timedelta(milliseconds=20))
        if rank == 0:
            dist.barrier()
        world.monitored_barrier(TIMEOUT)


def test_a_group_splits(on_ranks):
    @on_ranks
    def _(rank):
        with pytest.raises(ValueError, match="different ranks"):
            dist.group.WORLD.split_group([0, SIZE])

        ends = dist.group.WORLD.split_group([2, 0], group_name="ends")
        assert (ends is None) == (rank == 1)
        if ends is not None:
            assert (ends.rank(), ends.size(), ends.group_name) == (rank // 2, 2, "ends")
            ends.allreduce([data := values(rank, 9)]).wait()
            same(data, of_all(9)[::2].sum(0))
            ends.shutdown()


def test_lists_of_backends(on_ranks):
    @on_ranks
    def _(rank):
        for backends in "cpu:actix_mesh", "cuda:actix_mesh,cpu:actix_mesh", "cpu:actix_mesh,cuda:nccl":
            group = dist.new_group(backend=backends)
            dist.all_reduce(data := values(rank, 9), group=group)
            same(data, of_all(9).sum(0))
            assert len(group._device_types) == backends.count("actix_mesh")

        group = dist.new_group(backend="cuda:actix_mesh,cpu:gloo")
        for call in dist.all_reduce, lambda data, group: dist.send(data, (rank + 1) % SIZE, group):
            with pytest.raises(ValueError, match=r'takes no cpu tensors.*new_group\(backend="gloo"\)'):
                call(torch.ones(1), group=group)


def test_ddp_reports_a_rank_that_has_gone(on_ranks):
    @on_ranks
    def _(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4), find_unused_parameters=True)
        model(torch.ones(4)).sum().backward()
        if rank != 2:
            with pytest.raises(RuntimeError, match="rank 2 is gone"):
                model(torch.ones(4)).sum().backward()
            with pytest.raises(RankGoneError, match="rank 2"):
                dist.barrier()


def test_one_store_serves_one_world_after_another(on_ranks, tmp_path):
    def rejoin(rank):
        store = dist.FileStore(str(tmp_path / "store"), SIZE)
        for secret in ("", "the user's", ""):
            os.environ["ACTIX_MESH_SECRET"] = secret
            dist.init_process_group("actix_mesh", store=store, rank=rank, world_size=SIZE, timeout=TIMEOUT)
            dist.barrier()
            dist.destroy_process_group()

    on_ranks(rejoin, join=False)


@pytest.mark.parametrize("setting", [("ACTIX_MESH_SECRET", "only here"), ("ACTIX_RDMA_TRANSPORTS", "pigeon")])
def test_a_bad_setting_on_one_rank_fails_the_join_on_all(on_ranks, tmp_path, setting):
    def join(rank):
        with pytest.MonkeyPatch.context() as patch, pytest.raises((GroupError, ValueError), match=setting[0]):
            patch.delenv("ACTIX_MESH_SECRET", raising=False)
            if rank == 1:
                patch.setenv(*setting)
            store = dist.FileStore(str(tmp_path / "store"), -1)
            dist.init_process_group("actix_mesh", store=store, rank=rank, world_size=SIZE, timeout=TIMEOUT)

    on_ranks(join, join=False)


def torchrun(ranks, *args, **options):
    launch = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    meet = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    return run_python(*launch, *meet, *args, env={"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}, **options)


def test_ddp_trains_to_the_same_parameters_as_on_gloo(tmp_path):
    example = Path(__file__).parents[2] / "examples/python/ddp.py"
    # A thread of gloo's may still be freeing tensors as the interpreter shuts down, which aborts the process.
    with_no_shutdown = f"""
        import os, runpy, sys
        runpy.run_path({str(example)!r}, run_name="__main__")
        sys.stdout.flush()
        os._exit(0)
    """

    trained = {}
    for backend, script in ("actix_mesh", example), ("gloo", write_script(tmp_path, with_no_shutdown)):
        output = torchrun(3, script, "--backend", backend, "--steps", 20, "--save", tmp_path / backend).stdout
        losses = [float(line.split()[-1]) for line in output.splitlines() if line.startswith("step")]
        assert losses[-1] < losses[0] / 2
        trained[backend] = torch.load(tmp_path / backend)
    torch.testing.assert_close(trained["actix_mesh"], trained["gloo"], rtol=1e-4, atol=1e-5)


def test_ranks_may_exit_without_destroying_the_group(tmp_path):
    script = """
        import torch, torch.distributed as dist, actix_mesh.torch
        dist.init_process_group("actix_mesh")
        pending = dist.irecv(torch.ones(1)).get_future()
        dist.all_reduce(data := torch.ones(10_000))
        assert data.sum() == 20_000
    """
    assert "Traceback" not in torchrun(2, write_script(tmp_path, script)).stderr
