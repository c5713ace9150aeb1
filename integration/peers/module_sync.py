"""Sync and the store on a real torch module, against its own `load_state_dict`, alternating in one run.

Both models are in this process, so the figures show what Python and the look-ups add to the copy. It prints a JSON row
for each call, whose `speed` is the median time of `load_state_dict` over its own. It needs transformers.
"""

import argparse
import json
import statistics
import sys
import time
from collections import defaultdict

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from actix_mesh import store


def main(name: str, rounds: int) -> None:
    config = AutoConfig.from_pretrained(name)
    trainer, generator = (AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16) for _ in range(2))
    store.initialize().get()
    publisher, subscriber = store.publisher("policy", trainer).get(), store.subscriber("policy", generator).get()
    ways = [
        {"load_state_dict": lambda: generator.load_state_dict(trainer.state_dict())},
        {"publish": lambda: publisher.publish().get(), "pull": lambda: subscriber.pull().get()},
        {
            "put": lambda: store.put_state_dict(trainer.state_dict(), "model").get(),
            "get": lambda: store.get_state_dict("model", generator.state_dict()).get(),
        },
    ]

    times = defaultdict(list)
    for way in ways * rounds:
        for parameter in trainer.parameters():
            parameter.detach().view(torch.int16).add_(1)
        for call, run in way.items():
            start = time.perf_counter()
            run()
            times[call].append(time.perf_counter() - start)
        if not all(map(torch.equal, trainer.parameters(), generator.parameters())):
            sys.exit(f"the weights differ after {' and '.join(way)}")

    medians = {call: statistics.median(seconds) for call, seconds in times.items()}
    for call, median in medians.items():
        speed = medians["load_state_dict"] / median
        print(json.dumps({"call": call, "ms": round(median * 1000, 1), "speed": round(speed, 2)}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name, or a folder")
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    main(arguments.model, arguments.rounds)
