"""The Monarch layer, against what real Monarch printed for the programs in integration/monarch."""

import asyncio
import importlib
import os
import runpy
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import PATIENCE, run_python, until

from actix_mesh.monarch import actor
from actix_mesh.watching import status

compare = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "integration/monarch/compare.py")))


@pytest.mark.parametrize("name", compare.names())
def test_a_program_prints_what_it_does_on_monarch(tmp_path, name):
    output, log = compare.run(sys.executable, compare.port(name, tmp_path))
    assert output == compare.recording(name).read_text(), log


@pytest.mark.parametrize(
    ("module", "name", "advice"),
    [
        (".actor", "attach_to_workers", "join"),
        (".actor", "enable_transport", "leave it out"),
        (".spmd", "SPMDActor", "runpy"),
        ("", "fetch_shard", "DTensor"),
        (".job", "SlurmJob", "torchrun"),
    ],
)
def test_importing_what_the_layer_lacks_says_what_to_use(module, name, advice):
    with pytest.raises(ImportError, match=f"lacks Monarch's {name}: .*{advice}"):
        exec(f"from actix_mesh.monarch{module} import {name}")
    assert not hasattr(importlib.import_module(f"actix_mesh.monarch{module}"), "not_one_of_monarchs")


@pytest.mark.parametrize("module", ["config", "tensor_engine", "tools.config"])
def test_so_does_importing_from_a_module_that_it_lacks(module):
    with pytest.raises(ImportError, match=f"lacks Monarch's {module.partition('.')[0]}: "):
        exec(f"from actix_mesh.monarch.{module} import anything")


def test_calling_what_the_layer_lacks_says_what_to_use():
    with pytest.raises(NotImplementedError, match="lacks Monarch's activate: .*DTensor"):
        actor.this_proc().activate()
    with pytest.raises(NotImplementedError, match="lacks Monarch's proc_bind"):
        actor.this_host().spawn_procs({"gpus": 1}, proc_bind=[{"cpus": "0"}])


def test_a_bootstrap_function_that_raises_fails_the_procs_actors(monkeypatch):
    class Unpicklable(Exception):
        def __init__(self, first, second):
            super().__init__(first + second)

    class Idle(actor.Actor):
        @actor.endpoint
        def ping(self):
            pass

    async def bootstrap():
        raise Unpicklable("no ", "start")

    port, failures = actor.Channel.open()
    monkeypatch.setattr(actor, "unhandled_fault_hook", lambda failure: port.send(failure.report()))
    procs = actor.this_host().spawn_procs(bootstrap=bootstrap)
    try:
        with pytest.raises(actor.ActorError, match="Unpicklable: no start"):
            procs.initialized.get()
        with pytest.raises(actor.SupervisionError, match="Unpicklable: no start"):
            procs.spawn("idle", Idle).ping.call_one().get()
        assert "bootstrap function raised" in failures.recv().get()
    finally:
        procs.stop().get()


def test_an_actor_stops_when_its_owners_proc_dies(monkeypatch):
    class Orphan(actor.Actor):
        def __init__(self, port):
            self.port = port

        @actor.endpoint
        def ping(self):
            pass

        def __cleanup__(self, exc):
            self.port.send("the orphan stops")

    class Owner(actor.Actor):
        @actor.endpoint
        def spawn_and_die(self, procs, port):
            procs.spawn("orphan", Orphan, port).ping.call_one().get()
            os._exit(1)

    port, news = actor.Channel.open()
    monkeypatch.setattr(actor, "unhandled_fault_hook", lambda _: port.send("the owner has failed"))
    procs = actor.this_host().spawn_procs()
    try:
        procs.spawn("owner", Owner).spawn_and_die.broadcast(actor.this_proc(), port)
        assert {news.recv().get(PATIENCE) for _ in range(2)} == {"the orphan stops", "the owner has failed"}
    finally:
        procs.stop().get()


def test_an_owner_hears_of_a_failure_before_its_call_fails():
    class Quitter(actor.Actor):
        @actor.endpoint
        async def quit(self):
            raise SystemExit

        async def __cleanup__(self, exc):
            await asyncio.sleep(0.05)

    class Owner(actor.Actor):
        heard = 0

        @actor.endpoint
        def call_quitter(self):
            return actor.this_proc().spawn("quitter", Quitter).quit.call_one().exception()

        @actor.endpoint
        def count(self):
            return self.heard

        def __supervise__(self, failure):
            self.heard += 1
            return True

    owner = actor.this_proc().spawn("owner", Owner)
    assert isinstance(owner.call_quitter.call_one().get(PATIENCE), actor.SupervisionError)
    assert owner.count.call_one().get(PATIENCE) == 1
    owner.stop().get(PATIENCE)


