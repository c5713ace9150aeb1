"""Channels, send, accumulators, and an actor's context, hooks and marks."""

import asyncio
import contextlib
import gc
import os
import pickle
import threading

import pytest
from helpers import PATIENCE, AsyncWorker, Worker, noise, on, pid_of, run_python

from actix_mesh import _ports, _post
from actix_mesh.actor import (
    Accumulator,
    Actor,
    ActorMesh,
    channel,
    context,
    current_rank,
    endpoint,
    one_at_a_time,
    proc_mesh,
    send,
    this_proc,
    with_port,
)
from actix_mesh.errors import ActorError, DeadlineError, DeliveryError, PortClosedError


def take(receiver, count):
    return [receiver.recv().get(PATIENCE) for _ in range(count)]


def test_each_senders_values_arrive_in_order(procs, spawn):
    def count(_, port):
        for number in range(300):
            port.send((current_rank().rank, number))

    port, receiver = channel()
    spawn(procs).run.broadcast(count, port)
    values = take(receiver, 600)
    for rank in range(2):
        assert [number for source, number in values if source == rank] == list(range(300))

    port.fail(KeyError("sent"))
    with pytest.raises(ActorError) as raised:
        receiver.recv().get(PATIENCE)
    assert raised.value.exception.args == ("sent",)

    with pytest.raises(TypeError, match="send its Port"):
        pickle.dumps(receiver)


async def test_giving_up_on_a_value_loses_none():
    port, receiver = channel()
    timed_out = receiver.recv()
    with pytest.raises(DeadlineError):
        timed_out.get(0.01)
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(receiver.recv(), 0.01)
    cancelled = receiver.recv()
    assert cancelled.cancel()

    waiting = asyncio.create_task(receiver.recv())
    await asyncio.sleep(0)
    for value in (None, b"", (1, 2)):
        await port.send(value)
    assert [await waiting, await receiver.recv(), await timed_out, await timed_out] == [None, b"", (1, 2), (1, 2)]

    with pytest.raises(asyncio.CancelledError):
        cancelled.get()
    assert not receiver.recv().done()


def test_senders_that_wait_are_held_back(monkeypatch):
    monkeypatch.setattr(_ports, "ROOM", 1000)
    port, receiver = channel()
    marker, _marker_receiver = channel()
    values = [noise(1000).tobytes() for _ in range(3)]
    sends = [port.send(value) for value in values]

    # All ports of a process share one queue on the way, so the three have arrived.
    marker.send(None).get(PATIENCE)
    sends[0].get(PATIENCE)
    assert not sends[1].done()

    assert take(receiver, 1) == values[:1]
    sends[1].get(PATIENCE)
    receiver.close()
    with pytest.raises(PortClosedError):
        sends[2].get(PATIENCE)


def test_a_send_fails_when_its_receiver_is_gone(procs, spawn):
    def open_channel(self):
        port, self.receiver = channel()
        return port

    port, receiver = channel()
    waiting = receiver.recv()
    threading.Thread(target=receiver.close).start()
    with pytest.raises(PortClosedError):
        waiting.get(PATIENCE)

    dropped = channel()[0]
    gc.collect()
    worker = spawn(procs.slice(gpus=0))
    of_stopped_actor = on(worker, open_channel)
    of_stopped_actor.send(1).get(PATIENCE)
    ActorMesh.stop(worker).get(PATIENCE)

    for closed in (port, dropped, of_stopped_actor):
        with pytest.raises(PortClosedError) as raised:
            closed.send(1).get(PATIENCE)
        assert raised.value.undelivered

    with proc_mesh(gpus=1).get(PATIENCE) as own:
        of_stopped_proc = on(own.spawn("worker", Worker).get(PATIENCE), open_channel)
    with pytest.raises(DeliveryError):
        of_stopped_proc.send(1).get(PATIENCE)


class Answerer(Actor):
    @endpoint
    def scaled(self, by, plus=0):
        return current_rank().rank // by + plus

    @endpoint
    def zeros(self, size):
        return bytes(size)

    @endpoint
    @with_port
    def defer(self, port):
        self.port = port

    @with_port
    @endpoint
    def run(self, port, function, *args):
        function(self, port, *args)


class AsyncAnswerer(Answerer):
    @endpoint
    async def scaled(self, by, plus=0):
        return current_rank().rank // by + plus


