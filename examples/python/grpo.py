"""GRPO: an FSDP2 trainer teaches SmolLM2 to answer a sum with the bare number, and `vllm serve` generates.

    python -m actix_mesh serve 127.0.0.1:7000 &
    VLLM_SERVER_DEV_MODE=1 vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1 \\
        --weight-transfer-config '{"backend": "actix_mesh"}' &
    torchrun --nproc-per-node 2 grpo.py     # once vLLM is up

The engine generates the next batch while the trainer learns from this one, so rollouts lag by one version. The trainer
runs on the CPU.
"""

import argparse
import random
import re
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import requests
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm
from transformers import AutoModelForCausalLM
from vllm.distributed.weight_transfer import HTTPVLLMWeightSyncClient, ModuleSource, WeightTransferTrainerFactory

from actix_mesh.vllm import TrainerInitInfo

QUESTIONS = 2  # for each rank and step
GROUP = 8  # answers to each question
CLIP = 0.2


@dataclass
class Rollout:
    prompt: list[int]
    answer: list[int]
    log_probs: list[float]  # of the answer's tokens, as the engine sampled them
    version: int
    reward: float
    advantage: float


def reward_for(text: str, total: int) -> float:
    """Half is for the right sum, and half for a number with few words around it."""
    numbers = re.findall(r"\d+", text)
    if not numbers:
        return 0.0
    return (numbers[-1] == str(total)) / 2 + 1 / len(text.split()) / 2


def generate(url: str) -> list[Rollout]:
    pairs = [(random.randrange(5), random.randrange(5)) for _ in range(QUESTIONS)]
    request = {
        "prompt": [f"Q: What is {a} + {b}?\nA:" for a, b in pairs],
        "n": GROUP,
        "max_tokens": 10,
        "stop": "\n",
        "temperature": 1.0,
        "logprobs": 0,
        "return_token_ids": True,
        "return_weight_versions": True,
    }
    response = requests.post(f"{url}/v1/completions", json=request, timeout=600)
    response.raise_for_status()
    choices = response.json()["choices"]

    rollouts = []
    for index, pair in enumerate(pairs):
        group = choices[index * GROUP : (index + 1) * GROUP]
        rewards = [reward_for(choice["text"], sum(pair)) for choice in group]
        mean, spread = statistics.mean(rewards), statistics.stdev(rewards)

        for choice, reward in zip(group, rewards, strict=True):
            rollout = Rollout(
                prompt=choice["prompt_token_ids"],
                answer=choice["token_ids"],
                log_probs=choice["logprobs"]["token_logprobs"],
                version=int(choice["weight_versions"][0]["version"]),
                reward=reward,
                advantage=(reward - mean) / (spread + 1e-4),
            )
            rollouts.append(rollout)
    return rollouts


def grpo_loss(model: Any, rollouts: list[Rollout]) -> torch.Tensor:
    # The padding comes last, where no token attends to it.
    tokens = pad_sequence([torch.tensor(each.prompt + each.answer) for each in rollouts], batch_first=True)
    logits = model(tokens, use_cache=False).logits[:, :-1]
    log_probs = -torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")

    losses = []
    for row, rollout in zip(log_probs.view(len(rollouts), -1), rollouts, strict=True):
        now = row[len(rollout.prompt) - 1 :][: len(rollout.answer)]
        ratio = (now - torch.tensor(rollout.log_probs)).exp()
        clipped = ratio.clamp(1 - CLIP, 1 + CLIP)
        losses.append(-torch.minimum(ratio * rollout.advantage, clipped * rollout.advantage).mean())
    return torch.stack(losses).mean()


def mean_over_ranks(value: float) -> float:
    total = torch.tensor(value)
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def main(name: str, url: str, store: str, steps: int) -> None:
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-5)

    sender = WeightTransferTrainerFactory.trainer_init(
        TrainerInitInfo(address=store, name="policy", rank=rank, cast=torch.bfloat16),
        client=HTTPVLLMWeightSyncClient(url),
        source=ModuleSource(model),
    )
    sender.send_weights()  # The engine may have another run's weights.

    rewards = []
    rollouts = generate(url)
    with ThreadPoolExecutor(1) as background, tqdm(range(steps), disable=rank != 0) as progress:
        for _ in progress:
            upcoming = background.submit(generate, url)
            lag = sender.version - rollouts[0].version

            grpo_loss(model, rollouts).backward()
            optimizer.step()
            optimizer.zero_grad()

            learnt_from, rollouts = rollouts, upcoming.result()
            rewards.append(mean_over_ranks(statistics.mean(each.reward for each in learnt_from)))

            began = time.perf_counter()
            sender.send_weights()
            sync = f"{time.perf_counter() - began:.2f}s"
            progress.set_postfix(reward=f"{rewards[-1]:.2f}", version=sender.version, lag=lag, sync=sync)

    if rank == 0:
        print(f"mean reward: {statistics.mean(rewards[:3]):.2f} at first, {statistics.mean(rewards[-3:]):.2f} at last")
    sender.shutdown()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="vLLM's")
    parser.add_argument("--store", default="127.0.0.1:7000")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    main(arguments.model, arguments.url, arguments.store, arguments.steps)
