"""A parameter server whose workers read and write its memory."""

import random
import zlib

from monarch.actor import Actor, current_rank, endpoint, this_host
from monarch.rdma import RDMAAction, RDMABuffer, get_rdma_backend, is_ibverbs_available

SIZE = 1 << 16


def attempt(what, function):
    try:
        print(f"{what}: {function()}")
    except ValueError:
        print(f"{what}: raises ValueError")
    except Exception:
        print(f"{what}: raises")


class Server(Actor):
    def __init__(self, workers):
        self.weights = memoryview(bytearray(random.Random(0).randbytes(SIZE)))
        self.gradients = [memoryview(bytearray(SIZE)) for _ in range(workers)]

    @endpoint
    def weights_buffer(self):
        return RDMABuffer(self.weights)

    @endpoint
    def gradient_buffer(self, rank):
        return RDMABuffer(self.gradients[rank])

    @endpoint
    def step(self):
        self.weights[:] = bytes(sum(column) % 256 for column in zip(self.weights, *self.gradients, strict=True))
        return zlib.crc32(self.weights)


class Worker(Actor):
    @endpoint
    async def connect(self, server):
        self.rank = current_rank().rank
        self.weights = await server.weights_buffer.call_one()
        self.gradient = await server.gradient_buffer.call_one(self.rank)

    @endpoint
    async def step(self):
        local = memoryview(bytearray(self.weights.size()))
        await self.weights.read_into(local)
        gradient = bytearray((byte * (self.rank + 2)) % 251 for byte in local)
        await self.gradient.write_from(memoryview(gradient), timeout=30)
        return zlib.crc32(local)


procs = this_host().spawn_procs({"gpus": 2})
server = procs.slice(gpus=0).spawn("server", Server, 2)
workers = procs.spawn("worker", Worker)
workers.connect.call(server).get()
for _ in range(3):
    print(workers.step.call().get().values(), server.step.call_one().get())

one, other = (server.weights_buffer.call_one().get() for _ in range(2))
gradient = server.gradient_buffer.call_one(1).get()
print(one.size(), one.backend == get_rdma_backend() == ("ibverbs" if is_ibverbs_available() else "tcp"))

large, copy = memoryview(bytearray(SIZE + 8)), memoryview(bytearray(SIZE))
action = RDMAAction().read_remote(large, one).write_remote(gradient, memoryview(bytearray(b"the start")))
print("an action, twice:", action.submit().get(), action.submit(timeout=30).get(), zlib.crc32(large))
gradient.read_into(copy).get()
print("a short write:", bytes(copy[:9]), zlib.crc32(copy))

attempt("a small destination", lambda: one.read_into(copy[:8]).get())
attempt("a large source", lambda: one.write_from(large).get())
attempt("no bytes", lambda: RDMABuffer(memoryview(bytearray())))
attempt("atomics", lambda: RDMAAction().fetch_add(one, copy, 1))

attempt("a peer drops a buffer", lambda: one.drop().get())
attempt("a read of it", lambda: one.read_into(copy, timeout=5).get())
attempt("a read of another of the same memory", lambda: other.read_into(copy).get())
server.stop().get()
attempt("a read after its actor has stopped", lambda: other.read_into(copy).get())

procs.stop().get()
