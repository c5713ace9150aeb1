"""S6, with each program on a host of its own. Each host is a network namespace, so these need root and iproute2."""

import itertools
import os
import secrets
import shutil
import time

import programs
import pytest
from helpers import until
from programs import Program, bridged_hosts

pytestmark = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2")

PARTIES = ["store", "trainer", "generator"]
ADDRESS = "192.0.2.100:7000"
"""It belongs to whichever host has the store, as the address of a Kubernetes Service does."""
PROMISED_SECONDS = 5


class Cluster:
    def __init__(self, stack, liveness):
        self._stack = stack
        self.hosts = dict(zip([*PARTIES, "spare"], bridged_hosts(stack, 4), strict=True))
        self.env = {"ACTIX_MESH_SECRET": secrets.token_hex(), "ACTIX_MESH_LIVENESS": liveness}
        self.running = {}
        self.hosts["store"].shell("ip address add 192.0.2.100/32 dev eth0")

    def start(self, party, on=None):
        host = self.hosts[on or party]
        if party == "store":
            own_address = f"192.0.2.{list(self.hosts).index(on or party) + 1}"
            arguments = ["-m", "actix_mesh", "serve", "0.0.0.0:7000"]
            env = {"ACTIX_MESH_ANNOUNCE": own_address}
        else:
            arguments = [programs.__file__, party]
            env = {"ACTIX_MESH_STORE": ADDRESS}

        self.running[party] = Program(self._stack, *arguments, host=host, env=self.env | env)
        return self.running[party].up_at

    def members(self):
        """The process ids that the store lists on the feed."""
        status = programs.status(ADDRESS, self.hosts["spare"], self.env)
        pids = {member["proc"]: member["pid"] for member in status["members"]}
        return {pids[one["proc"]] for feed in status["feeds"] for one in feed["publishers"] + feed["subscribers"]}

    def check_sync_resumes(self, since, what):
        seconds = self.running["generator"].seconds_until_fresh(since)

        # A trainer and a generator that know each other need no store, so ask the store too.
        expected = {self.running[party].process.pid for party in ("trainer", "generator")}
        until(lambda: expected <= self.members())
        listed = (time.monotonic_ns() - since) / 1e9

        print(f"{what}: fresh weights after {seconds:.2f} s, listed after {listed:.2f} s")
        assert max(seconds, listed) < PROMISED_SECONDS

    def outlast_liveness_limit(self, party):
        """Waits until the others have declared a silent party dead."""
        if party == "store":
            # A trainer's step takes at least 50 ms, and goes on without the store.
            self.running["trainer"].skip_lines()
            for _ in range(50):
                self.running["trainer"].line()
        else:
            until(lambda: self.running[party].process.pid not in self.members())
            for _ in range(3):
                self.members()


@pytest.mark.parametrize("order", list(itertools.permutations(PARTIES)), ids=", ".join)
def test_parties_start_in_any_order_and_each_may_be_killed_or_suspended(stack, order):
    cluster = Cluster(stack, liveness="1500ms")
    for party in order:
        since = cluster.start(party)
    cluster.check_sync_resumes(since, "started")

    for party in order:
        cluster.running[party].kill()
        cluster.check_sync_resumes(cluster.start(party), f"{party} killed")

        cluster.running[party].signal("SIGSTOP")
        cluster.outlast_liveness_limit(party)
        cluster.running[party].signal("SIGCONT")
        cluster.check_sync_resumes(time.monotonic_ns(), f"{party} suspended")


@pytest.mark.parametrize("party", PARTIES)
def test_a_partition_that_outlasts_the_liveness_limit_heals(stack, party):
    cluster = Cluster(stack, liveness="1500ms")
    cluster.check_sync_resumes(max(map(cluster.start, PARTIES)), "started")

    cluster.hosts[party].shell("ip link set eth0 down")
    cluster.outlast_liveness_limit(party)
    cluster.hosts[party].shell("ip link set eth0 up")
    cluster.check_sync_resumes(time.monotonic_ns(), f"{party} cut off")


def test_a_host_that_vanishes_is_replaced_long_before_the_liveness_limit(stack):
    cluster = Cluster(stack, liveness="1h")
    cluster.check_sync_resumes(max(map(cluster.start, PARTIES)), "started")

    cluster.hosts["store"].shell("ip link set eth0 down")
    cluster.running["store"].kill()
    cluster.hosts["spare"].shell("ip address add 192.0.2.100/32 dev eth0")
    for party in "trainer", "generator":
        cluster.hosts[party].shell("ip neighbour flush all")
    cluster.check_sync_resumes(cluster.start("store", on="spare"), "store moved")

    cluster.hosts["trainer"].shell("ip link set eth0 down")
    cluster.running["trainer"].kill()
    cluster.check_sync_resumes(cluster.start("trainer", on="spare"), "trainer moved")
