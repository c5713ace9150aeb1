"""Meshes, endpoints and their errors."""

import asyncio
import contextvars
import importlib.util
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
from helpers import PATIENCE, AsyncWorker, Worker, is_gone, noise, on, pid_of, suspended

from actix_mesh.actor import (
    Actor,
    ActorMesh,
    current_actor_name,
    current_rank,
    current_size,
    endpoint,
    proc_mesh,
    serve,
    stats,
    this_proc,
)
from actix_mesh.errors import ActorError, DeliveryError, MeshError, SpawnError


class Journal(Actor):
    def __init__(self, first=None, *, name="unnamed"):
        self.entries = [] if first is None else [first, name]

    @endpoint
    def add(self, entry):
        self.entries.append(entry)

    @endpoint
    def read(self):
        return self.entries

    @endpoint
    def where(self):
        return dict(current_rank()), current_rank().rank, current_size()

    @endpoint
    def fail(self, error):
        raise error

    def private(self):
        return "not an endpoint"


class AsyncJournal(Journal):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.gate = asyncio.Event()

    @endpoint
    async def add_slowly(self, entry):
        self.entries.append(entry)
        await asyncio.sleep(0)

    @endpoint
    async def add_at_once(self, entry):
        asyncio.get_running_loop()
        self.entries.append(entry + 0)

    @endpoint
    async def wait(self, ranks):
        if current_rank().rank in ranks:
            await self.gate.wait()
        return current_rank().rank

    @endpoint
    async def open(self):
        self.gate.set()


both_kinds = pytest.mark.parametrize("cls", [Journal, AsyncJournal])


async def test_a_call_gives_a_value_mesh(procs, spawn):
    results = await spawn(procs, Journal).where.call()
    assert results.item(gpus=1) == ({"hosts": 0, "gpus": 1}, 1, {"hosts": 1, "gpus": 2})
    assert results.item(hosts=0, gpus=0)[1] == 0
    assert [(dict(point), point.rank) for point, _ in results] == [value[:2] for value in results.values()]
    with pytest.raises(ValueError, match="give an index for 'gpus'"):
        results.item()


async def test_any_dimensions_can_be_sliced():
    async with await proc_mesh(replicas=2, shards=2) as mesh:
        journals = await mesh.spawn("journal", Journal)
        assert (len(journals), journals.sizes) == (4, {"hosts": 1, "replicas": 2, "shards": 2})
        assert [rank for _, rank, _ in (await journals.slice(shards=1).where.call()).values()] == [1, 3]
        assert (await journals.slice(replicas=slice(1, None), shards=-2).where.call_one())[1] == 2
        with pytest.raises(ValueError, match="no dimension 'gpus'"):
            journals.slice(gpus=0)
        with pytest.raises(IndexError, match="shards=2 is out of range"):
            journals.slice(shards=2)


@pytest.mark.parametrize(("size", "error"), [(0, ValueError), (-1, ValueError), ("2", TypeError), (1.5, TypeError)])
def test_a_bad_size_is_named(size, error):
    with pytest.raises(error, match="gpus"):
        proc_mesh(gpus=size)


def test_an_option_is_not_taken_for_a_dimension():
    with pytest.raises(TypeError, match="'timeout' is not an option"):
        proc_mesh(gpus=2, timeout=60)


@both_kinds
def test_constructors_take_any_arguments(procs, spawn, cls):
    assert spawn(procs, cls, 7, name="x").read.call().get(PATIENCE).values() == [[7, "x"]] * 2


def test_endpoints_start_in_the_order_sent_however_they_are_sent(procs, spawn):
    journal = spawn(procs.slice(gpus=0), AsyncJournal)
    ways = [journal.add.broadcast, journal.add_slowly.call_one, journal.add.call, journal.add_slowly.broadcast]
    ways += [journal.add.choose, journal.add_slowly.stream, journal.add_at_once.broadcast]
    for number in range(3000):
        ways[number % len(ways)](number)  # the future is dropped, which must cancel nothing
    with pytest.raises(ActorError, match="TypeError"):
        journal.add_at_once.call_one(None).get(PATIENCE)
    assert journal.read.call_one().get(PATIENCE) == list(range(3000))


