"""Channels, send, and endpoints that answer through a port."""

import asyncio

from monarch.actor import Actor, ActorError, Channel, concurrent_endpoint, current_rank, endpoint, send, this_host


def attempt(what, function):
    try:
        print(f"{what}: {function()}")
    except ActorError as error:
        print(f"{what}: raises ActorError of {error.exception!r}")
    except Exception as error:
        print(f"{what}: raises {type(error).__name__}")


class Source(Actor):
    @endpoint
    def count(self, port, up_to):
        for number in range(up_to):
            port.send((current_rank().rank, number))

    @endpoint
    def scaled(self, by, plus=0):
        return current_rank().rank * by + plus

    @endpoint(explicit_response_port=True)
    def pass_on(self, port, other):
        send(other.scaled, (7,), {}, port)

    @endpoint
    def invert(self, number):
        return 1 // number

    @endpoint(explicit_response_port=True)
    def defer(self, port):
        self.deferred = port

    @endpoint
    def release(self, word):
        self.deferred.send(word)

    @endpoint(explicit_response_port=True)
    def twice(self, port, word):
        port.send(word)
        port.send(word.upper())

    @endpoint(explicit_response_port=True)
    def refuse(self, port):
        port.exception(PermissionError("no"))

    @endpoint(explicit_response_port=True)
    def delegate(self, port, other):
        other.answer.broadcast(port)


class Sink(Actor):
    @endpoint
    async def open(self):
        port, self.receiver = Channel.open()
        return port

    @concurrent_endpoint
    async def total(self, count):
        return sum([await self.receiver.recv() for _ in range(count)])

    @endpoint
    async def answer(self, port):
        port.send("from the delegate")

    @concurrent_endpoint(explicit_response_port=True)
    async def later(self, port):
        await asyncio.sleep(0.01)
        port.send("later")


procs = this_host().spawn_procs({"gpus": 2})
sources = procs.spawn("source", Source)
first = sources.slice(gpus=0)
sink = procs.slice(gpus=1).spawn("sink", Sink)

port, receiver = Channel.open()
sources.count.broadcast(port, 100)
got = [receiver.recv().get() for _ in range(200)]
print("in order:", [[number for rank, number in got if rank == source] == list(range(100)) for source in range(2)])

waiting = receiver.recv()
attempt("nothing yet", lambda: waiting.get(timeout=0.05))
port.send("from here")
print("the same future:", waiting.get())
port.exception(KeyError("sent"))
attempt("an exception", lambda: receiver.recv().get())

send(sources.scaled, (10,), {"plus": 1}, port)
print("send:", sorted(receiver.recv().get() for _ in range(2)))
send(sources.scaled, (0,), {"plus": 7}, port, selection="choose")
print("choose:", receiver.recv().get())
send(first.invert, (0,), {}, port)
attempt("send's error", lambda: receiver.recv().get())
send(first.twice, ("echo",), {}, port)
print("two answers:", receiver.recv().get(), receiver.recv().get())

port, ranked = Channel.open_ranked()
send(sources.scaled, (10,), {}, port)
print("ranked:", sorted(ranked.recv().get() for _ in range(2)))
send(sources.slice(gpus=slice(1, 2)).twice, ("slice",), {}, port)
print("ranked in a slice:", ranked.recv().get(), ranked.recv().get())
port.send("no rank")
attempt("without a rank", lambda: ranked.recv().get())

port, receiver = Channel.open(once=True)
port.send(1)
print("once:", receiver.recv().get())
attempt("a second send", lambda: port.send(2))
attempt("a second recv", lambda: receiver.recv().get())

deferred = sources.defer.call()
sources.release.broadcast("released")
print("deferred:", deferred.get().values())
attempt("refused", lambda: first.refuse.call_one().get())
print("delegated:", first.delegate.call_one(sink).get())
print("passed on with send:", first.pass_on.call_one(sources.slice(gpus=1)).get())
print("concurrent:", sink.later.call_one().get())

port = sink.open.call_one().get()
total = sink.total.call_one(4)
for number in (1, 2, 3, 4):
    port.send(number)
print("an actor's channel:", total.get())

procs.stop().get()
