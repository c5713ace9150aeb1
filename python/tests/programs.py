"""A store, trainers and generators as separate programs, and the hosts that they run on.

Run as a script, this is the trainer or the generator. Neither has any code that reconnects.
"""

import json
import os
import queue
import random
import signal
import subprocess
import sys
import threading
import time

import numpy as np
from helpers import PATIENCE, run_python

from actix_mesh import store

SIZES = [700_000, 3, 250_000]


def weights_at(stamp):
    """Random bytes that follow from the time at which they were made."""
    random_bytes = np.random.default_rng(stamp).bytes
    weights = {f"layer{index}": np.frombuffer(random_bytes(size), "u1").copy() for index, size in enumerate(SIZES)}
    return weights | {"stamp": np.array([stamp])}


def train():
    weights = weights_at(time.monotonic_ns())
    publisher = store.publisher("policy", weights).get()
    while True:
        print(publisher.version, flush=True)
        time.sleep(0.05)
        weights.update(weights_at(time.monotonic_ns()))
        publisher.publish().get()


def generate():
    weights = weights_at(0)
    subscriber = store.subscriber("policy", weights).get()
    while True:
        if subscriber.version is None or subscriber.version % 2:
            subscriber.pull_next().get()
        else:
            subscriber.fetch_next().get()
            subscriber.apply().get()

        stamp = int(weights["stamp"][0])
        assert all(np.array_equal(weights[name], tensor) for name, tensor in weights_at(stamp).items()), "torn"
        print(stamp, flush=True)


def free_address():
    """A loopback address that no other test uses, with a port that the kernel never hands out."""
    host = ".".join(str(random.randrange(1, 255)) for _ in range(3))
    return f"127.{host}:{random.randrange(20_000, 29_000)}"


class Program:
    """A process whose lines are read as they come. It is killed with the stack."""

    def __init__(self, stack, *arguments, host=None, env=None):
        command = [*(host.prefix if host else []), sys.executable, *map(str, arguments)]
        self.process = subprocess.Popen(command, env=os.environ | (env or {}), stdout=subprocess.PIPE, text=True)
        stack.callback(self.kill)

        self._lines = queue.Queue()
        threading.Thread(target=self._read, daemon=True).start()
        self.line()
        self.up_at = time.monotonic_ns()

    def _read(self):
        with self.process.stdout as lines:
            for line in lines:
                self._lines.put(line)
        self._lines.put(None)

    def line(self):
        line = self._lines.get(timeout=PATIENCE)
        assert line is not None, f"it ended with {self.process.wait()}"
        return line

    def skip_lines(self):
        while not self._lines.empty():
            self.line()

    def signal(self, name):
        self.process.send_signal(getattr(signal, name))

    def kill(self):
        self.process.kill()
        self.process.wait()

    def seconds_until_fresh(self, since):
        """For a generator: how long after `since` it had weights that were made after that."""
        while int(self.line()) < since:
            assert time.monotonic_ns() - since < PATIENCE * 1e9
        return (time.monotonic_ns() - since) / 1e9


class Namespace:
    """A network namespace, which ends with the stack."""

    def __init__(self, stack):
        script = "ip link set lo up && echo && read -r _"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = stack.enter_context(subprocess.Popen(["unshare", "--net", "sh", "-c", script], **pipes))
        assert holder.stdout.readline() == b"\n"
        self.pid = holder.pid
        self.prefix = ["nsenter", f"--net=/proc/{self.pid}/ns/net"]

    def shell(self, script):
        subprocess.run([*self.prefix, "sh", "-ec", script], check=True)


def bridged_hosts(stack, count):
    """Hosts at 192.0.2.1 and up."""
    switch = Namespace(stack)
    switch.shell("ip link add bridge0 up type bridge")

    hosts = [Namespace(stack) for _ in range(count)]
    for number, host in enumerate(hosts, 1):
        switch.shell(f"ip link add port{number} up master bridge0 type veth peer name eth0 netns {host.pid}")
        host.shell(f"ip address add 192.0.2.{number}/24 dev eth0; ip link set eth0 up")
    return hosts


def status(address, host=None, env=None):
    if host is None:
        return json.loads(run_python("-m", "actix_mesh", "status", address, "--json", env=env).stdout)

    command = [*host.prefix, sys.executable, "-m", "actix_mesh", "status", address, "--json"]
    return json.loads(subprocess.run(command, env=os.environ | env, check=True, stdout=subprocess.PIPE).stdout)


if __name__ == "__main__":
    print("up", flush=True)
    {"trainer": train, "generator": generate}[sys.argv[1]]()
