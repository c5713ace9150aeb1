"""Whole programs with real torch: a parameter server, and a trainer with generators. Each runs async and blocking."""

import asyncio

import pytest
from helpers import PATIENCE

from actix_mesh.actor import Actor, current_rank, endpoint
from actix_mesh.rdma import RDMAAction, RDMABuffer

torch = pytest.importorskip("torch")

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


class ParameterServer(Actor):
    def __init__(self, device):
        self.weights = torch.randn(64, 48, device=device)
        self.gradients = torch.zeros_like(self.weights)

    @endpoint
    def buffers(self):
        return RDMABuffer(self.weights), RDMABuffer(self.gradients)

    @endpoint
    def step(self):
        self.weights -= 0.5 * self.gradients
        return self.weights


class BlockingClient(Actor):
    def __init__(self, server, device):
        self.weights, self.gradients = server.buffers.call_one().get()
        self.local = torch.empty(64, 48, device=device)

    @endpoint
    def upload(self, gradients):
        self.gradients.write_from(gradients.to(self.local.device)).get()

    @endpoint
    def download(self):
        self.weights.read_into(self.local).get()
        return self.local


class AsyncClient(BlockingClient):
    @endpoint
    async def upload(self, gradients):
        await self.gradients.write_from(gradients.to(self.local.device))

    @endpoint
    async def download(self):
        await self.weights.read_into(self.local)
        return self.local


@on_each_device
@pytest.mark.parametrize("mesh", [0, 1], ids=["on the server's proc", "on another"])
class TestParameterServer:
    def test_blocking(self, two_meshes, spawn, mesh, device):
        server = spawn(two_meshes[0], ParameterServer, device)
        client = spawn(two_meshes[mesh], BlockingClient, server, device)
        expected = client.download.call_one().get(PATIENCE)
        for gradients in torch.randn(3, 64, 48):
            client.upload.call_one(gradients).get(PATIENCE)
            expected -= 0.5 * gradients
            assert torch.equal(server.step.call_one().get(PATIENCE), expected)
            assert torch.equal(client.download.call().get(PATIENCE).item(hosts=0, gpus=0), expected)

    async def test_async(self, two_meshes, spawn, mesh, device):
        server = spawn(two_meshes[0], ParameterServer, device)
        clients = [spawn(two_meshes[mesh], AsyncClient, server, device) for _ in range(2)]
        expected = await clients[0].download.call_one()
        for uploader, gradients in zip(clients, torch.randn(2, 64, 48), strict=True):
            await uploader.upload.call_one(gradients)
            expected -= 0.5 * gradients
            assert torch.equal(await server.step.call_one(), expected)
            downloads = await asyncio.gather(*(client.download.call_one() for client in clients))
            assert all(torch.equal(download, expected) for download in downloads)


def model(device):
    layers = [torch.nn.Linear(16, 512), torch.nn.BatchNorm1d(512), torch.nn.Linear(512, 700)]
    return torch.nn.Sequential(*layers).to(device, torch.bfloat16)


class Trainer(Actor):
    def __init__(self, device):
        self.model = model(device)
        self.device = device
        self.buffers = {name: RDMABuffer(tensor, readonly=True) for name, tensor in self.model.state_dict().items()}

    @endpoint
    def weights(self):
        return self.buffers

    @endpoint
    def train(self):
        self.model(torch.randn(8, 16, device=self.device, dtype=torch.bfloat16)).square().mean().backward()
        with torch.no_grad():
            for name, parameter in self.model.named_parameters():
                with self.buffers[name].update():
                    parameter -= parameter.grad
        return self.model.state_dict()


class BlockingGenerator(Actor):
    def __init__(self, trainers, device):
        self.model = model(device)
        self.pull = RDMAAction()
        self.buffers = trainers.slice(**current_rank()).weights.call_one().get()
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            self.pull.read_remote(tensor, self.buffers[name])

    @endpoint
    def sync(self):
        self.pull.submit().get()
        return self.model.state_dict(), self.buffers["2.weight"].transport


class AsyncGenerator(BlockingGenerator):
    @endpoint
    async def sync(self):
        tensors = self.model.state_dict(keep_vars=True)
        await asyncio.gather(*(buffer.read_into(tensors[name]) for name, buffer in self.buffers.items()))
        return self.model.state_dict(), self.buffers["2.weight"].transport


@on_each_device
class TestTrainerAndGenerator:
    def test_blocking(self, two_meshes, spawn, transport, device):
        trainer = spawn(two_meshes[0], Trainer, device)
        generator = spawn(two_meshes[1], BlockingGenerator, trainer, device)
        steps = []
        for _ in range(3):
            steps.append(trainer.train.call_one().get(PATIENCE))
            synced, path = generator.sync.call_one().get(PATIENCE)
            torch.testing.assert_close(synced, steps[-1], rtol=0, atol=0)
            assert path == transport
        assert not torch.equal(steps[0]["2.bias"], steps[-1]["2.bias"])

    async def test_async(self, two_meshes, spawn, transport, device):
        trainer = spawn(two_meshes[0], Trainer, device)
        generator = spawn(two_meshes[1], AsyncGenerator, trainer, device)
        for _ in range(3):
            trained = (await trainer.train.call()).item(gpus=0)
            synced, path = (await generator.sync.call()).item(gpus=0)
            torch.testing.assert_close(synced, trained, rtol=0, atol=0)
            assert path == transport and {tensor.device.type for tensor in synced.values()} == {"cpu"}
