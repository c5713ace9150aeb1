"""Runs us and our peers in turn, and prints the ratios of the medians: NIXL and Monarch from Python, ractor from Rust.

Run it with an interpreter that has actix_mesh and numpy (and matplotlib, for --plot). The peers' interpreter needs
    pip install numpy torchmonarch==0.7.0 && pip install --no-deps nixl-cu12==1.5.1
The Python sides get network namespaces with only loopback. Each peer gets its best configuration, and we our defaults.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

HERE = Path(__file__).parent
SEGMENTS = {"UCX_TCP_TX_SEG_SIZE": "1M", "UCX_TCP_RX_SEG_SIZE": "1M"}
SIZES = [8, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 1 << 30]
TRANSFERS = ["read", "write", "sync"]


def cargo_run(manifest, *arguments):
    return ["cargo", "run", "--quiet", "--release", "--manifest-path", manifest, *arguments]


def groups(peers):
    """Each group's command for us, and its commands for the peer with their environments. The peer's best counts."""
    ours, ractor = [sys.executable, "ours.py"], cargo_run("ractor/Cargo.toml", "--target-dir", "../../target/ractor")
    return {
        "same-host": ([*ours, *TRANSFERS], [([peers, "nixl_peer.py", "all"], {})]),
        "tcp": ([*ours, "tcp", "foreign", *TRANSFERS], [([peers, "nixl_peer.py", "tcp"], SEGMENTS)]),
        "actors": ([*ours, "call", "spawn_8"], [([peers, "monarch_peer.py"], {})]),
        "rust": (
            cargo_run("../../Cargo.toml", "--bin", "bench", "--", "--json", "call"),
            [([*ractor, runtime], {}) for runtime in ("one-thread", "threads")],
        ),
    }


def rows_of(command, environment):
    # NIXL crashes as it exits, after its rows, so only the rows tell whether a side ran.
    done = subprocess.run(command, cwd=HERE, env=os.environ | environment, capture_output=True, text=True)
    rows = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    if not rows:
        sys.exit(f"{command} printed no rows:\n{done.stderr[-2000:]}")
    return rows


def figures(group, command, environment):
    """Yields one run's figures: ((group, case, bytes), variant, microseconds or a size)."""
    for row in rows_of(command, environment):
        is_size = row["median_us"] is None
        variant = " ".join(row[name] for name in ("memory", "exposure", "kind") if name in row)
        yield (group, row["case"], 0 if is_size else row["bytes"]), variant, row["median_us"] or row["bytes"]


def measure(options):
    """Medians over the rounds: ours by key and variant, and the peers' by key."""
    ours = defaultdict(list)
    theirs = defaultdict(list)
    shared = {"PEER_SIZES": json.dumps(options.sizes), "PEER_CONGESTION": options.congestion}
    for number in range(options.rounds):
        print(f"round {number + 1} of {options.rounds}", file=sys.stderr)
        for group in options.groups:
            our_command, configurations = groups(options.peers)[group]
            for key, variant, value in figures(group, our_command, shared):
                ours[key, variant].append(value)
            best = {}
            for command, environment in configurations:
                for key, _, value in figures(group, command, environment | shared):
                    best[key] = min(value, best.get(key, value))
            for key, value in best.items():
                theirs[key].append(value)
    return ({key: statistics.median(values) for key, values in side.items()} for side in (ours, theirs))


def plot(ours, theirs, path):
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
    for panel, group in zip(panels, ["same-host", "tcp"], strict=True):
        lines = defaultdict(dict)
        named = [(key, f"actix_mesh, {variant}", time) for (key, variant), time in ours.items()]
        for (its_group, case, size), name, time in named + [(key, "NIXL", time) for key, time in theirs.items()]:
            if (its_group, case) == (group, "read") and "read-only" not in name:
                lines[name][size] = size / time / 1e3
        for name, points in lines.items():
            colour = "tab:gray" if name == "NIXL" else "tab:blue" if "allocated" in name else "tab:orange"
            panel.loglog(*zip(*sorted(points.items()), strict=True), marker="o", label=name, color=colour)
        panel.set(title=f"Reads from Python, {group}", xlabel="bytes")
        panel.legend()
    panels[0].set_ylabel("GB/s")
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", default=sys.executable, help="the interpreter that has NIXL and Monarch")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, help="multiples of 8")
    parser.add_argument("--groups", nargs="+", default=list(groups("")), choices=list(groups("")))
    parser.add_argument("--congestion", default="", help="the host's congestion control, such as bbr or cubic")
    parser.add_argument("--plot", help="a file for the plot of throughput by size")
    options = parser.parse_args()
    ours, theirs = measure(options)
    print(f"{'':10} {'case':9} {'bytes':>10} {'':20} {'ours':>12} {'peer':>12}  ratio  (µs; bytes for idle_rss)")
    for (key, variant), value in ours.items():
        if key in theirs:
            (group, case, size), peer = key, theirs[key]
            print(f"{group:10} {case:9} {size:10} {variant:20} {value:12.2f} {peer:12.2f} {peer / value:6.2f}")
    if options.plot:
        plot(ours, theirs, options.plot)


if __name__ == "__main__":
    main()
