"""Which procs a process's groups run on. Each test has new processes, since a process's own proc lasts."""

import gc
import multiprocessing.connection
import os
import resource
import signal
import socket
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from unittest import mock

import cloudpickle
import pytest
from helpers import PATIENCE, TORCHRUN, Worker, run_python, thread_states, until, write_script

from actix_mesh import _native, rdma, store
from actix_mesh.actor import proc_mesh, this_proc
from actix_mesh.errors import RankGoneError

torch = pytest.importorskip("torch")
dist = torch.distributed

TIMEOUT = timedelta(seconds=PATIENCE)
LARGE = 100_003
SECRET = {"ACTIX_MESH_SECRET": "the user's"}


def thread_names():
    names = []
    for task in Path("/proc/self/task").iterdir():
        try:
            names.append((task / "comm").read_text().strip())
        except (FileNotFoundError, ProcessLookupError):
            continue
    return names


def procs_here():
    """Each proc has one I/O thread. Tokio gives the threads that help it another name."""
    return thread_names().count("mesh-io")


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def init(path, rank, size, backend="actix_mesh"):
    import actix_mesh.torch  # noqa: F401

    dist.init_process_group(backend, f"file://{path}", TIMEOUT, size, rank)


def check_all_reduce(group=None):
    data = torch.ones(LARGE)
    dist.all_reduce(data, group=group, async_op=True).get_future().wait()
    assert data.eq(dist.get_world_size(group)).all()


def check_store():
    store.initialize(memory_limit="16 MiB").get(PATIENCE)
    store.put("key", torch.ones(LARGE)).get(PATIENCE)
    assert store.get("key").get(PATIENCE).sum() == LARGE


