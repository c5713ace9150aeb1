"""Procs on other hosts, and replacements. The hosts are a launcher's ranks on loopback; test_hosts.py parts them."""

import os
import random
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from helpers import PATIENCE, is_gone, until, write_script

from actix_mesh import _native
from actix_mesh.actor import ProcMesh, proc_mesh
from actix_mesh.errors import SpawnError


def test_a_replacement_is_like_its_rank_and_a_host_that_stops_is_its_death():
    def describe():
        return os.environ["NAME"], _native.own_gpu(), os.getppid()

    with proc_mesh(hosts=2).get(PATIENCE) as hosts:
        parents = hosts.run(os.getpid).get(PATIENCE).values()
        procs = hosts.slice(hosts=0).spawn_procs(gpus=2, env=lambda point: {"NAME": f"rank {point.rank}"}).get(PATIENCE)
        last = procs.slice(gpus=1)

        # It stays on the host that it has been moved to.
        for host in hosts.slice(hosts=1), None:
            procs.replace(1, on=host).get(PATIENCE)
            assert last.run(describe).get(PATIENCE).item() == ("rank 1", 1, parents[1])

        hosts.slice(hosts=1).stop().get(PATIENCE)
        death = procs.next_death().get(PATIENCE)
        assert death.rank == 1 and death.cause.endswith(" has shut down") and "its host" in death.cause

        # A stop is no death, whoever asks for it.
        hosts.slice(hosts=0).run(lambda first: first.stop().get(), procs.slice(gpus=0)).get(PATIENCE)
        until(lambda: _native.end_of(procs._procs.ids()[0]))
        assert procs.deaths() == [death]

        with pytest.raises(ValueError, match="a mesh of one host"):
            procs.replace(1, on=hosts)


def test_dimensions_that_clash_with_the_hosts_are_refused(procs):
    with pytest.raises(ValueError, match=r"slice\(gpus=0\)"):
        procs.spawn_procs(gpus=2)
    with pytest.raises(ValueError, match="to choose the hosts, slice"):
        procs.spawn_procs(hosts=2)


def test_a_process_that_is_no_rank_spawns_for_nobody(stack):
    source = "import sys; from actix_mesh import _native; print(_native.own_proc_id(), flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    other = stack.enter_context(subprocess.Popen([sys.executable, "-c", source], **pipes))

    with pytest.raises(SpawnError, match="is no host"):
        ProcMesh({"hosts": 1}, [other.stdout.readline().strip()]).spawn_procs(gpus=1).get(PATIENCE)


JOB = """
    import os, signal, sys
    from pathlib import Path

    from actix_mesh import _native, store
    from actix_mesh.actor import *
    from actix_mesh.errors import DeliveryError, SpawnError
    from helpers import Worker, is_gone, on, pid_of, until

    def failure(future, kind):
        try:
            future.get()
        except kind as error:
            return str(error)
        raise AssertionError("it succeeded")

    def describe(_):
        variables = map(os.environ.get, ["HOST_NAME", "NAME", "OMP_NUM_THREADS", "RANK", "LOCAL_RANK"])
        return *variables, _native.own_gpu(), store.get("greeting").get()

    def start_own(self, host):
        self.procs = host.spawn_procs().get()
        return pid_of(self.procs.spawn("worker", Worker).get())

    _native.usable_cores = lambda: int(os.environ["CORES"])
    hosts = join().get()
    if os.environ["RANK"] != "0":
        serve().get()
        sys.exit()

    store.initialize().get()
    store.put("greeting", "hello").get()
    ids = hosts._procs.ids()

    procs = hosts.slice(hosts=slice(0, 2)).spawn_procs(gpus=2, env=lambda point: {"NAME": str(point.rank)}).get()
    workers = procs.spawn("worker", Worker).get()
    assert procs.sizes == {"hosts": 2, "gpus": 2}
    assert workers.run.call(describe).get().values() == [
        ("host 0", "0", "2", None, None, 0, "hello"),
        ("host 0", "1", "2", None, None, 1, "hello"),
        ("host 1", "2", "6", None, None, 0, "hello"),
        ("host 1", "3", "6", None, None, 1, "hello"),
    ]
    assert stats()["children"] == 2
    last = workers.slice(hosts=1, gpus=1)
    on(last, lambda _: print("said on host 1"))

    # A rank dies, and its replacement has its share of the cores.
    assert "exited with status 3" in failure(last.run.call_one(lambda _: os._exit(3)), DeliveryError)
    procs.replace(3).get()
    assert on(last, describe) == ("host 1", "3", "6", None, None, 1, "hello")

    # A host dies, and its rank moves to another.
    pid, host_pid = on(last, lambda _: (os.getpid(), os.getppid()))
    os.kill(host_pid, signal.SIGKILL)
    until(lambda: is_gone(pid))
    assert f"its host {ids[1]} is gone" in failure(last.run.call_one(describe), DeliveryError)
    assert f"proc 3 didn't start: its host {ids[1]} is gone" in failure(procs.replace(3), SpawnError)

    procs.replace(3, on=hosts.slice(hosts=2)).get()
    assert on(last, describe) == ("host 2", "3", "20", None, None, 1, "hello")

    # That host has an interpreter of its own, whose packages the controller's don't hide.
    assert on(last, lambda _: __import__("flavour").NAME) == "host 2"

    # Procs end with the actor that asked for them.
    pid = on(workers.slice(hosts=0, gpus=0), start_own, hosts.slice(hosts=2))
    workers.slice(hosts=0, gpus=0).stop().get()
    until(lambda: is_gone(pid))

    print("left", pid_of(last), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def interpreter_of(folder):
    """That of a new virtual environment, whose module `flavour` has the folder's name."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "flavour.py").write_text(f"NAME = {folder.name!r}")
    return folder / "bin/python"


def test_a_controller_spawns_on_a_launchers_hosts_and_outlasts_one(tmp_path, stack):
    script = write_script(tmp_path, JOB)
    job = {"WORLD_SIZE": "3", "LOCAL_RANK": "0", "OMP_NUM_THREADS": "", "ACTIX_MESH_CORES": ""}
    job["ACTIX_MESH_RENDEZVOUS"] = f"127.{random.randint(1, 255)}.{random.randint(0, 255)}.1"
    job["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *sys.path])

    ranks = []
    for rank, cores in enumerate([4, 12, 20]):
        env = os.environ | job | {"RANK": str(rank), "HOST_NAME": f"host {rank}", "CORES": str(cores)}
        command = [interpreter_of(tmp_path / f"host {rank}"), script]
        ranks.append(subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True))
        stack.enter_context(ranks[-1])
        stack.callback(ranks[-1].kill)

    said, left = ranks[0].communicate(timeout=PATIENCE)[0].splitlines()
    assert said == "[hosts=1, gpus=1] said on host 1"

    # The controller has been killed. That ends its procs, and not their host.
    until(lambda: is_gone(int(left.removeprefix("left "))))
    assert ranks[2].poll() is None
