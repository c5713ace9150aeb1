"""A trainer fine-tunes a language model, and a generator in another process follows it by weight sync.

After each sync, the generator's logits equal the trainer's. It needs torch and transformers.
"""

import argparse
import asyncio
import sys
import time
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from actix_mesh import metrics, store
from actix_mesh.actor import Actor, endpoint, proc_mesh

LESSON = "The fastest way to move weights is to read them from the trainer's own memory."


class Model(Actor):
    model: Any

    @endpoint
    def logits(self, tokens: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            return self.model.eval()(tokens).logits


class Trainer(Model):
    def __init__(self, name: str) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=5e-5)
        self.publisher = store.publisher("policy", self.model).get()

    @endpoint
    def step(self, tokens: torch.Tensor) -> float:
        loss = self.model.train()(tokens, labels=tokens).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.publisher.publish().get()
        return loss.item()


class Generator(Model):
    def __init__(self, name: str) -> None:
        # It starts with random weights: all that it knows comes from the trainer.
        self.model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=torch.float32)
        self.subscriber = store.subscriber("policy", self.model).get()

    @endpoint
    def sync(self) -> store.Pulled | None:
        self.subscriber.pull_next(progress=lambda done, total: print(f"{done / 1e6:.0f} of {total / 1e6:.0f} MB")).get()
        return self.subscriber.last_pull


async def main(name: str, steps: int) -> None:
    tokens = AutoTokenizer.from_pretrained(name)(LESSON, return_tensors="pt").input_ids
    await store.initialize()
    async with await proc_mesh(gpus=2) as procs:
        trainer, generator = await asyncio.gather(
            procs.slice(gpus=0).spawn("trainer", Trainer, name), procs.slice(gpus=1).spawn("generator", Generator, name)
        )
        for _ in range(steps):
            loss = await trainer.step.call_one(tokens)
            start = time.perf_counter()
            pulled = await generator.sync.call_one()
            took = f"{pulled.bytes / 1e6:.0f} MB over {pulled.transports[0]} in {time.perf_counter() - start:.3f} s"
            if not torch.equal(await trainer.logits.call_one(tokens), await generator.logits.call_one(tokens)):
                sys.exit(f"version {pulled.version}: the logits differ")
            print(f"version {pulled.version}: loss {loss:.3f}, {took}, logits equal")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name, or a folder")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--metrics", metavar="HOST:PORT", help="serve Prometheus there, for all three processes")
    arguments = parser.parse_args()
    if arguments.metrics:
        metrics.serve(arguments.metrics)
    asyncio.run(main(arguments.model, arguments.steps))
