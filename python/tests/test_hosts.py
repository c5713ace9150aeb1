"""Jobs on machines as people have them. Each host is a network namespace, so these need root and iproute2."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
from helpers import PATIENCE, write_script

pytestmark = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2")

TAP = Path(__file__).parents[2] / "integration/cluster/tap"
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


class Host:
    """A namespace with only loopback. It ends when its first process loses its input, and takes the others along."""

    def __init__(self, stack):
        self._stack = stack
        script = "ip link set lo up && echo && read -r _"
        unshare = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "sh", "-c", script]
        self._holder = stack.enter_context(subprocess.Popen(unshare, **PIPES))
        assert self._holder.stdout.readline() == "\n"
        self.pid = self._holder.pid

    def start(self, *command, env=None):
        spaces = [f"--net=/proc/{self.pid}/ns/net", f"--mount=/proc/{self.pid}/ns/mnt"]
        spaces.append(f"--pid=/proc/{self.pid}/ns/pid_for_children")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("ACTIX_")}
        process = subprocess.Popen(["nsenter", *spaces, *map(str, command)], env=inherited | (env or {}), **PIPES)
        self._stack.enter_context(process)
        self._stack.callback(self._holder.stdin.close)
        return process

    def shell(self, script):
        assert output_of(self.start("sh", "-ec", script)) == ""


def output_of(process):
    output, _ = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, output
    return output.strip()


@pytest.fixture
def host():
    with ExitStack() as stack:
        yield Host(stack)


@pytest.fixture
def hosts(tmp_path):
    """node0 and another, with no default route. As on Debian, node0's own name is 127.0.1.1 there."""
    with ExitStack() as stack:
        pair = Host(stack), Host(stack)
        link = f"ip link add eth0 netns {pair[0].pid} type veth peer name eth0 netns {pair[1].pid}"
        subprocess.run(["unshare", "--net", *link.split()], check=True)
        for number, (host, node0) in enumerate(zip(pair, ["127.0.1.1", "192.0.2.1"], strict=True)):
            names = tmp_path / f"hosts{number}"
            names.write_text(f"127.0.0.1 localhost\n{node0} node0\n")
            host.shell(f"ip address add 192.0.2.{number + 1}/24 dev eth0; ip link set eth0 up")
            host.shell(f"mount --bind {names} /etc/hosts")
        yield pair


def launch(places, script, *args, **variables):
    """Runs a rank on each of the places, and gives what the first printed."""
    job = {"WORLD_SIZE": str(len(places)), "MASTER_ADDR": "node0", "MASTER_PORT": "29500"} | variables
    ranks = [
        host.start(sys.executable, script, *args, env=job | {"RANK": str(rank)}) for rank, host in enumerate(places)
    ]
    return [output_of(rank) for rank in ranks][0]


def tapped(host, run, **wanted):
    """What `run` gives, and the names of the bytes that crossed the host's link meanwhile."""
    tap = host.start(sys.executable, TAP, "eth0", *(f"{name}={part.hex()}" for name, part in wanted.items()))
    assert tap.stdout.readline() == "listening\n"
    result = run()
    _, total, *found = output_of(tap).split()
    assert int(total) > 1 << 20
    return result, found


ALL_TO_ALL = """
    import os, sys
    from actix_mesh.actor import *
    from actix_mesh.rdma import RDMABuffer

    message, weights = bytes.fromhex(sys.argv[1]), bytes.fromhex(sys.argv[2]) * (1 << 16)

    class Worker(Actor):
        @endpoint
        def lend(self, text):
            assert text == message
            return RDMABuffer(bytearray(weights))

        @endpoint
        async def visit(self, everyone):
            for buffer in (await everyone.lend.call(message)).values():
                await buffer.read_into(local := bytearray(len(weights)))
                await buffer.write_from(local)
                assert local == weights
            return "ok"

    world = join().get()
    if os.environ["RANK"] == "0":
        workers = world.spawn("worker", Worker).get()
        sys.stdout.write(" ".join(workers.visit.call(workers).get().values()) + "\\n")
    else:
        serve(world.slice(hosts=0)).get()
"""


@pytest.mark.parametrize(("setting", "overheard"), [("", []), ("off", ["message", "weights"])])
def test_a_tap_between_hosts_learns_nothing_unless_tls_is_off(hosts, tmp_path, setting, overheard):
    message = os.urandom(32)
    weights = os.urandom(32)
    script = write_script(tmp_path, ALL_TO_ALL)
    settings = {"ACTIX_MESH_SECRET": os.urandom(16).hex(), "ACTIX_MESH_TLS": setting}
    run = partial(launch, [hosts[0], hosts[0], hosts[1]], script, message.hex(), weights.hex(), **settings)
    assert tapped(hosts[1], run, message=message, weights=weights) == ("ok ok ok", overheard)


