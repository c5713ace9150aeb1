"""Workers fit a linear model together. Messages carry only buffers and losses; tensors move one-sidedly."""

import asyncio

import torch

from actix_mesh.actor import Actor, ActorMesh, current_rank, endpoint, proc_mesh
from actix_mesh.rdma import RDMABuffer

WORKERS, FEATURES = 2, 32


class Server(Actor):
    def __init__(self) -> None:
        self.weights, self.gradients = torch.zeros(FEATURES), torch.zeros(WORKERS, FEATURES)
        self.published = RDMABuffer(self.weights, readonly=True)

    @endpoint
    def buffers(self, worker: int) -> tuple[RDMABuffer, RDMABuffer]:
        return self.published, RDMABuffer(self.gradients[worker])

    @endpoint
    def step(self) -> None:
        with self.published.update():
            self.weights -= 0.2 * self.gradients.mean(dim=0)


class Worker(Actor):
    def __init__(self, server: ActorMesh, truth: torch.Tensor) -> None:
        self.published, self.upload = server.buffers.call_one(current_rank().rank).get()
        self.weights, self.truth = torch.zeros(FEATURES, requires_grad=True), truth

    @endpoint
    async def train(self) -> float:
        await self.published.read_into(self.weights)
        inputs = torch.randn(256, FEATURES)
        loss = (inputs @ (self.weights - self.truth)).square().mean()
        await self.upload.write_from(torch.autograd.grad(loss, self.weights)[0])
        return loss.item()


async def main() -> None:
    server_procs, worker_procs = await asyncio.gather(proc_mesh(gpus=1), proc_mesh(gpus=WORKERS))
    server = await server_procs.spawn("server", Server)
    workers = await worker_procs.spawn("worker", Worker, server, torch.randn(FEATURES))
    for step in range(31):
        loss = max((await workers.train.call()).values())
        await server.step.call_one()
        if step % 10 == 0:
            print(f"step {step}: loss {loss:.2g}")
    assert loss < 1e-3
    await asyncio.gather(server_procs.stop(), worker_procs.stop())


asyncio.run(main())
