"""The example that outlives a generator and a host. Each host is a network namespace."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import PATIENCE, is_gone, until
from programs import Program, bridged_hosts

pytestmark = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2")

EXAMPLE = Path(__file__).parents[2] / "examples/python/survivor.py"


def network_of(pid):
    return os.readlink(f"/proc/{pid}/ns/net")


class Job:
    """Follows what the example prints."""

    def __init__(self, stack, hosts):
        launcher = {"WORLD_SIZE": str(len(hosts)), "MASTER_ADDR": "192.0.2.1", "MASTER_PORT": "29500"}
        settings = {"ACTIX_MESH_SECRET": os.urandom(16).hex(), "ACTIX_MESH_LIVENESS": "5s"}
        # The namespaces share a kernel, but must not share memory.
        env = launcher | settings | {"ACTIX_RDMA_TRANSPORTS": "tcp", "OMP_NUM_THREADS": "1"}
        arguments = [EXAMPLE, "--gpus", "1", "--steps", "1000000000"]

        self.workers = {}
        for rank, host in list(enumerate(hosts))[1:]:
            command = [*host.prefix, sys.executable, *arguments]
            self.workers[rank] = stack.enter_context(
                subprocess.Popen(command, env=os.environ | env | {"RANK": f"{rank}"})
            )
            stack.callback(self.workers[rank].kill)

        # The first line, which this takes, must not be one that counts.
        announced = (
            "import runpy, sys; print(flush=True); del sys.argv[0]; runpy.run_path(sys.argv[0], None, '__main__')"
        )
        self.controller = Program(stack, "-c", announced, *arguments, host=hosts[0], env=env | {"RANK": "0"})
        self.pids = {}
        self.deaths = []

    def follow(self, is_done):
        """Reads on until a step has used every generator, and `is_done` of its reward."""
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            line = self.controller.line()
            if up := re.search(r"generator (\d) is up, as process (\d+)", line):
                self.pids[int(up[1])] = int(up[2])
            elif "has died" in line:
                self.deaths.append(line)
            elif (step := re.match(r"step \d+: reward (\S+) from 2 of 2", line)) and is_done(float(step[1])):
                return
        pytest.fail("it never came to hold")


def test_training_goes_on_after_the_death_of_a_generator_and_of_a_host(stack):
    pytest.importorskip("torch")
    hosts = bridged_hosts(stack, 3)
    job = Job(stack, hosts)
    job.follow(lambda _: len(job.pids) == 2)
    first = dict(job.pids)
    assert [network_of(first[rank]) for rank in range(2)] == [network_of(host.pid) for host in hosts[1:]]

    # Random weights would earn a generator 0.1, so a reward near 1 shows that both have the trainer's.
    os.kill(first[0], signal.SIGKILL)
    job.follow(lambda reward: job.pids[0] != first[0] and reward > 0.9)
    assert network_of(job.pids[0]) == network_of(hosts[1].pid)
    assert len(job.deaths) == 1 and "(rank 0) has died: its process was killed by signal 9" in job.deaths[0]

    # The host goes without a word.
    hosts[2].shell("ip link set eth0 down")
    job.workers[2].kill()
    job.follow(lambda reward: job.pids[1] != first[1] and reward > 0.9)
    assert network_of(job.pids[1]) == network_of(hosts[1].pid)
    assert len(job.deaths) == 2 and "(rank 1) has died" in job.deaths[1]

    job.controller.kill()
    until(lambda: all(map(is_gone, [*first.values(), *job.pids.values()])))
