"""A user's program, for type checkers only. Each line that ends in `# wrong` must get an error, and no other may."""

from typing_extensions import assert_type

from actix_mesh import monarch as package
from actix_mesh.actor import Actor, ActorMesh, Death, Future, Port, ProcMesh, ValueMesh, channel, endpoint, proc_mesh
from actix_mesh.monarch import actor as monarch
from actix_mesh.monarch.job import ProcessJob


class Counter(Actor):
    def __init__(self, start: int, *, step: int = 1) -> None:
        self.size = start
        self.count = start

    @endpoint
    def add(self, amount: int, *, times: int = 1) -> int:
        return self.count + amount * times

    @endpoint
    async def label(self, prefix: str) -> str:
        return f"{prefix}{self.add(1) + 1}"

    @endpoint
    def stop(self) -> bool:
        return True

    def helper(self) -> None:
        self.add("one")  # wrong


class Doubler(Counter):
    @endpoint
    def add(self, amount: int, *, times: int = 1) -> int:
        return 2 * super().add(amount, times=times)

    @endpoint
    async def twice(self, other: Counter) -> list[str]:
        return [await self.label("a"), await other.label.call_one("b")]


def square(number: int) -> float:
    return number**2


async def shout(text: str) -> str:
    return text.upper()


async def main() -> None:
    procs = await proc_mesh(gpus=2)
    assert_type(procs, ProcMesh)
    counters = await procs.spawn("counter", Counter, 1, step=2)
    doublers = procs.spawn("doubler", Doubler, 1).get()

    assert_type(counters.add.call_one(1), Future[int])
    assert_type(await counters.add.call(1, times=2), ValueMesh[int])
    assert_type(counters.label.call("a").get().item(gpus=0), str)
    assert_type(await counters.slice(gpus=0).label.choose(prefix="a"), str)
    assert_type(await doublers.twice.call_one(counters), list[str])
    assert_type(await counters.stop.call_one(), bool)
    assert_type(await procs.run(square, 2), ValueMesh[float])
    assert_type(await procs.run(shout, text="a"), ValueMesh[str])
    assert_type(await counters.next_death(), Death)
    assert_type(len(counters), int)

    async for count in counters.add.stream(1):
        assert_type(count, int)
    for future in counters.label.stream("a"):
        assert_type(future.get(), str)
    counters.add.broadcast(1)
    await ActorMesh.stop(counters)

    await counters.add.call_one("one")  # wrong
    await counters.add.call()  # wrong
    await counters.label.choose("a", suffix="b")  # wrong
    counters.add.broadcast(1.5)  # wrong
    counters.add.stream(1, 2)  # wrong
    await counters.ad.call(1)  # wrong
    await counters.slice(gpus=0).lable.call_one("a")  # wrong
    await counters.twice.call(counters)  # wrong
    await counters.helper.call()  # wrong
    await counters.add.call_all(1)  # wrong
    await procs.spawn("counter", Counter, "one")  # wrong
    await procs.run(square, "two")  # wrong
    (await counters.add.call_one(1)).upper()  # wrong


async def channels() -> None:
    port, receiver = channel[int]()
    assert_type(port, Port[int])
    assert_type(await receiver.recv(), int)
    port.send("one")  # wrong

    untyped, _ = channel()
    untyped.send("anything")


package.actor.unhandled_fault_hook = lambda fault: print(fault.report())


class Ported(monarch.Actor):
    @monarch.endpoint
    def add(self, amount: int) -> int:
        return amount

    @monarch.endpoint(instrument=False)
    async def label(self) -> str:
        return ""

    @monarch.concurrent_endpoint
    async def wait(self, seconds: float) -> bool:
        return True

    @monarch.endpoint(explicit_response_port=True)
    def defer(self, port: monarch.Port[bytes], size: int) -> None:
        port.send(bytes(size))


async def ported() -> None:
    actors = ProcessJob({"hosts": 2}).state().hosts.spawn_procs({"gpus": 2}).spawn("ported", Ported)

    assert_type(actors.add.call(1).get(), monarch.ValueMesh[int])
    assert_type(await actors.slice(hosts=0, gpus=0).label.call_one(), str)
    assert_type(await actors.wait.choose(1.0), bool)
    assert_type(actors.defer.call_one(1), monarch.Future[bytes])

    actors.add.broadcast("one")  # wrong
    await actors.label.call(1)  # wrong
    await actors.wait.call("long")  # wrong
    await actors.defer.call()  # wrong
