"""All-reduce through torch.distributed on one host: the actix_mesh backend against gloo, alternating in one run.

It prints a JSON row for each figure. Ours have `speed_vs_gloo`: gloo's median time over ours.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist

import actix_mesh.torch

SIDES = {"gloo": None, "default": "", "tcp": "tcp"}
"""Each side's ACTIX_RDMA_TRANSPORTS."""


def make_group(transports: str | None) -> dist.ProcessGroup:
    os.environ["ACTIX_RDMA_TRANSPORTS"] = transports or ""
    group: dist.ProcessGroup = dist.new_group(backend="gloo" if transports is None else "actix_mesh")
    return group


def transport_of(group: dist.ProcessGroup) -> str:
    if not isinstance(group, actix_mesh.torch.ProcessGroup):
        return "tcp"
    # Inline payloads travel in the mesh's messages.
    return "+".join(name for name, count in group.bytes_read().items() if count) or "inline"


def median_time(group: dist.ProcessGroup, ours: torch.Tensor, expected: torch.Tensor, calls: int) -> float:
    """Each call sums fresh inputs, and is checked. Large calls start together, so that no check is timed."""
    data, times = ours.clone(), []
    for _ in range(calls + 1):
        data.copy_(ours)
        if data.nbytes > 1 << 20:
            dist.barrier(group)
        start = time.perf_counter()
        dist.all_reduce(data, group=group)
        times.append(time.perf_counter() - start)
        if data.nbytes > 1 << 20:
            dist.barrier(group)
        if not torch.equal(data, expected):
            raise AssertionError("a sum is wrong")
    return statistics.median(times[1:])


def values(rank: int, nbytes: int) -> torch.Tensor:
    """Random whole numbers, whose sum is exact in any order."""
    return torch.randint(1, 1 << 16, (nbytes // 4,), generator=torch.Generator().manual_seed(rank), dtype=torch.float32)


def measure(rank: int, args: argparse.Namespace, store: str) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=args.ranks)
    for nbytes in args.sizes:
        groups = {side: make_group(transports) for side, transports in SIDES.items()}
        ours, calls = values(rank, nbytes), max(5, min(300, (64 << 20) // nbytes))
        expected = sum((values(other, nbytes) for other in range(args.ranks) if other != rank), ours)
        runs: dict[str, list[float]] = {side: [] for side in SIDES}
        for _ in range(args.runs):
            for side, group in groups.items():
                runs[side].append(median_time(group, ours, expected, calls))
        for side, group in groups.items():
            median = statistics.median(runs[side])
            row = {"peer": "gloo" if side == "gloo" else "actix-mesh", "transport": transport_of(group)}
            figures = {
                "bytes": nbytes,
                "median_us": round(median * 1e6, 2),
                "gb_per_s": round(nbytes / median / 1e9, 4),
            }
            ratio = round(statistics.median(runs["gloo"]) / median, 2)
            versus = {} if side == "gloo" else {"memory": "foreign", "forced": side == "tcp", "speed_vs_gloo": ratio}
            if rank == 0:
                print(json.dumps({**row, "case": "all_reduce", **figures, "ranks": args.ranks, **versus}), flush=True)
            dist.destroy_process_group(group)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[4 << 10, 64 << 20], help="in bytes")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    if min(args.sizes) < 4 or args.ranks < 1 or args.runs < 1:
        parser.error("sizes start at 4 bytes, and ranks and runs at 1")
    with tempfile.TemporaryDirectory() as folder:
        spawn = multiprocessing.get_context("spawn").Process
        ranks = [spawn(target=measure, args=(rank, args, f"file://{folder}/store")) for rank in range(args.ranks)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))


if __name__ == "__main__":
    main()
