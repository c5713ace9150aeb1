"""Async endpoints run one at a time, unless they are concurrent."""

import asyncio

from monarch.actor import Actor, concurrent_endpoint, endpoint, this_host


class Counter(Actor):
    def __init__(self):
        self.value = 0
        self.arrived = 0
        self.all_here = asyncio.Event()
        self.queue = asyncio.Queue()
        self.order = []

    @endpoint
    async def add(self):
        seen = self.value
        await asyncio.sleep(0.01)
        self.value = seen + 1

    @concurrent_endpoint
    async def add_together(self, callers):
        seen = self.value
        self.arrived += 1
        if self.arrived == callers:
            self.all_here.set()
        await self.all_here.wait()
        self.value = seen + 1

    @endpoint
    async def take_value(self):
        value, self.value = self.value, 0
        return value

    @concurrent_endpoint
    async def get(self):
        return await self.queue.get()

    @endpoint
    async def put(self, item):
        await self.queue.put(item)

    @endpoint
    async def note(self, word, pause):
        await asyncio.sleep(pause)
        self.order.append(word)

    @concurrent_endpoint
    async def notes(self):
        return self.order

    @concurrent_endpoint
    async def divide(self, by):
        return 1 // by


async def main():
    async with this_host().spawn_procs() as procs:
        counter = procs.spawn("counter", Counter)

        await asyncio.gather(*(counter.add.call_one() for _ in range(10)))
        print("one at a time:", await counter.take_value.call_one())
        await asyncio.gather(*(counter.add_together.call_one(10) for _ in range(10)))
        print("concurrent:", await counter.take_value.call_one())

        getting = counter.get.call_one()
        await counter.put.call_one("an item")
        print("a later call ends an earlier one's wait:", await getting)

        counter.note.broadcast("slow", 0.2)
        counter.note.broadcast("quick", 0)
        print("a concurrent call waits its turn to start:", await counter.notes.call_one())

        counter.note.broadcast("busy", 0.3)
        impatient = counter.note.call_one("given up on", 0)
        try:
            await asyncio.wait_for(impatient, 0.01)
        except asyncio.TimeoutError:
            print("timed out")
        await impatient
        print("a timeout cancels nothing:", await counter.notes.call_one())

        try:
            await counter.divide.call_one(0)
        except Exception as error:
            print(type(error).__name__, type(error.exception).__name__, await counter.divide.call_one(1))


asyncio.run(main())
