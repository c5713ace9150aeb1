"""actix_mesh from Python, in the peers' cases.

Usage: ours.py [default|TRANSPORTS] [allocated|foreign] [quick] [CASE...]

The cases are call, messages_per_s, read, write, sync, spawn_8 and idle_rss; `quick` keeps only 8 B and 64 MiB.
"""

import asyncio
import os
import sys
import time

from actix_mesh.actor import Actor, endpoint, proc_mesh
from actix_mesh.rdma import RDMAAction, RDMABuffer, alloc

CASES = ["call", "messages_per_s", "read", "write", "sync", "spawn_8", "idle_rss"]
MEMORIES = ["allocated", "foreign"]
PAYLOAD = b"12345678"


def arrays(sizes, seed, memory):
    """Random bytes in numpy's own memory, or in views of `alloc`'s."""
    import numpy as np
    from common import random_arrays

    made = random_arrays(sizes, seed)
    if memory == "allocated":
        for index, array in enumerate(made):
            made[index] = np.frombuffer(alloc(array.nbytes), np.uint8)
            made[index][:] = array
    return made


class Owner(Actor):
    """It imports numpy only once it exposes, so `idle_rss` is that of a proc with an async actor and nothing else."""

    def __init__(self):
        self.buffers, self.notes = [], 0

    @endpoint
    async def pid(self):
        return os.getpid()

    @endpoint
    async def echo(self, value):
        return value

    @endpoint
    async def note(self, value):
        self.notes += 1

    @endpoint
    async def take_notes(self):
        notes, self.notes = self.notes, 0
        return notes

    @endpoint
    async def expose(self, sizes, memory, readonly=False):
        for buffer in self.buffers:
            await buffer.drop()
        self.arrays = None
        self.arrays = arrays(sizes, 1, memory)
        start = time.perf_counter()
        self.buffers = [RDMABuffer(array, readonly=readonly) for array in self.arrays]
        return self.buffers, time.perf_counter() - start

    @endpoint
    async def crc(self):
        from common import crc

        return crc(self.arrays)


class PlainOwner(Actor):
    @endpoint
    def echo(self, value):
        return value


def report(transport, *args, **extra):
    common.emit("actix-mesh-python", transport, *args, **extra)


async def calls(procs, owner):
    plain = await procs.spawn("plain", PlainOwner)
    assert await owner.echo.call_one(PAYLOAD) == await plain.echo.call_one(PAYLOAD) == PAYLOAD
    report("tcp", "call", 8, await common.measure_async(lambda: owner.echo.call_one(PAYLOAD)), kind="async")
    report("tcp", "call", 8, common.measure(lambda: plain.echo.call_one(PAYLOAD).get()), kind="blocking")


async def messages(owner):
    async def pipelined():
        for reply in [owner.echo.call_one(PAYLOAD) for _ in range(1000)]:
            assert await reply == PAYLOAD

    async def one_way():
        for _ in range(1000):
            owner.note.broadcast(PAYLOAD)
        assert await owner.take_notes.call_one() == 1000

    report("tcp", "messages_per_s", 8, await common.measure_async(pipelined), per=1000, kind="calls")
    report("tcp", "messages_per_s", 8, await common.measure_async(one_way), per=1000, kind="one-way")


async def transfer(owner, case, size, memory, readonly=False):
    (remote,), _ = await owner.expose.call_one([size], memory, readonly)
    (array,) = arrays([size], 2, memory)
    local, op = memoryview(array), remote.read_into if case == "read" else remote.write_from
    times = common.measure(lambda: op(local).get())
    assert common.crc([local]) == await owner.crc.call_one()
    report(remote.transport, case, size, times, memory=memory, **({"exposure": "read-only"} if readonly else {}))


async def sync(owner, memory):
    remotes, seconds = await owner.expose.call_one(common.QWEN, memory)
    weights, action = arrays(common.QWEN, 2, memory), RDMAAction()
    for local, remote in zip(weights, remotes, strict=True):
        action.read_remote(local, remote)
    times = await common.measure_async(action.submit)
    assert common.crc(weights) == await owner.crc.call_one()
    report(remotes[0].transport, "register_310", 0, [seconds], memory=memory)
    report(remotes[0].transport, "sync", sum(common.QWEN), times, memory=memory)


async def spawn():
    start = time.perf_counter()
    async with await proc_mesh(procs=8) as procs:
        owners = await procs.spawn("idle", Owner)
        pids = (await owners.pid.call()).values()
        report("tcp", "spawn_8", 0, [time.perf_counter() - start])
        await asyncio.sleep(1)
        report("tcp", "idle_rss", **common.memory(pids))


async def main(cases, sizes, memories):
    async with await proc_mesh(procs=1) as procs:
        owner = await procs.spawn("owner", Owner)
        if "call" in cases:
            await calls(procs, owner)
        if "messages_per_s" in cases:
            await messages(owner)
        for memory in memories:
            for case, size in ((case, size) for size in sizes for case in ("read", "write") if case in cases):
                await transfer(owner, case, size, memory)
            if "read" in cases:
                await transfer(owner, "read", 8, memory, readonly=True)
            if "sync" in cases:
                await sync(owner, memory)
    if {"spawn_8", "idle_rss"} & set(cases):
        await spawn()


if __name__ == "__main__":
    import common

    common.isolate(limit_s=300)
    words = sys.argv[1:]
    for transports in set(words) - {*CASES, *MEMORIES, "quick", "default"}:
        os.environ["ACTIX_RDMA_TRANSPORTS"] = transports
    chosen = [word for word in words if word in CASES] or (["read", "write"] if "quick" in words else CASES)
    memories = [word for word in words if word in MEMORIES] or MEMORIES
    asyncio.run(main(chosen, [8, 64 << 20] if "quick" in words else common.SIZES, memories))
