"""Reinforcement learning that goes on when a generator dies, and when a whole host does.

A launcher starts this once on each of two or more hosts. The first host trains, and spawns generators on the others:

    ACTIX_MESH_SECRET=... srun -N 3 python survivor.py

Kill a generator, or pull a host's plug, and watch the steps go on.
"""

import argparse
import asyncio
import os

import torch

from actix_mesh import store
from actix_mesh.actor import Actor, Death, ProcMesh, current_rank, endpoint, join, serve
from actix_mesh.errors import DeliveryError, SpawnError

DIGITS = 10
Rollout = tuple[torch.Tensor, torch.Tensor]
"""Digits, and the policy's guesses at the digit that follows each."""


def new_policy() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Embedding(DIGITS, 32), torch.nn.Linear(32, DIGITS))


class Generator(Actor):
    def __init__(self) -> None:
        # A replacement starts with random weights too. Its first pull brings it up to date.
        self.policy = new_policy()
        self.subscriber = store.subscriber("policy", self.policy).get()
        print(f"generator {current_rank().rank} is up, as process {os.getpid()}")

    @endpoint
    def generate(self, version: int) -> Rollout:
        self.subscriber.pull(version=version).get()

        digits = torch.randint(DIGITS, (64,))
        with torch.no_grad():
            return digits, torch.distributions.Categorical(logits=self.policy(digits)).sample()


class Trainer:
    def __init__(self) -> None:
        self.policy = new_policy()
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr=0.01)
        self.publisher = store.publisher("policy", self.policy).get()

    def step(self, rollouts: list[Rollout]) -> float:
        digits, guesses = (torch.cat(parts) for parts in zip(*rollouts, strict=True))
        rewards = (guesses == (digits + 1) % DIGITS).float()
        likelihoods = torch.distributions.Categorical(logits=self.policy(digits)).log_prob(guesses)

        self.optimizer.zero_grad()
        (likelihoods * (rewards.mean() - rewards)).mean().backward()
        self.optimizer.step()
        self.publisher.publish().get()
        return rewards.mean().item()


def heal(generators: Generator, hosts: ProcMesh, death: Death) -> None:
    """Replaces a generator on its own host if that is alive, and otherwise on the last one that is."""
    print(death, flush=True)

    for host in [None, *(hosts.slice(hosts=index) for index in reversed(range(len(hosts))))]:
        try:
            generators.replace(death, on=host).get()
            return
        except SpawnError as error:
            print(f"trying another host: {error}", flush=True)


async def collect(generators: Generator, version: int) -> list[Rollout]:
    """The rollouts of the generators that are alive. If none is, it waits for a replacement."""
    while True:
        rollouts = []
        for rollout in generators.generate.stream(version):
            try:
                rollouts.append(await rollout)
            except DeliveryError:
                continue

        if rollouts:
            return rollouts
        await asyncio.sleep(1)


async def train(hosts: ProcMesh, gpus: int, steps: int) -> None:
    await store.initialize()
    trainer = Trainer()

    async with await hosts.slice(hosts=slice(1, None)).spawn_procs(gpus=gpus) as procs:
        generators = await procs.spawn("generator", Generator)
        generators.on_death(lambda death: heal(generators, hosts, death))

        for step in range(steps):
            rollouts = await collect(generators, trainer.publisher.version)
            reward = trainer.step(rollouts)
            print(f"step {step}: reward {reward:.2f} from {len(rollouts)} of {len(generators)} generators", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpus", type=int, default=2, help="generators on each host; they need no real GPU")
    parser.add_argument("--steps", type=int, default=10_000)
    arguments = parser.parse_args()

    hosts = join().get()
    if current_rank().rank == 0:
        asyncio.run(train(hosts, arguments.gpus, arguments.steps))
    else:
        serve(hosts.slice(hosts=0)).get()
