"""Runs actix_mesh, NIXL and Monarch in turn, all from Python, and prints the ratios of their medians.

Run it with an interpreter that has actix_mesh and numpy (and matplotlib, for --plot). The peers' interpreter needs
    pip install numpy torchmonarch==0.7.0 && pip install --no-deps nixl-cu12==1.5.1
Each side gets a network namespace with only loopback. Each peer gets its best configuration, and we our defaults.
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
TRANSFERS = ["read", "write", "sync"]


def sides(peers):
    """Each side's group, whether it is ours, its command and its environment."""
    return [
        ("same host", True, [sys.executable, "ours.py", *TRANSFERS], {}),
        ("same host", False, [peers, "nixl_peer.py", "all"], {}),
        ("tcp", True, [sys.executable, "ours.py", "tcp", "foreign", *TRANSFERS], {}),
        ("tcp", False, [peers, "nixl_peer.py", "tcp"], SEGMENTS),
        ("actors", True, [sys.executable, "ours.py", "call", "spawn_8"], {}),
        ("actors", False, [peers, "monarch_peer.py"], {}),
    ]


def rows_of(command, environment):
    # NIXL crashes as it exits, after its rows, so only the rows tell whether a side ran.
    done = subprocess.run(command, cwd=HERE, env=os.environ | environment, capture_output=True, text=True)
    rows = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    if not rows:
        sys.exit(f"{command[1]} printed no rows:\n{done.stderr[-2000:]}")
    return rows


def measure(options):
    """Medians over the rounds: the peers' by (group, case, bytes), and ours by that and the variant."""
    ours, theirs = defaultdict(list), defaultdict(list)
    for number in range(options.rounds):
        print(f"round {number + 1} of {options.rounds}", file=sys.stderr)
        for group, is_ours, command, environment in sides(options.peers):
            if group not in options.groups:
                continue
            for row in rows_of(command, environment | {"PEER_SIZES": json.dumps(options.sizes)}):
                is_size = row["median_us"] is None
                key, value = (group, row["case"], 0 if is_size else row["bytes"]), row["median_us"] or row["bytes"]
                variant = " ".join(row[name] for name in ("memory", "exposure", "kind") if name in row)
                (ours[key, variant] if is_ours else theirs[key]).append(value)
    return ({key: statistics.median(values) for key, values in side.items()} for side in (ours, theirs))


def plot(ours, theirs, path):
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
    for panel, group in zip(panels, ["same host", "tcp"], strict=True):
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
    parser.add_argument("--sizes", type=int, nargs="+", default=[8, 1 << 30], help="multiples of 8")
    groups = ["same host", "tcp", "actors"]
    parser.add_argument("--groups", nargs="+", default=groups, choices=groups)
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