def test_status_names_a_hung_endpoint():
    class Stuck(actor.Actor):
        @actor.endpoint
        def train(self, port):
            gate, receiver = actor.Channel.open()
            port.send(gate)
            receiver.recv().get()

        @actor.endpoint(explicit_response_port=True)
        def halt(self, port):
            port.send("a name that the shell has too")

    port, gates = actor.Channel.open()
    stuck = actor.this_proc().spawn("stuck", Stuck)
    stuck.train.broadcast(port)
    gate = gates.recv().get(PATIENCE)
    actors = [found for proc in status().get()["procs"] for found in proc["actors"]]
    gate.send(None)

    calls = [call["endpoint"] for found in actors if found["name"].startswith("stuck-") for call in found["calls"]]
    assert calls == ["train"]
    assert stuck.halt.call_one().get(PATIENCE) == "a name that the shell has too"
    stuck.stop().get(PATIENCE)


def test_stopping_a_mesh_that_has_ended_is_quiet():
    program = """
from actix_mesh.monarch.actor import Actor, endpoint, this_host

class Plain(Actor):
    @endpoint
    def ping(self): ...

class Async(Actor):
    @endpoint
    async def ping(self): ...

procs = this_host().spawn_procs()
for cls in (Plain, Async):
    actors = procs.spawn("ended", cls)
    actors.stop().get()
    actors.stop().get()
procs.spawn("left", Async).ping.call_one().get()
"""
    assert run_python("-c", program).stderr == ""


def test_a_stop_does_not_wait_for_room_in_a_full_mailbox():
    class Stuck(actor.Actor):
        @actor.endpoint
        def wait(self, port):
            gate, receiver = actor.Channel.open()
            port.send(gate)
            receiver.recv().get()

        @actor.endpoint
        def take(self, _): ...

        @actor.endpoint
        def fill(self, other):
            for _ in range(100):
                other.take.broadcast(bytes(8 << 20))

    port, gates = actor.Channel.open()
    procs = actor.this_host().spawn_procs()
    stuck = procs.spawn("full", Stuck)
    stuck.wait.broadcast(port)
    gate = gates.recv().get(PATIENCE)
    filler = actor.this_proc().spawn("filler", Stuck)
    with pytest.raises(actor.ActorError, match="SupervisionError"):
        filler.fill.call_one(stuck).get(PATIENCE)
    filler.stop().get(PATIENCE)

    stops = []
    threading.Thread(target=lambda: stops.append(stuck.stop()), daemon=True).start()
    try:
        until(lambda: stops)
    finally:
        gate.send(None)
    stops[0].get(PATIENCE)
    procs.stop().get()


class Looper(actor.Actor):
    @actor.endpoint
    async def loop(self, port):
        self.port = port
        port.send("looping")
        await asyncio.Event().wait()

    async def __cleanup__(self, exc):
        self.port.send("cleans up")


def test_calls_wait_their_turn_in_the_mailbox_and_a_stop_gets_past_them():
    def listed():
        actors = [found for proc in status().get()["procs"] for found in proc["actors"]]
        return next(found for found in actors if found["name"].startswith("looper-"))

    port, news = actor.Channel.open()
    looper = actor.this_proc().spawn("looper", Looper)
    calls = [looper.loop.call(port) for _ in range(3)]
    assert news.recv().get(PATIENCE) == "looping"
    until(lambda: listed()["waiting"] == 2)
    assert len(listed()["calls"]) == 1

    with pytest.raises(TimeoutError, match=r'loop\(\) of actor "looper" at .*rank 0'):
        calls[1].get(0.01)

    looper.stop().get(PATIENCE)
    assert news.recv().get(PATIENCE) == "cleans up"
    assert all(isinstance(call.exception(PATIENCE), actor.SupervisionError) for call in calls)

    actor.send(looper.loop, (port,), {}, port)
    with pytest.raises(actor.SupervisionError, match=r'looper.loop\(\) failed.*"looper"'):
        news.recv().get(PATIENCE)


def test_an_exit_with_calls_under_way_is_quiet():
    program = """
import asyncio
from actix_mesh.monarch.actor import Actor, Channel, endpoint, send, this_host

class Looper(Actor):
    @endpoint
    async def loop(self, port):
        port.send(None)
        await asyncio.Event().wait()

port, started = Channel.open()
looper = this_host().spawn_procs().spawn("looper", Looper)
kept = looper.loop.call(port)
looper.loop.call_one(port)
looper.loop.stream(port)
send(looper.loop, (port,), {}, port)
started.recv().get()
"""
    assert run_python("-c", program).stderr == ""
