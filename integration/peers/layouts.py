"""What layouts cost, from Python: planning many names, FP8 beside torch, and a put beside its get.

It prints a JSON row for each figure. The sides of a ratio take turns, and each result is checked.
"""

import json
import statistics
import time
from collections import defaultdict

import torch
from model_sync import SHAPES

from actix_mesh import store
from actix_mesh.actor import proc_mesh

ROUNDS = 5


def medians(sides, warm_up):
    times = defaultdict(list)
    for _ in range(warm_up + ROUNDS):
        for side, run in sides.items():
            start = time.perf_counter()
            run()
            times[side].append(time.perf_counter() - start)
    return {f"{side}_ms": round(statistics.median(seconds[-ROUNDS:]) * 1000, 1) for side, seconds in times.items()}


def planning(count):
    """A new subscriber's first pull, of half the columns of a wrapped model's tiny experts, from 4 ranks."""
    names = [f"model.layers.{index // 600}.experts.{index % 600}.weight" for index in range(count)]
    whole = torch.randn(count, 4, 4)

    publishers = []
    for rank in range(4):
        rows = (store.Shard(matrix[rank : rank + 1], (4, 4), (rank, 0)) for matrix in whole)
        weights = {f"module._orig_mod.{name}": row for name, row in zip(names, rows, strict=True)}
        publishers.append(store.publisher(str(count), weights, rank=rank, world_size=4).get())

    seconds = []
    for _ in range(ROUNDS):
        columns = torch.zeros(count, 4, 2)
        weights = {name: store.Shard(part, (4, 4), (0, 2)) for name, part in zip(names, columns, strict=True)}
        subscriber = store.subscriber(str(count), weights, strict=True).get()
        subscriber.pull().get()
        assert torch.equal(columns, whole[:, :, 2:])
        seconds.append(subscriber.last_pull.seconds)

    median = statistics.median(seconds)
    return {"case": "planning", "names": count, "ms": round(median * 1e3), "us_a_name": round(median / count * 1e6, 1)}


def quantize(matrix):
    blocks = matrix.float().unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    factors = 448 / blocks.abs().amax(dim=(1, 3), keepdim=True)
    return (blocks * factors).clamp(-448, 448).to(torch.float8_e4m3fn).view(matrix.shape), 1 / factors


def fp8(weights):
    publisher = store.publisher("fp8", weights, fp8="*").get()
    expected = {}
    sides = {
        "commit": lambda: publisher.publish().get(),
        "torch": lambda: expected.update((name, quantize(matrix)[0]) for name, matrix in weights.items()),
    }
    row = medians(sides, warm_up=2)

    got = {name: torch.empty_like(matrix) for name, matrix in expected.items()}
    store.subscriber("fp8", got).get().pull().get()
    assert all(torch.equal(got[name].view(torch.uint8), expected[name].view(torch.uint8)) for name in got)
    return {"case": "fp8", **row, "against_torch": round(row["torch_ms"] / row["commit_ms"], 2)}


def put_and_get(weights):
    got = {name: torch.zeros_like(matrix) for name, matrix in weights.items()}
    sides = {
        "put": lambda: store.put_state_dict(weights, "model").get(),
        "get": lambda: store.get_state_dict("model", got).get(),
    }
    row = medians(sides, warm_up=3)

    assert all(torch.equal(got[name], weights[name]) for name in got)
    return {"case": "put", **row, "times_the_get": round(row["put_ms"] / row["get_ms"], 2)}


if __name__ == "__main__":
    import common

    common.isolate(limit_s=600)
    torch.set_num_threads(2)
    with proc_mesh(volumes=1).get() as procs:
        store.initialize(procs).get()
        for count in 4625, 9250, 18_500, 37_000:
            print(json.dumps(planning(count)), flush=True)

        weights = {name: torch.randn(shape).bfloat16() for name, shape in SHAPES.items()}
        for case in fp8, put_and_get:
            print(json.dumps(case(weights)), flush=True)