async def test_a_stream_gives_results_as_they_come(procs, spawn):
    journals = spawn(procs, AsyncJournal)
    results = []
    async for rank in journals.wait.stream([0]):
        results.append(rank)
        await journals.open.call()
    assert results == [1, 0]
    assert sorted(future.get(PATIENCE) for future in journals.wait.stream([])) == [0, 1]


def test_cancelling_one_result_cancels_the_rest_of_a_stream(procs, spawn):
    journals = spawn(procs, AsyncJournal)
    first, second = journals.wait.stream([0, 1])
    assert first.cancel()
    with pytest.raises(asyncio.CancelledError):
        first.get(PATIENCE)
    with pytest.raises(MeshError, match="stream was cancelled"):
        second.get(PATIENCE)
    journals.open.call().get(PATIENCE)


def test_choose_reaches_every_actor_and_call_one_wants_one(procs, spawn):
    journals = spawn(procs, Journal)
    assert {journals.where.choose().get(PATIENCE)[1] for _ in range(100)} == {0, 1}
    with pytest.raises(ValueError, match="has 2; slice it"):
        journals.read.call_one()
    with pytest.raises(AttributeError, match="'private' is not marked with @endpoint.*add, fail"):
        _ = journals.private


def test_choose_passes_over_what_is_gone():
    with proc_mesh(gpus=3).get(PATIENCE) as procs:
        workers = procs.spawn("worker", Worker).get(PATIENCE)
        dead, stopped, live = (workers.slice(gpus=rank) for rank in range(3))
        survivor = pid_of(live)

        os.kill(pid_of(dead), signal.SIGKILL)
        serve(procs.slice(gpus=0)).get(PATIENCE)
        stopped.stop().get(PATIENCE)
        assert {workers.run.choose(lambda _: os.getpid()).get(PATIENCE) for _ in range(40)} == {survivor}

        live.stop().get(PATIENCE)
        with pytest.raises(DeliveryError, match="not delivered"):
            workers.run.choose(print).get(PATIENCE)


async def test_an_async_endpoint_may_call_back_into_its_caller(procs, spawn):
    first, second = (spawn(procs.slice(gpus=rank), AsyncWorker) for rank in range(2))

    async def bounce(_, here, there, left):
        return [os.getpid(), *(await there.run.call_one(bounce, there, here, left - 1) if left else [])]

    pids = await first.run.call_one(bounce, first, second, 5)
    assert pids == pids[:2] * 3 and pids[0] != pids[1]
    assert await first.run.call_one(bounce, first, first, 2) == pids[:1] * 3


async def test_async_endpoints_have_a_whole_event_loop(procs, spawn):
    async def exercise(self):
        self.variable = getattr(self, "variable", None) or contextvars.ContextVar("variable", default=None)
        leaked = self.variable.get()
        self.variable.set("set")
        server = await asyncio.start_server(lambda _, writer: (writer.write(b"hello"), writer.close()), "127.0.0.1", 0)
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        greeting = await reader.read()
        writer.close()
        server.close()
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.Event().wait(), 0.01)
        return leaked, greeting, await asyncio.to_thread(lambda: current_rank().rank)

    workers = spawn(procs, AsyncWorker)
    for _ in range(2):
        assert (await workers.run.call(exercise)).values() == [(None, b"hello", 0), (None, b"hello", 1)]


def test_each_actor_has_its_own_thread():
    here = this_proc()
    workers = [here.spawn(name, Worker).get(PATIENCE) for name in ("left", "right")]
    sys.modules[__name__].meeting = threading.Barrier(2)

    def meet(_, module):
        sys.modules[module].meeting.wait(PATIENCE)
        return current_actor_name()

    calls = [worker.run.call_one(meet, __name__) for worker in workers]
    assert [call.get(PATIENCE) for call in calls] == ["left", "right"]
    for worker in workers:
        worker.stop().get(PATIENCE)


