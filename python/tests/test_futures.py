"""Awaiting, blocking, timing out and cancelling."""

import asyncio
import contextlib
import gc
import os
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import PATIENCE, noise, on, pid_of, suspended

from actix_mesh import store
from actix_mesh.actor import current_rank
from actix_mesh.errors import ActorError, MeshError


@pytest.fixture
def worker(procs, spawn):
    return spawn(procs.slice(gpus=0))


@pytest.fixture
def ctrl_c_raises():
    """Even in a job that was started with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def fuse(ctrl_c_raises, tmp_path):
    (path := tmp_path / "fuse").touch()
    return path


def interrupt_once(fuse, value):
    if fuse.exists():
        fuse.unlink()
        signal.raise_signal(signal.SIGINT)
    return value


class Interrupting:
    """Unpickles as `value`, with a Ctrl-C in the middle of the first try."""

    def __init__(self, fuse, value):
        self.arguments = fuse, value

    def __reduce__(self):
        return interrupt_once, self.arguments


def square(_, number):
    return number * number


async def test_a_future_can_be_awaited_gathered_and_blocked_on_inside_a_loop(worker):
    futures = [worker.run.call_one(square, number) for number in range(200)]
    assert futures[3].get(PATIENCE) == await futures[3] == await asyncio.create_task(futures[3]) == 9
    assert await asyncio.gather(*futures) == [number * number for number in range(200)]
    assert await asyncio.wait_for(worker.run.call_one(lambda _: (1, 2)), PATIENCE) == (1, 2)


def test_threads_and_loops_can_share_one_future(worker):
    with ThreadPoolExecutor(8) as pool:
        with suspended(pid_of(worker)):
            future = worker.run.call_one(lambda _: [os.urandom(8)])

            async def wait():
                return await future

            waits = [pool.submit(future.get) for _ in range(4)] + [pool.submit(asyncio.run, wait()) for _ in range(4)]
        assert all(wait.result(PATIENCE) is future.get() for wait in waits)


def test_a_get_that_times_out_cancels_nothing(worker):
    with suspended(pid_of(worker)):
        future = worker.run.call_one(square, 5)
        with pytest.raises(TimeoutError) as caught:
            future.get(timeout=0.01)
        assert isinstance(caught.value, MeshError) and not future.done()
    assert future.get(float("inf")) == 25 and future.done() and not future.cancel()
    for bad in (-1, float("nan")):
        with pytest.raises(ValueError, match="timeout"):
            future.get(bad)


def test_waiting_releases_the_gil_and_yields_to_ctrl_c(worker, ctrl_c_raises):
    with suspended(pid_of(worker)):
        future = worker.run.call_one(square, 6)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
            future.get()
    assert future.get(PATIENCE) == 36


@pytest.mark.parametrize("way", ["call_one", "choose", "call", "stream"])
def test_ctrl_c_while_a_reply_is_unpickled_loses_nothing(worker, fuse, way):
    value = os.urandom(16)
    started = getattr(worker.run, way)(lambda _: Interrupting(fuse, value))
    future = next(started) if way == "stream" else started
    with pytest.raises(KeyboardInterrupt):
        future.get(PATIENCE)
    result = future.get(PATIENCE)
    assert (result.item() if way == "call" else result) == value and result is future.get()


def test_ctrl_c_while_a_stored_value_is_unpickled_loses_nothing(running, fuse):
    value = os.urandom(16)
    store.put("key", Interrupting(fuse, value)).get(PATIENCE)
    future = store.get("key")
    with pytest.raises(KeyboardInterrupt):
        future.get(PATIENCE)
    assert future.get(PATIENCE) == value


def test_ctrl_c_while_a_pull_is_reported_loses_nothing(running, fuse, monkeypatch):
    def clear_autocast_cache():
        if threading.current_thread() is threading.main_thread():
            interrupt_once(fuse, None)

    weight = noise(64)
    dest = noise(64)
    publisher = store.publisher("policy", {"w": weight}).get(PATIENCE)
    subscriber = store.subscriber("policy", {"w": dest}).get(PATIENCE)
    monkeypatch.setattr(pytest.importorskip("torch"), "clear_autocast_cache", clear_autocast_cache)
    future = subscriber.pull()
    with pytest.raises(KeyboardInterrupt):
        future.get(PATIENCE)
    assert future.get(PATIENCE) == subscriber.last_pull.version == publisher.version
    assert bytes(dest) == bytes(weight)


def test_a_call_taken_up_after_ctrl_c_keeps_each_reply_in_its_place(procs, spawn, fuse):
    def reply(_):
        rank = current_rank().rank
        return Interrupting(fuse, bytes([rank])) if rank else bytes([rank])

    future = spawn(procs).run.call(reply)
    with pytest.raises(KeyboardInterrupt):
        future.get(PATIENCE)
    assert list(future.get(PATIENCE).values()) == [bytes([rank]) for rank in range(len(procs))]


def test_ctrl_c_while_an_error_is_built_loses_nothing(worker, fuse, monkeypatch):
    build = ActorError.__init__
    monkeypatch.setattr(ActorError, "__init__", lambda *args: build(*interrupt_once(fuse, args)))
    future = worker.run.call_one(lambda _: 1 / 0)
    with pytest.raises(KeyboardInterrupt):
        future.get(PATIENCE)
    with pytest.raises(ActorError, match="ZeroDivisionError"):
        future.get(PATIENCE)


async def test_cancelling_withdraws_a_call_that_has_not_started(procs, spawn, worker, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    busy = worker.run.call_one(lambda _: gate.read_text())
    unwanted = worker.run.call_one(lambda self: setattr(self, "ran", True))
    task = asyncio.ensure_future(unwanted)
    task.cancel()  # before the task's first step
    with pytest.raises(asyncio.CancelledError):
        await task
    with pytest.raises(asyncio.CancelledError):
        unwanted.get()
    spawn(procs.slice(gpus=0))  # a round trip on the same link, behind the withdrawal
    gate.write_text("go")
    assert await busy == "go"
    assert not on(worker, lambda self: hasattr(self, "ran"))


async def test_awaits_that_end_at_once_do_not_starve_the_loop(worker):
    ended = worker.run.call_one(square, 2)
    ticked = []
    await ended
    asyncio.get_running_loop().call_soon(ticked.append, True)
    for _ in range(100):
        await ended
    assert ticked


def test_loops_leave_no_descriptors_behind(worker):
    async def wait():
        with suspended(pid):
            task = asyncio.ensure_future(worker.run.call_one(square, 3))
            await asyncio.sleep(0.001)
        return await task

    pid = pid_of(worker)
    before = len(os.listdir("/proc/self/fd"))
    assert [asyncio.run(wait()) for _ in range(40)] == [9] * 40
    assert len(os.listdir("/proc/self/fd")) < before + 20


def test_a_failed_future_does_not_keep_its_callers_variables_for_ever(worker):
    def fail():
        large = noise(8)
        future = worker.run.call_one(lambda _: 1 / 0)
        with contextlib.suppress(MeshError):
            future.get(PATIENCE)
        return weakref.ref(large)

    alive = fail()
    gc.collect()
    assert alive() is None
