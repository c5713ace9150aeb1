"""Meshes that are usable at once, slices, ranks, futures and errors."""

import asyncio
import os
import time

from monarch.actor import (
    Accumulator,
    Actor,
    ActorError,
    Channel,
    Extent,
    Point,
    as_endpoint,
    context,
    current_rank,
    current_size,
    endpoint,
    get_or_spawn_controller,
    shutdown_context,
    this_host,
    this_proc,
)
from monarch.spmd import setup_torch_elastic_env


def attempt(what, function):
    try:
        print(f"{what}: {function()}")
    except Exception as error:
        print(f"{what}: raises {type(error).__name__}")


class Usher(Actor):
    @endpoint
    def seat(self, rank):
        return f"seat {rank}"


def set_up():
    os.environ["SEAT"] = this_proc().spawn("usher", Usher).seat.call_one(current_rank().rank).get()


class Log(Actor):
    def __init__(self, first, pause=0):
        time.sleep(pause)
        self.entries = [first]
        self.seat = os.environ.get("SEAT")
        self.born_at = current_rank()

    @endpoint
    def add(self, entry):
        self.entries.append(entry)
        return len(self.entries)

    @endpoint
    def read(self):
        return self.entries

    @endpoint
    def where(self):
        me = context().actor_instance
        return f"{me} called at {current_rank()} of {current_size()}, born at {self.born_at} = {me.rank}, {self.seat}"

    @endpoint
    def rank(self):
        return context().actor_instance.rank.rank

    @endpoint
    def variables(self, *names):
        return [os.environ[name] for name in names]

    @endpoint
    def look_up(self, key):
        return {}[key]

    @endpoint
    def tell_controller(self, entry):
        return get_or_spawn_controller("journal", Log, "unused").get().add.call_one(entry).get()

    def unmarked(self):
        return "reached"


class Reader(Actor):
    def __init__(self, logs):
        self.log = logs.slice(**context().actor_instance.rank)

    @endpoint
    def read(self):
        me = context().actor_instance
        return self.log.rank.call_one().get(), this_proc().sizes, me.name, me.class_name, me.creator.name


class Waiter(Actor):
    def __init__(self, started):
        port, go = Channel.open()
        started.send(port)
        self.word = go.recv().get()

    @endpoint
    def heard(self):
        return self.word


print("outside:", this_host().sizes, this_proc().sizes, current_rank(), context().actor_instance)

procs = this_host().spawn_procs(per_host={"rows": 2, "gpus": 2}, bootstrap=set_up)
logs = procs.spawn("log", Log, "first", pause=0.2)
readers = procs.spawn("reader", Reader, logs)
for number in range(3):
    logs.add.broadcast(number)
    logs.slice(rows=1).add.call(f"row {number}")
print(logs.read.call().get())
print(list(readers.read.call().get().values()))
print("initialized:", procs.initialized.get(), logs.initialized.get(), procs.extent, len(procs), procs.size("gpus"))

# The constructor waits for this program, so spawn can't wait for the constructor.
port, started = Channel.open()
waiter = this_proc().spawn("waiter", Waiter, port)
waiter.initialized.get()
started.recv().get().send("go")
print("waiter:", waiter.heard.call_one().get())

parts = {
    "an index": logs.slice(rows=1),
    "one actor": logs.slice(rows=1, gpus=0),
    "a range": logs.slice(gpus=slice(1, 2)),
    "steps": logs.flatten("all").slice(all=slice(1, None, 2)),
    "split": logs.flatten("all").split(all=("a", "b"), b=2).slice(b=1),
    "renamed": logs.slice(rows=0).rename(gpus="tp"),
}
for name, part in parts.items():
    print(name, part.extent)
    for point, place in part.where.call().get():
        print("  ", point, point.rank, place)

again = procs.slice(rows=1).spawn("log", Log, "same name")
print(again.read.call().get())

ranks = logs.rank.call().get()
print(ranks.item(rows=1, gpus=0), ranks.slice(gpus=1).values(), ranks.flatten("r").sizes, ranks.get(3), len(ranks))
print(ranks.slice(rows=1, gpus=1).item(), ranks.size(["rows", "gpus"]), ranks.extent.labels, ranks.extent.nelements)
point = Point(5, Extent(["a", "b"], [2, 3]))
print(point, dict(point), point.size("b"), point.extent, point == Point(5, point.extent))

attempt("item without a dimension", lambda: ranks.item(rows=0))
attempt("an index past the end", lambda: ranks.slice(rows=2))
attempt("a negative index", lambda: ranks.slice(rows=-1))
attempt("an unknown dimension", lambda: ranks.slice(hosts=0))
attempt("an empty range", lambda: ranks.slice(rows=slice(1, 1)))
attempt("flatten with gaps", lambda: ranks.slice(gpus=0).flatten("r"))
attempt("an uneven split", lambda: ranks.split(gpus=("a", "b"), b=3))
attempt("call_one on many", lambda: logs.rank.call_one())
attempt("too many arguments", lambda: logs.rank.call(1))
attempt("too few for the constructor", lambda: procs.spawn("short", Log))
attempt("an unmarked method", lambda: logs.unmarked())
attempt("no such method", lambda: logs.absent)
attempt("as_endpoint", lambda: as_endpoint(logs.unmarked).choose().get())

try:
    logs.look_up.call("key").get()
except ActorError as error:
    print(error.message, repr(error.exception), "in look_up" in str(error))

print("stream:", sorted(future.get() for future in logs.rank.stream()))
print("choose:", logs.rank.choose().result() in range(4), logs.rank.choose().exception())
print("accumulate:", Accumulator(logs.rank, 100, lambda total, rank: total + rank).accumulate().get())


async def in_a_loop():
    one = logs.slice(rows=0, gpus=1)
    print("await:", await asyncio.gather(one.rank.call_one(), one.rank.call_one().as_asyncio()))
    print("await:", await Accumulator(logs.add, 0, max).accumulate("last"))


asyncio.run(in_a_loop())

journal = get_or_spawn_controller("journal", Log, "opened").get()
logs.slice(rows=1, gpus=1).tell_controller.call_one("from an actor").get()
print("controller:", journal.read.call_one().get())

setup_torch_elastic_env(procs, "127.0.0.1", 29555)
names = ["MASTER_PORT", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "WORLD_SIZE"]
print("torchrun's variables:", logs.variables.call(*names).get().values())

procs.stop().get()
shutdown_context().get()
