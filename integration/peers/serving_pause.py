"""How long a torch model's calls wait while it takes new weights from behind a slow link. It needs root.

    integration/shaped-hosts 2 500mbit python integration/peers/serving_pause.py [MODEL]

The hosts have no way out, so the model must be in the hub's cache already. A thread calls one small layer of the model
over and over. Its longest call is the pause, since every method of every layer waits for a pull or an apply.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

os.environ["HF_HUB_OFFLINE"] = "1"

import torch
from transformers import AutoModelForCausalLM

from actix_mesh import store

ADDRESS = "10.77.0.1:7000"
ROUNDS = 5


def train(model):
    publisher = store.publisher("policy", model).get()
    while not store.exists("done").get():
        time.sleep(2)
        publisher.publish().get()


def longest_call_during(model, swap):
    layer = model.model.norm
    hidden = torch.ones(1, model.config.hidden_size, dtype=torch.bfloat16)

    with ThreadPoolExecutor(1) as pool, torch.no_grad():
        swapping = pool.submit(swap)
        longest = 0
        while not swapping.done():
            start = time.perf_counter()
            layer(hidden)
            longest = max(longest, time.perf_counter() - start)
            time.sleep(0.001)
        swapping.result()
    return longest


def serve(model):
    subscriber = store.subscriber("policy", model).get()
    subscriber.pull().get()

    def fetch_and_apply():
        subscriber.fetch_next().get()
        subscriber.apply().get()

    pauses = {"pull": [], "apply": []}
    pulls = []
    for _ in range(ROUNDS):
        pauses["pull"].append(longest_call_during(model, lambda: subscriber.pull_next().get()))
        pulls.append(subscriber.last_pull.seconds)
        pauses["apply"].append(longest_call_during(model, fetch_and_apply))
    store.put("done", True).get()

    pull = statistics.median(pulls)
    print(f"a pull of {subscriber.last_pull.bytes / 1e6:.0f} MB takes {pull:.2f} s")
    for way, seconds in pauses.items():
        print(f"{way}: calls wait {statistics.median(seconds):.3f} s, {statistics.median(seconds) / pull:.3f} of that")


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    is_trainer = os.environ["SHAPED_HOST"] == "0"

    with contextlib.ExitStack() as stack:
        if is_trainer:
            server = stack.enter_context(subprocess.Popen([sys.executable, "-m", "actix_mesh", "serve", ADDRESS]))
            stack.callback(server.terminate)

        store.connect(ADDRESS).get()
        (train if is_trainer else serve)(model)


if __name__ == "__main__":
    main(*sys.argv[1:])
