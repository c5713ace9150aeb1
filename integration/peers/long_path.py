"""A default pull over a path with delay, against one with `relay=False`, alternating in one run.

A second, idle subscriber is there, so the default pull reads in chunks that it could relay. The two hosts are network
namespaces, and this script carries their packets, so it needs root. It prints one JSON row.
"""

import argparse
import fcntl
import json
import os
import select
import statistics
import struct
import subprocess
import sys
import time
from collections import defaultdict, deque

import numpy as np

from actix_mesh import store
from actix_mesh.actor import Actor, endpoint, join, serve

TUNSETIFF = 0x400454CA
BARE_IP_PACKETS = 0x1001
MTU = 65_000
ROUNDS = 5


def model(mib, seed):
    random = np.random.default_rng(seed)
    return {f"layer.{index}": random.integers(0, 256, 1 << 20, np.uint8) for index in range(mib)}


class Generator(Actor):
    @endpoint
    def measure(self, mib):
        sides = {"default": None, "unrelayed": False}
        weights = {side: model(mib, 1) for side in sides}
        subscribers = {side: store.subscriber("policy", weights[side], relay=sides[side]).get() for side in sides}
        _idle = store.subscriber("policy", model(mib, 1)).get()
        expected = model(mib, 0)

        times = defaultdict(list)
        for side in [*sides] * (2 + ROUNDS):
            for array in weights[side].values():
                array.fill(0)
            start = time.perf_counter()
            subscribers[side].pull().get()
            times[side].append(time.perf_counter() - start)
            assert all(np.array_equal(weights[side][name], array) for name, array in expected.items())
        return times


def run_rank(options):
    world = join().get()
    if os.environ["RANK"] != "0":
        return serve(world.slice(hosts=0)).get()

    store.initialize().get()
    _publisher = store.publisher("policy", model(options.mib, 0)).get()
    times = world.slice(hosts=1).spawn("generator", Generator).get().measure.call_one(options.mib).get()

    default, unrelayed = (statistics.median(times[side][-ROUNDS:]) for side in ("default", "unrelayed"))
    row = {"default_s": default, "unrelayed_s": unrelayed, "ratio": default / unrelayed, "first_s": times["default"][0]}
    print(json.dumps({"mib": options.mib, "rtt_ms": options.rtt} | {key: round(row[key], 3) for key in row}))


def start_host(rank, secret):
    """Gives the process, and the device through which its packets come and go."""
    name = f"path{rank}"
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", name.encode(), BARE_IP_PACKETS))

    set_up = (
        f"echo && read _ && ip link set lo up && ip address add 10.77.0.{rank + 1}/24 dev {name} && "
        f'ip link set {name} mtu {MTU} txqueuelen 10000 up && exec "$@" >&2'
    )
    job = {"RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_RANK": "0", "ACTIX_MESH_RENDEZVOUS": "10.77.0.1"}
    host = subprocess.Popen(
        ["unshare", "--net", "sh", "-c", set_up, "sh", sys.executable, *sys.argv],
        env=os.environ | job | {"ACTIX_MESH_SECRET": secret},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=sys.stdout,
    )

    host.stdout.readline()
    subprocess.run(["ip", "link", "set", name, "netns", str(host.pid)], check=True)
    host.stdin.write(b"\n")
    host.stdin.close()
    return host, device


def carry_packets(devices, delay, is_done):
    """Passes each device's packets to the other, `delay` seconds later."""
    other = dict(zip(devices, reversed(devices), strict=True))
    under_way = deque()

    while not is_done():
        wait = max(0, under_way[0][0] - time.monotonic()) if under_way else 0.1
        try:
            for device in select.select(devices, [], [], wait)[0]:
                under_way.append((time.monotonic() + delay, other[device], os.read(device, MTU)))
            while under_way and under_way[0][0] <= time.monotonic():
                os.write(*under_way.popleft()[1:])
        except OSError:
            # A host is not up yet, or has gone. The packet is lost, as on any network.
            continue


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rtt", type=float, default=20, help="the round trip, in milliseconds")
    parser.add_argument("--mib", type=int, default=32, help="the model's size")
    options = parser.parse_args()

    if "RANK" in os.environ:
        sys.exit(run_rank(options))

    import common

    common.isolate(limit_s=600)
    secret = os.urandom(16).hex()
    (first, one_end), (_, other_end) = (start_host(rank, secret) for rank in range(2))
    carry_packets([one_end, other_end], options.rtt / 2000, lambda: first.poll() is not None)
    sys.exit(first.returncode)