@pytest.mark.parametrize("cls", [Answerer, AsyncAnswerer])
def test_answers_through_ports(procs, spawn, cls):
    actors = spawn(procs, cls)
    first = actors.slice(gpus=0)
    port, receiver = channel()

    send(actors.scaled, (1,), {"plus": 10}, port)
    assert sorted(take(receiver, 2)) == [10, 11]
    send(actors.scaled, (9,), port=port, selection="choose")
    send(first.run, (lambda _, port: [port.send(0), port.send(0)],), port=port)
    assert take(receiver, 3) == [0, 0, 0]
    send(first.scaled, (0,), port=port)
    with pytest.raises(ActorError, match=r"scaled\(\) of actor .* ZeroDivisionError"):
        take(receiver, 1)
    with pytest.raises(TypeError, match="must be a Port"):
        send(first.scaled, (1,), port=receiver)
    with pytest.raises(ValueError, match="selection"):
        send(first.scaled, (1,), selection="any")

    def release(self, port):
        self.port.send("late")
        with pytest.raises(PortClosedError):
            self.port.send("twice").get()
        port.send("released")

    deferred = actors.defer.call()
    assert actors.run.call(release).get(PATIENCE).values() == ["released"] * 2
    assert deferred.get(PATIENCE).values() == ["late"] * 2

    def from_a_thread(_, port):
        threading.Thread(target=port.send, args=("thread",)).start()

    def hand_on(_, port, other):
        other.run.broadcast(lambda _, __, port: port.send(os.getpid()), port)

    assert on(first, from_a_thread) == "thread"
    assert on(first, hand_on, actors.slice(gpus=1)) == pid_of(spawn(procs.slice(gpus=1)))
    with pytest.raises(ActorError, match="ZeroDivisionError"):
        on(first, lambda _, port: 1 // 0)
    with pytest.raises(DeliveryError, match="dropped"):
        on(first, lambda _, port: None)

    assert Accumulator(actors.scaled, (), lambda ranks, rank: (*ranks, rank)).accumulate(1, plus=5).get() == (5, 6)
    with pytest.raises(ActorError):
        Accumulator(actors.scaled, 0, max).accumulate(0).get(PATIENCE)


@pytest.mark.parametrize("cls", [Answerer, AsyncAnswerer])
def test_a_port_hears_of_each_answer_to_send_that_is_lost(cls):
    port, receiver = channel[int]()

    def assert_lost(rank, text):
        with pytest.raises(DeliveryError, match=rf"(?s)of actor .lossy. at .*gpus={rank}.*{text}") as raised:
            receiver.recv().get(PATIENCE)
        assert (raised.value.actor, raised.value.rank) == ("lossy", rank)

    with proc_mesh(gpus=2).get(PATIENCE) as own:
        actors = own.spawn("lossy", cls).get(PATIENCE)
        first, second = actors.slice(gpus=0), actors.slice(gpus=1)

        # One call is deferred, and the next dies after a first value. The one before them chose to give no answer.
        send(second.run, (lambda _, port: None,), port=port)
        on(second, lambda _, port: port.send(None))
        send(second.defer, port=port)
        send(second.run, (lambda _, port: (port.send(5).get(), os._exit(1)),), port=port)
        assert take(receiver, 1) == [5]
        assert_lost(1, "outcome unknown")
        assert_lost(1, "outcome unknown")

        send(second.scaled, (1,), port=port, selection="choose")
        assert_lost(1, "not delivered")

        if cls is Answerer:
            send(first.zeros, (257 << 20,), port=port)
            assert_lost(0, "lost its answer")

        send(first.scaled, (1, 7), port=port)
        ActorMesh.stop(first).get(PATIENCE)
        assert take(receiver, 1) == [7]
        send(first.scaled, (1,), port=port)
        assert_lost(0, "not delivered")

    port.send(0).get(PATIENCE)
    assert take(receiver, 1) == [0]


@pytest.mark.parametrize("cls", [Answerer, AsyncAnswerer])
def test_an_answer_that_is_on_its_way_when_its_actor_dies_arrives_or_is_reported(cls):
    size = 48 << 20
    port, receiver = channel()
    with proc_mesh(gpus=1).get(PATIENCE) as own:
        actor = own.spawn("mortal", cls).get(PATIENCE)
        send(actor.run, (lambda _, port: port.send(bytes(size)),), port=port)
        send(actor.run, (lambda *_: os._exit(1),), port=port)

        for _ in range(2):
            with contextlib.suppress(DeliveryError):
                assert receiver.recv().get(PATIENCE) == bytes(size)


def test_a_death_just_after_an_answer_is_no_second_answer():
    port, receiver = channel()
    for value, key in [(1, (b"send", 0)), (2, (b"send", 0)), (3, (b"send", 1))]:
        _post.post(port._share(), pickle.dumps(value), key).get(PATIENCE)
    assert take(receiver, 2) == [1, 3]


class Counter(Actor):
    def __init__(self):
        self.value = 0
        self.go = asyncio.Event()

    @endpoint
    @one_at_a_time
    async def add(self):
        seen = self.value
        await asyncio.sleep(0.001)
        self.value = seen + 1
        self.go.set()

    @endpoint
    async def wait(self):
        await self.go.wait()

    @endpoint
    async def read(self):
        return self.value


@one_at_a_time
class Pauser(AsyncWorker):
    value = 0


async def test_marked_endpoints_run_one_at_a_time(procs, spawn):
    counter = spawn(procs.slice(gpus=0), Counter)
    waiting = counter.wait.call_one()
    for _ in range(10):
        counter.add.broadcast()
    assert await counter.read.call_one() == 10
    await waiting

    async def add(self):
        seen = self.value
        await asyncio.sleep(0.001)
        self.value = seen + 1
        return self.value

    pauser = spawn(procs.slice(gpus=0), Pauser)
    calls = [pauser.run.call_one(add) for _ in range(10)]
    await pauser.stop()
    assert await asyncio.gather(*calls) == list(range(1, 11))


class Owner(Worker):
    def __init__(self, port, elsewhere):
        self.port = port
        self.elsewhere = elsewhere

    def __supervise__(self, death):
        self.port.send((context().name, death.actor, death.rank, death.exit_status))
        raise RuntimeError("the actor lives on")

    def __cleanup__(self):
        # A proc that didn't wait for its actors would be gone by the third round trip.
        for _ in range(3):
            on(self.elsewhere, lambda _: None)
        self.port.send(f"{context().name} cleans up")


class AsyncOwner(Owner):
    async def __supervise__(self, death):
        await asyncio.sleep(0)
        super().__supervise__(death)

    async def __cleanup__(self):
        await asyncio.sleep(0)
        super().__cleanup__()


@pytest.mark.parametrize("cls", [Owner, AsyncOwner])
def test_an_actor_supervises_what_it_spawns_and_cleans_up(procs, spawn, cls):
    def spawn_and_kill(self):
        self.procs = proc_mesh(gpus=1).get()
        self.procs.spawn("stopped", Worker).get().stop().get()
        self.procs.spawn("worker", Worker).get().run.broadcast(lambda _: os._exit(3))

    port, receiver = channel()
    owner = this_proc().spawn("owner", cls, port, spawn(procs.slice(gpus=0))).get(PATIENCE)
    on(owner, spawn_and_kill)
    assert set(take(receiver, 2)) == {("owner", None, 0, 3), ("owner", "worker", 0, 3)}

    itself = on(owner, lambda _: context().actor)
    assert on(itself, lambda _: (context().point.rank, len(context().proc))) == (0, 1)
    on(itself, lambda _: context().stop())
    assert take(receiver, 1) == ["owner cleans up"]
    owner.stop().get(PATIENCE)

    with pytest.raises(RuntimeError, match="no actor's"):
        context()


def test_an_actor_cleans_up_when_its_proc_stops(procs, spawn):
    elsewhere = spawn(procs.slice(gpus=0))
    port, receiver = channel()
    with proc_mesh(gpus=1).get(PATIENCE) as own:
        own.spawn("plain", Owner, port, elsewhere).get(PATIENCE)
        own.spawn("async", AsyncOwner, port, elsewhere).get(PATIENCE)
    assert sorted(take(receiver, 2)) == ["async cleans up", "plain cleans up"]


@pytest.mark.parametrize("cls", [Worker, AsyncWorker])
def test_arguments_that_fail_to_load_are_an_answer_to_send(cls):
    class Unloadable:
        def __reduce__(self):
            return int, ("no number",)

    port, receiver = channel()
    worker = this_proc().spawn("unloading", cls).get()
    send(worker.run, (Unloadable(),), port=port)
    worker.stop().get()
    with pytest.raises(ActorError, match="no number"):
        receiver.recv().get(PATIENCE)


def test_an_actors_end_closes_the_ports_of_its_unanswered_calls():
    class Forwarder(Actor):
        @endpoint
        @with_port
        def forward(self, port, to):
            to.send(port)

    port, receiver = channel()
    forwarder = this_proc().spawn("forwarder", Forwarder).get()
    forwarder.forward.broadcast(port)
    forwarded = receiver.recv().get(PATIENCE)
    forwarder.stop().get()
    with pytest.raises(PortClosedError):
        forwarded.send("too late").get(PATIENCE)


def test_a_receiver_refuses_to_wait_in_a_fork():
    program = """
import os
from actix_mesh.actor import channel

port, receiver = channel()
if os.fork() == 0:
    try:
        receiver.recv().get(1)
    except Exception as error:
        print(type(error).__name__, flush=True)
    os._exit(0)
os.wait()
"""
    assert run_python("-c", program).stdout == "ForkError\n"


def test_a_watch_puts_a_senders_death_in_the_port_despite_a_restart():
    port, receiver = channel()
    with proc_mesh(gpus=1).get(PATIENCE) as own:
        worker = own.spawn("mortal", Worker).get(PATIENCE)
        worker.restart_on_death()
        worker.on_death(lambda death: port.fail(RuntimeError(str(death))))
        worker.run.broadcast(lambda _: os._exit(1))
        with pytest.raises(ActorError, match="actor 'mortal' at .* has died"):
            receiver.recv().get(PATIENCE)
        worker.recovered().get(PATIENCE)