def test_procs_on_other_hosts_reach_each_other_and_show_a_tap_nothing(hosts, tmp_path):
    source = ALL_TO_ALL.replace(
        """workers = world.spawn("worker", Worker).get()""",
        """workers = world.spawn_procs(gpus=2, env={"NOTE": sys.argv[3]}).get().spawn("worker", Worker).get()""",
    ).replace('return "ok"', 'print(os.environ["NOTE"])\n            return "ok"')
    message, weights, note = os.urandom(32), os.urandom(32), os.urandom(16).hex()
    secret = os.urandom(16).hex()
    script = write_script(tmp_path, source)

    run = partial(launch, hosts, script, message.hex(), weights.hex(), note, ACTIX_MESH_SECRET=secret)
    wanted = {"message": message, "weights": weights, "note": note.encode(), "secret": secret.encode()}
    output, overheard = tapped(hosts[1], run, **wanted)

    said = [f"[hosts={host}, gpus={gpu}] {note}" for host in range(2) for gpu in range(2)]
    assert (sorted(output.splitlines()), overheard) == ([*said, "ok ok ok ok"], [])


@pytest.mark.parametrize("layout", [(0, 1), (0, 0)])
def test_a_name_that_is_loopback_misleads_no_rank(hosts, tmp_path, layout):
    hosts[0].shell("ip link add other up type veth; ip address add 198.51.100.1/24 dev other")
    hosts[0].shell("ip route add default dev other")
    places = [hosts[number] for number in layout]
    assert launch(places, write_script(tmp_path, ALL_TO_ALL), "00", "01", ACTIX_MESH_SECRET="alike") == "ok ok"


def test_the_torch_backend_shows_neither_its_secret_nor_its_tensors(hosts, tmp_path):
    pytest.importorskip("torch")
    source = """
    import os, secrets, sys
    import torch, torch.distributed as dist
    import actix_mesh.torch

    secrets.token_hex = lambda _: sys.argv[1]
    dist.init_process_group("actix_mesh")
    weights = torch.frombuffer(bytearray.fromhex(sys.argv[2]) * (1 << 16), dtype=torch.uint8)
    received = weights.clone() if dist.get_rank() == 0 else torch.zeros_like(weights)
    dist.broadcast(received, 0)
    assert received.equal(weights)
    dist.barrier()
    print("ok")
    """
    secret = os.urandom(32).hex()
    weights = os.urandom(32)
    run = partial(launch, hosts, write_script(tmp_path, source), secret, weights.hex())
    spellings = {"secret": secret.encode(), "hex": secret.encode().hex().encode()}
    assert tapped(hosts[1], run, weights=weights, store=b"actix_mesh/", **spellings) == ("ok", ["store"])


@pytest.mark.parametrize(("secret", "join", "procs"), [("", "", 2), ("alike", "", 2), ("alike", "join", 1)])
def test_groups_across_hosts_share_a_proc_and_leave_the_stores_on_loopback(hosts, tmp_path, secret, join, procs):
    pytest.importorskip("torch")
    source = """
    import sys
    from pathlib import Path
    import torch.distributed as dist
    import actix_mesh.torch
    from actix_mesh import _native, actor, store

    if sys.argv[1]:
        actor.join().get()
    dist.init_process_group("actix_mesh")
    if dist.get_rank() == 0 or not sys.argv[1]:
        store.initialize().get()
    for ranks in [0, 1], [1, 2], [0, 1, 2]:
        group = dist.new_group(ranks)
        if dist.get_rank() in ranks:
            dist.barrier(group)

    names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    print(names.count("mesh-io\\n"), "127.0.0.1" in _native.own_proc_id())
    dist.barrier()
    """
    places = [hosts[0], hosts[0], hosts[1]]
    assert launch(places, write_script(tmp_path, source), join, ACTIX_MESH_SECRET=secret) == f"{procs} {not join}"


JOIN = "from actix_mesh.actor import join; import sys; join().get(); print('joined', flush=True); sys.stdin.read()"


def test_ranks_meet_with_a_read_only_tmp(host):
    if any(os.path.realpath(path).startswith("/tmp/") for path in (sys.executable, sys.prefix)):
        pytest.skip("the interpreter is in /tmp")
    host.shell("mount -t tmpfs -o ro none /tmp; mount -t tmpfs none /dev/shm")
    assert launch([host, host], "-c", JOIN.replace("; sys.stdin.read()", ""), LOCAL_WORLD_SIZE="2") == "joined"


def test_jobs_on_nearby_ports_run_side_by_side(host):
    pytest.importorskip("torch")
    jobs = []
    for port in (29500, 29600, 29400):
        torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}", "--no-python"]
        jobs.append(host.start(sys.executable, *torchrun, sys.executable, "-c", JOIN))
        assert "joined" in jobs[-1].stdout.readline()
    for job in jobs:
        output_of(job)
