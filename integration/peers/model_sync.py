"""Weight sync of a model's layer matrices between processes, beside a gloo broadcast and the machine's limit.

The model is Qwen3-0.6B's 196 layer matrices, in torch's own memory. The sides take turns within one run:

- ours: a commit and then every rank's pull, on default settings;
- gloo: the trainer casts and cuts each matrix and broadcasts each part, one at a time or a few, whichever is faster;
- the limit: torch's `copy_` of the same elements within one process, on two threads.

It prints a JSON row for each case. Every round has new values, and every side's result is checked.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict, deque
from dataclasses import dataclass

import torch
import torch.distributed as dist

from actix_mesh import store
from actix_mesh.actor import Actor, endpoint, proc_mesh

LAYER = {
    "self_attn.q_proj": (2048, 1024),
    "self_attn.k_proj": (1024, 1024),
    "self_attn.v_proj": (1024, 1024),
    "self_attn.o_proj": (1024, 2048),
    "mlp.gate_proj": (3072, 1024),
    "mlp.up_proj": (3072, 1024),
    "mlp.down_proj": (1024, 3072),
}
SHAPES = {f"model.layers.{layer}.{name}.weight": shape for layer in range(28) for name, shape in LAYER.items()}
GLOO_WINDOWS = [1, 8]
"""How many broadcasts are under way at once."""


@dataclass(frozen=True)
class Case:
    dtype: torch.dtype
    """The trainer's. Generators always have bfloat16."""
    ranks: int
    """Each has an equal share of every matrix's columns."""
    published_as: torch.dtype | None = None
    """The publisher's own cast, which is not a default."""

    def columns(self, matrix, rank):
        return matrix.chunk(self.ranks, dim=1)[rank]

    def empty_share(self):
        return {
            name: torch.zeros(rows, columns // self.ranks, dtype=torch.bfloat16)
            for name, (rows, columns) in SHAPES.items()
        }


CASES = {
    "bf16": Case(torch.bfloat16, 1),
    "cast": Case(torch.float32, 1),
    "publisher_cast": Case(torch.float32, 1, published_as=torch.bfloat16),
    "columns": Case(torch.bfloat16, 4),
}


def digest(matrices):
    return [int(matrix.view(torch.int64).sum()) for matrix in matrices]


def join_gloo(case, rank, file):
    """Gives a group for each generator, which has that and the trainer."""
    dist.init_process_group("gloo", init_method=f"file://{file}", rank=rank, world_size=case.ranks + 1)
    return [dist.new_group([0, generator + 1]) for generator in range(case.ranks)]


def broadcast(parts, window):
    under_way = deque()
    for part, group in parts:
        under_way.append(dist.broadcast(part, 0, group, async_op=True))
        if len(under_way) == window:
            under_way.popleft().wait()
    for work in under_way:
        work.wait()


class Generator(Actor):
    @endpoint
    def start(self, feed, case, rank, file):
        self.weights = case.empty_share()
        self.group = join_gloo(case, rank + 1, file)[rank]
        shards = {
            name: store.Shard(share, SHAPES[name], (0, rank * share.shape[1])) for name, share in self.weights.items()
        }
        self.subscriber = store.subscriber(feed, shards, cast=case.dtype != torch.bfloat16).get()

    @endpoint
    def pull(self):
        self.subscriber.pull().get()
        return self.subscriber.last_pull.transports

    @endpoint
    def receive(self, window):
        broadcast(((share, self.group) for share in self.weights.values()), window)

    @endpoint
    def digest(self):
        return digest(self.weights.values())


def measure(name, rounds, file):
    case = CASES[name]
    weights = {name: torch.randn(shape).to(case.dtype) for name, shape in SHAPES.items()}
    local = [case.empty_share() for _ in range(case.ranks)]

    procs = proc_mesh(ranks=case.ranks).get()
    generators = procs.spawn("generator", Generator).get()
    starts = [generators.slice(ranks=rank).start.call_one(name, case, rank, file) for rank in range(case.ranks)]
    groups = join_gloo(case, 0, file)
    for start in starts:
        start.get()
    publisher = store.publisher(name, weights, cast=case.published_as).get()

    times = defaultdict(list)
    transports = set()

    def ours():
        start = time.perf_counter()
        publisher.publish().get()
        times["commit"].append(time.perf_counter() - start)
        transports.update(*generators.pull.call().get().values())

    def gloo(window):
        received = generators.receive.call(window)
        parts = (
            (case.columns(matrix, rank).to(torch.bfloat16).contiguous(), groups[rank])
            for matrix in weights.values()
            for rank in range(case.ranks)
        )
        broadcast(parts, window)
        received.get()

    def limit():
        for rank, share in enumerate(local):
            for name, matrix in weights.items():
                share[name].copy_(case.columns(matrix, rank))

    def timed(side, run, *arguments):
        start = time.perf_counter()
        run(*arguments)
        times[side].append(time.perf_counter() - start)

    # The first rounds connect, plan, and touch each snapshot's pages.
    warm_up = 4
    sides = [("ours", ours), *((window, gloo, window) for window in GLOO_WINDOWS)]
    for side in sides * (warm_up + rounds):
        for matrix in weights.values():
            matrix.mul_(-1.01)
        timed("limit", limit)
        time.sleep(0.05)  # Torch's threads spin for a while after an op.
        timed(*side)
        if generators.digest.call().get().values() != [digest(share.values()) for share in local]:
            sys.exit(f"the weights differ after {side[0]}")

    publisher.close()
    procs.stop().get()
    dist.destroy_process_group()

    medians = {side: statistics.median(seconds[-rounds:]) for side, seconds in times.items()}
    best_gloo = min(medians[window] for window in GLOO_WINDOWS)
    return {
        "case": name,
        "transports": sorted(transports),
        "ours_ms": round(medians["ours"] * 1000, 1),
        "commit_ms": round(medians["commit"] * 1000, 1),
        "first_ms": [round(seconds * 1000) for seconds in times["ours"][:warm_up]],
        "gloo_ms": round(best_gloo * 1000, 1),
        "limit_ms": round(medians["limit"] * 1000, 1),
        "against_gloo": round(best_gloo / medians["ours"], 2),
        "of_limit": round(medians["limit"] / medians["ours"], 2),
    }


if __name__ == "__main__":
    import common

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--tcp", action="store_true", help="use that transport, and not shared memory")
    parser.add_argument("--congestion", help="the host's congestion control, such as bbr or cubic")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    common.isolate(limit_s=900, congestion=options.congestion)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if options.tcp:
        os.environ["ACTIX_RDMA_TRANSPORTS"] = "tcp"

    torch.set_num_threads(2)
    store.initialize().get()
    with tempfile.TemporaryDirectory() as folder:
        for name in options.cases:
            row = measure(name, options.rounds, f"{folder}/{name}")
            print(json.dumps(row | {"congestion": common.congestion_control()}), flush=True)
