"""Two procs each expose some bytes, and this one reads them. It needs neither torch nor numpy."""

from actix_mesh.actor import Actor, current_rank, endpoint, proc_mesh
from actix_mesh.rdma import RDMABuffer


class Greeter(Actor):
    @endpoint
    def greeting(self, name: str) -> RDMABuffer:
        return RDMABuffer(f"hello {name}, from rank {current_rank().rank}".encode())


with proc_mesh(gpus=2).get() as procs:
    greeters = procs.spawn("greeter", Greeter).get()
    for point, buffer in greeters.greeting.call("world").get():
        text = bytearray(buffer.size())
        buffer.read_into(text).get()
        assert text.endswith(b"rank %d" % point.rank)
        print(f"{text.decode()} (over {buffer.transport})")