def test_meshes_are_arguments_and_results(procs, spawn):
    journals = spawn(procs, Journal)
    workers = spawn(procs)
    workers.run.call(lambda _, other: other.slice(**current_rank()).add.call_one(os.getpid()).get(), journals).get()
    assert journals.read.call().get(PATIENCE).values() == [[pid_of(workers.slice(gpus=rank))] for rank in range(2)]
    made = on(workers.slice(gpus=0), lambda _, mesh: mesh.spawn("made elsewhere", Journal, 1).get(), procs)
    assert made.read.call().get(PATIENCE).item(gpus=1) == [1, "unnamed"]
    made.stop().get(PATIENCE)


def test_values_of_any_kind_make_the_round_trip(procs, spawn):
    @dataclass
    class Local:
        number: int

    worker = spawn(procs.slice(gpus=0))
    cycle = []
    large = noise(20 << 20)
    cycle.append(cycle)

    def echo(value):
        return on(worker, lambda _, value: value, value)

    assert echo(Local(3)) == Local(3)
    assert echo("\udc80") == "\udc80"
    assert (back := echo(cycle))[0] is back
    assert np.array_equal(back := echo(large), large) and back.flags.writeable
    with pytest.raises(DeliveryError, match="over the limit"):
        echo(bytes(258 << 20))


