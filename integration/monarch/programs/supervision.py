"""Clean-up, supervision, and failures that reach the main program."""

import asyncio
import os
import queue

import monarch.actor
from monarch.actor import Actor, Channel, MeshFailure, concurrent_endpoint, context, endpoint, this_host, this_proc

faults = queue.Queue()
monarch.actor.unhandled_fault_hook = faults.put
port, news = Channel.open()


def hear(count=1):
    for _ in range(count):
        print("  ", news.recv().get())


def hear_fault(name, *words):
    """Monarch also tells of its own actors, and of messages that it could not deliver."""
    while not (fault := faults.get()).mesh_name.startswith(name):
        pass
    print("   the hook:", name, isinstance(fault, MeshFailure), [word in fault.report() for word in words])


def attempt(future, *words):
    try:
        print("   the call gives", future.get())
    except Exception as error:
        print("   the call raises", type(error).__name__, [word in str(error) for word in words])


class Worker(Actor):
    def __init__(self, port, is_broken=False):
        if is_broken:
            raise ValueError("a broken constructor")
        self.port = port

    @endpoint
    def ping(self):
        return "pong"

    @endpoint
    def fail(self):
        raise KeyError("a lost key")

    @endpoint(explicit_response_port=True)
    def fail_with_port(self, port):
        raise KeyError("no answer")

    @endpoint
    def abort(self):
        context().actor_instance.abort("enough")

    @endpoint
    def retire(self):
        context().actor_instance.stop("done")

    @endpoint
    def crash(self):
        os._exit(3)

    def __cleanup__(self, exc):
        self.port.send(f"{context().actor_instance.name} cleans up after {'an error' if exc else 'a stop'}")


class Owner(Actor):
    def __init__(self, port, handles):
        self.port = port
        self.handles = handles
        self.worker = this_proc().spawn("worker", Worker, port)

    @endpoint
    def its_worker(self):
        self.worker.ping.call_one().get()
        return self.worker

    def __supervise__(self, failure):
        is_worker = failure.mesh_name == self.worker._name.get()
        self.port.send(f"the owner hears of its worker: {is_worker}, and why: {'a lost key' in failure.report()}")
        return self.handles

    def __cleanup__(self, exc):
        self.port.send(f"the owner cleans up after {'an error' if exc else 'a stop'}")


class Restarter(Actor):
    def __init__(self, port):
        self.port = port
        self.start()

    def start(self):
        self.worker = this_host().spawn_procs().spawn("remote", Worker, self.port)

    @concurrent_endpoint
    async def crash_worker(self):
        try:
            await self.worker.crash.call_one()
        except RuntimeError as error:
            return type(error).__name__

    async def __supervise__(self, failure):
        if failure.mesh_name.startswith("remote"):
            self.start()
            self.port.send(f"a new worker says {await self.worker.ping.call_one()}")
        return True


class Spinner(Actor):
    def __init__(self, port):
        self.port = port

    @endpoint
    async def spin(self):
        self.port.send("spinning")
        await asyncio.Event().wait()

    async def __cleanup__(self, exc):
        await asyncio.sleep(0)
        self.port.send(f"the spinner cleans up after {exc}")


# Monarch spawns nothing more on a mesh where an actor has failed.
spare = iter([this_host().spawn_procs() for _ in range(7)])
calm = next(spare)

print("a stop")
worker = calm.spawn("stopped", Worker, port)
attempt(worker.fail.call_one(), "a lost key")
attempt(worker.ping.call_one())
worker.stop().get()
hear()

print("an actor stops itself")
worker = calm.spawn("retired", Worker, port)
attempt(worker.retire.call_one())
hear()

print("an endpoint that never ends")
spinner = calm.spawn("spinner", Spinner, port)
spinner.spin.broadcast()
hear()
spinner.stop().get()
hear()

print("what an actor owns stops first")
owner = calm.spawn("owner", Owner, port, True)
owner.its_worker.call_one().get()
owner.stop().get()
hear(2)

print("a broadcast raises")
next(spare).spawn("broadcast", Worker, port).fail.broadcast()
hear()
hear_fault("broadcast", "a lost key")

print("an endpoint with a port raises")
attempt(next(spare).spawn("ported", Worker, port).fail_with_port.call_one(), "no answer")
hear()
hear_fault("ported", "no answer")

print("a constructor raises")
attempt(next(spare).spawn("broken", Worker, port, True).ping.call_one(), "a broken constructor")
hear_fault("broken", "a broken constructor")

print("an actor aborts")
next(spare).spawn("aborted", Worker, port).abort.broadcast()
hear()
hear_fault("aborted", "enough")

print("an owner handles a failure")
owner = next(spare).spawn("handler", Owner, port, True)
owner.its_worker.call_one().get().fail.broadcast()
hear(2)
owner.stop().get()
hear()

print("an owner passes a failure on")
owner = next(spare).spawn("passer", Owner, port, False)
owner.its_worker.call_one().get().fail.broadcast()
hear(3)
hear_fault("passer", "a lost key")

print("an owner replaces a dead proc")
restarter = calm.spawn("restarter", Restarter, port)
attempt(restarter.crash_worker.call_one())
hear()
restarter.stop().get()
hear()

print("a proc of the main program dies")
workers = this_host().spawn_procs({"procs": 2}).spawn("pair", Worker, port)
workers.ping.call().get()
attempt(workers.slice(procs=1).crash.call_one(), "3")
hear_fault("pair", "1/2", "3")
attempt(workers.slice(procs=0).ping.call_one())