def run_rank(pickled, rank, env, pipe):
    os.environ.update(env, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    try:
        cloudpickle.loads(pickled)(rank)
        if dist.is_initialized():
            dist.barrier()
            dist.destroy_process_group()
        pipe.send(None)
    except BaseException:
        pipe.send(traceback.format_exc())


def on_new_ranks(size, env=None):
    """A decorator that runs its function in so many new processes."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])

    def run(function):
        ranks = []
        pipes = []
        for rank in range(size):
            ours, theirs = context.Pipe()
            ranks.append(context.Process(target=run_rank, args=(cloudpickle.dumps(function), rank, env or {}, theirs)))
            ranks[-1].start()
            theirs.close()
            pipes.append(ours)

        try:
            while pipes:
                for pipe in multiprocessing.connection.wait(pipes):
                    failure = pipe.recv()
                    assert failure is None, failure
                    pipes.remove(pipe)
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()

    return run


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_subgroups_cost_no_thread_descriptor_or_buffer(transport):
    # A store in a file is polled, which would take most of the time.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    _server = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())

    @on_new_ranks(4, {"ACTIX_RDMA_TRANSPORTS": transport})
    def _(rank):
        import actix_mesh.torch  # noqa: F401

        def buffers():
            return rdma.stats()["allocated"]

        def all_reduce_at_once(groups):
            works = [dist.all_reduce(torch.ones(LARGE), group=group, async_op=True) for group in groups]
            for future, group in zip([work.get_future() for work in works], groups, strict=True):
                assert future.wait()[0].eq(group.size()).all()

        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        buffers_before = buffers()
        dist.init_process_group("actix_mesh", None, TIMEOUT, 4, rank, dist.TCPStore("127.0.0.1", port, timeout=TIMEOUT))
        check_all_reduce()
        threads_before = len(thread_names())
        descriptors_before = descriptors()

        groups = [dist.new_group() for _ in range(200)]
        groups += [dist.new_group(ranks) for ranks in ([0, 1], [1, 2, 3], [0, 3]) * 5]
        groups = [group for group in groups if group != dist.GroupMember.NON_GROUP_MEMBER]
        all_reduce_at_once(groups)

        # A few threads that complete futures are kept, and so are some connections and scratch buffers.
        assert procs_here() == 1
        assert descriptors() <= descriptors_before + 100
        until(lambda: len(thread_names()) <= threads_before + 8 and buffers() <= buffers_before + (16 << 20))

        destroyed = [weakref.ref(group) for group in groups]
        while groups:
            dist.destroy_process_group(groups.pop())
        gc.collect()
        assert not any(group() for group in destroyed)
        until(lambda: len(thread_names()) <= threads_before and buffers() == buffers_before)


def test_a_group_counts_only_its_own_bytes(tmp_path):
    @on_new_ranks(2)
    def _(rank):
        init(tmp_path / "store", rank, 2)
        used = dist.new_group()
        unused = dist.new_group()

        dist.broadcast(torch.ones(LARGE), 0, group=used)
        check_store()

        assert sum(used.bytes_read().values()) == (4 * LARGE if rank == 1 else 0)
        assert not any(unused.bytes_read().values())


def test_overlapping_groups_beside_another_backend_share_one_proc(tmp_path):
    @on_new_ranks(4)
    def _(rank):
        init(tmp_path / "store", rank, 4, "gloo")
        for ranks in [0, 1], [2, 3], [0, 2], [1, 3], [0, 1, 2, 3]:
            group = dist.new_group(ranks, backend="actix_mesh")
            if rank in ranks:
                check_all_reduce(group)
        assert procs_here() == 1


def test_one_groups_futures_do_not_wait_for_anothers(tmp_path):
    @on_new_ranks(2)
    def _(rank):
        init(tmp_path / "store", rank, 2)
        slow = dist.new_group()
        if rank == 0:
            held_up = dist.all_reduce(torch.ones(1), group=slow, async_op=True).get_future()
        check_all_reduce()
        dist.barrier()
        if rank == 0:
            held_up.wait()
        else:
            dist.all_reduce(torch.ones(1), group=slow)


def test_a_future_completes_though_no_thread_can_be_started(tmp_path):
    @on_new_ranks(2)
    def _(rank):
        init(tmp_path / "store", rank, 2)
        with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError("can't start new thread")):
            check_all_reduce()
        check_all_reduce()


@pytest.mark.parametrize("env", [{}, SECRET], ids=["no secret", "secret"])
def test_ranks_that_are_threads_of_one_process_have_a_proc_each(env):
    @on_new_ranks(1, env)
    def _(_rank):
        from actix_mesh.torch import ProcessGroup

        def total(store, rank):
            group = ProcessGroup(store, rank, 2, TIMEOUT)
            group.allreduce([data := torch.ones(1)]).wait()
            return data.item()

        with ThreadPoolExecutor(2) as threads:
            for _ in range(2):
                assert list(threads.map(total, [dist.HashStore()] * 2, [0, 1])) == [2, 2]


@pytest.mark.parametrize("env", [{}, SECRET], ids=["no secret", "secret"])
def test_the_store_and_actors_take_the_groups_proc_and_outlast_the_group(tmp_path, env):
    @on_new_ranks(2, env)
    def _(rank):
        init(tmp_path / "first", rank, 2)
        if rank == 0:
            check_store()
            worker = this_proc().spawn("worker", Worker).get(PATIENCE)
        check_all_reduce(dist.new_group())
        dist.destroy_process_group()

        init(tmp_path / "second", rank, 2)
        check_all_reduce()
        if rank == 0:
            assert store.exists("key").get(PATIENCE)
            assert worker.run.call_one(lambda _: 7).get(PATIENCE) == 7
        assert procs_here() == 1


def test_groups_take_the_stores_proc_if_the_ranks_have_one_secret(tmp_path):
    @on_new_ranks(3, SECRET)
    def _(rank):
        if rank != 1:
            check_store()
        init(tmp_path / "store", rank, 3)
        check_all_reduce(dist.new_group())
        assert procs_here() == 1


def test_groups_take_the_stores_proc_with_no_secret_given(tmp_path):
    @on_new_ranks(2)
    def _(rank):
        check_store()
        init(tmp_path / "store", rank, 2)
        for _ in range(3):
            check_all_reduce(dist.new_group())
        assert procs_here() == 1

        dist.barrier()
        dist.destroy_process_group()
        assert [proc.id for proc in _native.GroupProc.running()] == [_native.own_proc_id()]
        assert store.exists("key").get(PATIENCE)


def test_a_proc_that_only_groups_use_hosts_no_actors(tmp_path):
    @on_new_ranks(2)
    def _(rank):
        from actix_mesh.actor import ProcMesh
        from actix_mesh.errors import SpawnError

        init(tmp_path / "store", rank, 2)
        dist.all_gather_object(ids := [None] * 2, _native.GroupProc.running()[0].id)
        if rank == 0:
            with pytest.raises(SpawnError, match="serves only torch.distributed groups"):
                ProcMesh({"hosts": 1}, ids[1:]).spawn("worker", Worker).get(PATIENCE)


def test_a_setting_that_changes_after_the_first_group_has_its_effect(tmp_path):
    @on_new_ranks(2)
    def _(rank):
        init(tmp_path / "store", rank, 2)
        os.environ["ACTIX_RDMA_TRANSPORTS"] = "tcp"
        buffer = rdma.RDMABuffer(bytearray(8))
        assert buffer.transport == "tcp"

        group = dist.new_group()
        check_all_reduce(group)
        assert [name for name, count in group.bytes_read().items() if count] == ["tcp"]
        check_all_reduce()


def test_ranks_that_cannot_see_each_others_files_exchange_a_secret_that_actors_never_get(tmp_path):
    @on_new_ranks(2)
    def _(rank):
        from actix_mesh.torch import _secrets

        _secrets.OF_HOST = _secrets.Secret(f"that of rank {rank}", "host")  # as between containers
        init(tmp_path / "store", rank, 2)
        check_all_reduce(dist.new_group())
        (of_groups,) = (proc.id for proc in _native.GroupProc.running() if proc.secret_id != "host")

        check_store()
        assert _native.own_proc_id() != of_groups and procs_here() == 2


@pytest.mark.parametrize("env", [{}, SECRET], ids=["no secret", "secret"])
def test_a_rank_that_was_taken_for_dead_can_join_the_next_world(tmp_path, env):
    @on_new_ranks(2, env | {"ACTIX_MESH_LIVENESS": "5s"})
    def _(rank):
        init(tmp_path / "first", rank, 2)
        check_store()
        dist.all_gather_object(pids := [None] * 2, os.getpid())
        if rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        else:
            until(lambda: set(thread_states(pids[1])) == {"T"})
            try:
                with pytest.raises(RankGoneError):
                    dist.barrier()
            finally:
                os.kill(pids[1], signal.SIGCONT)
        dist.destroy_process_group()

        init(tmp_path / "second", rank, 2)
        for _ in range(3):
            check_all_reduce(dist.new_group())
        assert procs_here() == 2


def test_spawned_procs_run_their_groups_on_their_own_procs(tmp_path):
    def train(_):
        from actix_mesh.actor import current_rank

        for world in "first", "second":
            init(tmp_path / world, current_rank().rank, 2)
            check_all_reduce(dist.new_group())
            count = procs_here()
            dist.destroy_process_group()
        return count

    with proc_mesh(gpus=2).get(PATIENCE) as procs:
        workers = procs.spawn("worker", Worker).get(PATIENCE)
        assert workers.run.call(train).get(PATIENCE).values() == [1, 1]


def test_procs_that_stop_with_live_groups_warn_of_nothing(tmp_path, capfd, caplog):
    def train(_):
        from actix_mesh.actor import current_rank

        init(tmp_path / "store", current_rank().rank, 3)
        for _ in range(5):
            check_all_reduce(dist.new_group())

    with proc_mesh(gpus=3).get(PATIENCE) as procs:
        procs.spawn("worker", Worker).get(PATIENCE).run.call(train).get(PATIENCE)

    assert "WARN" not in "".join(capfd.readouterr()) + caplog.text


@pytest.mark.parametrize(("first", "procs"), [("join", 1), ("group", 2)])
def test_a_launchers_ranks_may_join_before_or_after_their_first_group(tmp_path, first, procs):
    script = """
        import sys
        from pathlib import Path

        import torch, torch.distributed as dist, actix_mesh.torch
        from actix_mesh import store
        from actix_mesh.actor import join

        if sys.argv[1] == "join":
            join().get()
        dist.init_process_group("actix_mesh")
        if sys.argv[1] == "group":
            join().get()

        if dist.get_rank() == 0:
            store.initialize().get()
            store.put("key", 7).get()
        dist.barrier(dist.new_group())
        assert store.get("key").get() == 7
        dist.barrier()

        names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
        assert names.count("mesh-io\\n") == int(sys.argv[2])
    """
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        rendezvous = f"127.0.0.1:{free.getsockname()[1]}"

    ended = run_python(
        *TORCHRUN, write_script(tmp_path, script), first, procs, env={"ACTIX_MESH_RENDEZVOUS": rendezvous}
    )
    assert "Traceback" not in ended.stderr
