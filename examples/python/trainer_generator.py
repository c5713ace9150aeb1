"""A trainer changes its model, and each generator pulls all of it with one reusable action. It is all blocking."""

import torch

from actix_mesh.actor import Actor, endpoint, proc_mesh
from actix_mesh.rdma import RDMAAction, RDMABuffer


class Model(Actor):
    def __init__(self) -> None:
        self.model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(8))).bfloat16()

    @endpoint
    def checksum(self) -> int:
        return sum(int(tensor.view(torch.int16).sum()) for tensor in self.model.state_dict().values())


class Trainer(Model):
    @endpoint
    def weights(self) -> dict[str, RDMABuffer]:
        return {name: RDMABuffer(tensor, readonly=True) for name, tensor in self.model.state_dict().items()}

    @endpoint
    @torch.no_grad()
    def step(self) -> None:
        for parameter in self.model.parameters():
            # The same memory and rights give the same exposure as in `weights`.
            with RDMABuffer(parameter, readonly=True).update():
                parameter += 0.01 * torch.randn_like(parameter)


class Generator(Model):
    def __init__(self, weights: dict[str, RDMABuffer]) -> None:
        super().__init__()
        self.pull = RDMAAction()
        for name, tensor in self.model.state_dict().items():
            self.pull.read_remote(tensor, weights[name])

    @endpoint
    def sync(self) -> None:
        self.pull.submit().get()


with proc_mesh(gpus=1).get() as training, proc_mesh(gpus=2).get() as generating:
    trainer = training.spawn("trainer", Trainer).get()
    generators = generating.spawn("generator", Generator, trainer.weights.call_one().get()).get()
    for step in range(3):
        trainer.step.call_one().get()
        generators.sync.call().get()
        expected = trainer.checksum.call_one().get()
        assert generators.checksum.call().get().values() == [expected] * 2
        print(f"step {step}: both generators have checksum {expected}")