def test_a_class_from_a_module_that_procs_cannot_import_goes_by_value(procs, spawn, tmp_path, monkeypatch):
    (tmp_path / "hidden.py").write_text(
        "from actix_mesh.actor import Actor, endpoint\n"
        "def double(x): return 2 * x\n"
        "class Hidden(Actor):\n"
        "    @endpoint\n"
        "    def get(self, x): return double(x)\n"
    )
    spec = importlib.util.spec_from_file_location("hidden", tmp_path / "hidden.py")
    monkeypatch.setitem(sys.modules, "hidden", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    assert spawn(procs, module.Hidden).get.call(4).get(PATIENCE).values() == [8, 8]


@both_kinds
@pytest.mark.parametrize(
    "raised", [KeyError("lost"), SystemExit("lost"), StopIteration("lost"), asyncio.CancelledError("lost")]
)
async def test_an_exception_arrives_and_the_actor_lives_on(procs, spawn, cls, raised):
    journal = spawn(procs.slice(gpus=1), cls, 1)
    with pytest.raises(ActorError, match=r"fail\(\) of actor .* raised") as caught:
        await journal.fail.call_one(raised)
    error = caught.value
    assert (error.type_name, error.message, type(error.exception)) == (type(raised).__name__, str(raised), type(raised))
    assert "in fail\n    raise error" in error.remote_traceback and error.remote_traceback.strip() in str(error)
    assert await journal.read.call_one() == [1, "unnamed"]


def test_what_cannot_be_pickled_fails_only_its_call(procs, spawn):
    worker = spawn(procs.slice(gpus=0))

    def raise_a_lock(_):
        raise RuntimeError(threading.Lock())

    with pytest.raises(TypeError, match="pickle"):
        worker.run.call_one(threading.Lock())
    with pytest.raises(ActorError, match="pickle"):
        on(worker, lambda _: threading.Lock())
    with pytest.raises(ActorError, match="RuntimeError") as caught:
        on(worker, raise_a_lock)
    assert caught.value.exception is None
    assert on(worker, lambda _: 5) == 5


async def test_one_failing_rank_fails_a_call_without_waiting_for_the_others(procs, spawn):
    async def collective(self):
        self.gate = asyncio.Event()
        if current_rank().rank == 1:
            raise ValueError("out of memory")
        await self.gate.wait()

    async def release(self):
        self.gate.set()

    workers = spawn(procs, AsyncWorker)
    with pytest.raises(ActorError, match=r"gpus=1 \(rank 1\) raised ValueError"):
        await workers.run.call(collective)
    await workers.run.call(release)


def test_a_failed_constructor_leaves_no_actor_and_frees_the_name(procs):
    class Picky(Journal):
        def __init__(self):
            assert current_rank().rank == 0, "only rank 0"

    with pytest.raises(ActorError, match="__init__.*only rank 0"):
        procs.spawn("picky", Picky).get(PATIENCE)
    journals = procs.spawn("picky", Journal).get(PATIENCE)
    with pytest.raises(SpawnError, match="picky"):
        procs.spawn("picky", Journal).get(PATIENCE)
    assert journals.read.call().get(PATIENCE).values() == [[], []]
    journals.stop().get(PATIENCE)


@both_kinds
def test_a_stopped_actor_has_handled_its_mail_and_refuses_more(procs, spawn, cls):
    journal = spawn(procs.slice(gpus=0), cls, 1)
    earlier = journal.read.call_one()
    journal.stop().get(PATIENCE)
    assert earlier.get(PATIENCE) == [1, "unnamed"]
    with pytest.raises(DeliveryError, match=r"read\(\) of actor .* not delivered") as caught:
        journal.read.call_one().get(PATIENCE)
    assert caught.value.undelivered


def test_an_endpoint_may_have_the_name_of_a_mesh_method(procs, spawn):
    class Motor(Actor):
        @endpoint
        def stop(self, **kwargs):
            return kwargs

    motors = spawn(procs, Motor)
    assert motors.stop.choose(timeout=3, args=1).get(PATIENCE) == {"timeout": 3, "args": 1}
    ActorMesh.stop(motors).get(PATIENCE)


def test_an_endpoint_may_not_take_a_private_name_of_the_mesh(procs):
    class Clash(Actor):
        @endpoint
        def _name(self):
            return "mine"

    with pytest.raises(ValueError, match="'_name'.*rename it"):
        procs.spawn("clash", Clash)


def test_a_death_fails_the_calls_to_that_proc_alone():
    with proc_mesh(gpus=2).get(PATIENCE) as mesh:
        workers = mesh.spawn("worker", Worker).get(PATIENCE)
        victim = workers.slice(gpus=0)
        survivor = workers.slice(gpus=1)
        pids = [pid_of(victim), pid_of(survivor)]
        with pytest.raises(DeliveryError, match="outcome unknown"):
            on(victim, lambda _: os.kill(os.getpid(), signal.SIGKILL))
        with pytest.raises(MeshError, match="not delivered"):
            workers.run.call(lambda _: None).get(PATIENCE)
        assert pid_of(survivor) == pids[1]
        assert stats()["children"] >= 1
    assert all(map(is_gone, pids))


def test_a_flood_of_broadcasts_waits_for_room_and_loses_nothing(procs, spawn):
    def count(self, data):
        self.total = getattr(self, "total", 0) + len(data)

    worker = spawn(procs.slice(gpus=0))
    data = noise(8 << 20).tobytes()
    flood = threading.Thread(target=lambda: [worker.run.broadcast(count, data) for _ in range(16)])
    with suspended(pid_of(worker)):
        flood.start()
        flood.join(0.5)
        assert flood.is_alive(), "128 MiB is more than a sender may hold back"
    flood.join()
    assert on(worker, lambda self: self.total) == 16 * len(data)


def test_a_stopped_actor_is_freed_even_from_a_cycle(procs, spawn, tmp_path):
    class Witness:
        def __del__(self):
            (tmp_path / "freed").touch()

    worker = spawn(procs.slice(gpus=0))
    on(worker, lambda self: vars(self).update(cycle=self, witness=Witness()))
    worker.stop().get(PATIENCE)
    assert (tmp_path / "freed").exists()


def test_a_thread_that_an_actor_starts_gets_no_wrong_rank(procs, spawn):
    def ask_in_a_thread(_):
        with ThreadPoolExecutor() as pool:
            assert pool.submit(contextvars.copy_context().run, current_rank).result().rank == 1
            return pool.submit(current_rank).exception()

    assert "copy_context" in str(spawn(procs).slice(gpus=1).run.call_one(ask_in_a_thread).get(PATIENCE))


def test_a_stop_waits_for_a_running_endpoint(procs, spawn):
    async def finish_later(_):
        for _ in range(100):
            await asyncio.sleep(0)
        return "finished"

    worker = spawn(procs.slice(gpus=0), AsyncWorker)
    running = worker.run.call_one(finish_later)
    worker.stop().get(PATIENCE)
    assert running.get(PATIENCE) == "finished"
