"""`status` finds a job that was not prepared for it, and shows where that hangs."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest
from helpers import PATIENCE, run_python, suspended, until, write_script
from programs import free_address

from actix_mesh.errors import MeshError
from actix_mesh.watching import status

HUNG_JOB = r"""
    import asyncio, ctypes, os, re, sys, threading
    from actix_mesh.actor import Actor, endpoint, proc_mesh

    class Plain(Actor):
        @endpoint
        def wait_in_python(self):
            threading.Event().wait()

        @endpoint
        def wait_in_c(self):
            ctypes.CDLL(None).pause()

        @endpoint
        def keep_the_gil(self):
            ctypes.PyDLL(None).pause()

        @endpoint
        def start_a_child(self):
            self.procs = proc_mesh(leaf=1).get()

    class Async(Actor):
        @endpoint
        async def generate(self):
            await self.next_token()

        async def next_token(self):
            await asyncio.Event().wait()

    class Unbuilt(Actor):
        def __init__(self):
            threading.Event().wait()

    def control():
        procs = proc_mesh(gpus=2).get()
        first, second = procs.slice(gpus=0), procs.slice(gpus=1)

        plain = first.spawn("pl\x1b[2Jain\n", Plain).get()
        plain.start_a_child.call_one().get()
        for _ in range(4):
            plain.wait_in_python.broadcast()
        first.spawn("native", Plain).get().wait_in_c.broadcast()
        generator = first.spawn("async", Async).get()
        for _ in range(3):
            generator.generate.broadcast()
        unbuilt = first.spawn("unbuilt", Unbuilt)
        second.spawn("greedy", Plain).get().keep_the_gil.broadcast()

        print("ready", flush=True)
        sys.stdin.read()

    control()
"""


def start(stack, *arguments, env):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = stack.enter_context(subprocess.Popen([sys.executable, *arguments], env=os.environ | env, **pipes))
    stack.callback(process.kill)
    return process


def command(*arguments, **options):
    return run_python("-m", "actix_mesh", "status", *arguments, **options)


def ask(target=None, **options):
    return status(target, **{"timeout": PATIENCE} | options).get(PATIENCE)["procs"]


def actors_of(procs):
    return {actor["name"]: actor for proc in procs for actor in proc["actors"] if actor["name"][0] != "$"}


def functions(proc, **wanted):
    """Of each stack that has these values."""
    stacks = [stack for stack in proc["stacks"] if wanted.items() <= stack.items()]
    return [[frame["function"] for frame in stack["frames"]] for stack in stacks]


@pytest.fixture(scope="module")
def hung(tmp_path_factory):
    """Its secret is one that the tests' own environment lacks."""
    script = write_script(tmp_path_factory.mktemp("hung"), HUNG_JOB)

    with ExitStack() as stack:
        job = start(stack, script, env={"ACTIX_MESH_SECRET": "hung job's own"})
        assert job.stdout.readline() == "ready\n"

        def have_all_hung():
            actors = actors_of(ask(job.pid)).values()
            return sum(call["seconds"] > 1 for actor in actors for call in actor["calls"]) == 7

        until(have_all_hung)
        yield job


def test_procs_queues_and_running_endpoints_are_listed(hung):
    procs = ask(hung.pid)

    places = [{}, {"hosts": 0, "gpus": 0}, {"hosts": 0, "leaf": 0}, {"hosts": 0, "gpus": 1}]
    assert [proc["coordinates"] for proc in procs] == places
    assert [proc["owner"] for proc in procs] == [None, procs[0]["proc"], procs[1]["proc"], procs[0]["proc"]]
    assert {(proc["state"], proc["host"]) for proc in procs} == {("up", os.uname().nodename)}
    assert procs[0]["pid"] == hung.pid

    actors = actors_of(procs).items()
    assert {name: (one["waiting"], [call["endpoint"] for call in one["calls"]]) for name, one in actors} == {
        "pl\x1b[2Jain\n": (3, ["wait_in_python"]),
        "native": (0, ["wait_in_c"]),
        "async": (0, ["generate"] * 3),
        "unbuilt": (0, ["__init__"]),
        "greedy": (0, ["keep_the_gil"]),
    }


def test_every_kind_of_hang_has_its_stack(hung):
    # On a busy machine, a proc may be too slow with its tasks.
    while (procs := ask(hung.pid, stacks=True))[1]["note"]:
        pass
    controller, first, _, second = procs

    assert functions(controller, thread="MainThread") == [["<module>", "control"]]
    assert functions(first, actor="pl\x1b[2Jain\n") == [["wait_in_python", "wait", "wait"]]
    assert functions(first, actor="native") == [["wait_in_c"]]
    assert functions(first, actor="unbuilt") == [["__init__", "wait", "wait"]]
    assert functions(first, actor="async", tasks=3) == [["generate", "next_token", "wait"]]

    assert "keeps the GIL" in second["note"]
    if sys.version_info < (3, 11):
        assert second["stacks"] == [] and "only from Python 3.11" in second["note"]
        return
    assert functions(second, actor="greedy") == [["keep_the_gil"]]
    (greedy,) = (stack["frames"][0] for stack in second["stacks"] if stack["actor"] == "greedy")
    assert "PyDLL" in HUNG_JOB.splitlines()[greedy["line"] - 1]


def test_the_command_finds_the_job_and_its_secret(hung):
    jobs = json.loads(command("--json", env={"ACTIX_MESH_STORE": ""}).stdout)["jobs"]
    ours = {proc["pid"] for proc in ask(hung.pid)}
    (job,) = (job for job in jobs if job["pid"] in ours)
    assert job["pid"] == hung.pid

    # The shell that started a job may still have its settings.
    shown = command(job["address"], "--timeout", "100s", env={"ACTIX_MESH_BIND": job["address"]})
    assert shown.stderr == "" and "hung job's own" not in shown.stdout
    assert "wait_in_python() for" in shown.stdout and "in wait_in_c" in shown.stdout
    assert 'script.py", line' in shown.stdout and "await asyncio.Event().wait()" in shown.stdout
    assert "\x1b" not in shown.stdout and "pl\\u{1b}[2Jain\\n" in shown.stdout
    assert "in control" not in shown.stdout

    assert "the secrets differ" in command(job["address"], env={"ACTIX_MESH_SECRET": "another"}, status=1).stderr


def test_mistakes_name_their_cure():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other, pytest.raises(MeshError, match="has no proc"):
        ask(other.pid)
    with pytest.raises(ValueError, match="a host and a port"):
        status("node1")
    with pytest.raises(TypeError, match="node1:7000"):
        status(("node1", 7000))


def test_stacks_that_change_while_they_are_read_do_no_harm(stack):
    """The GIL never comes here, and the memory of the deeper frames is unmapped again and again."""
    source = """if True:
        import sys
        from actix_mesh.actor import this_proc

        def descend(depth):
            return depth and descend(depth - 1)

        this_proc()
        print("ready", flush=True)
        sys.setswitchinterval(1000)
        while True:
            descend(900)
    """
    job = start(stack, "-c", source, env={})
    assert job.stdout.readline() == "ready\n"

    notes = []
    while len(notes) < 10:
        try:
            notes.append(ask(job.pid, stacks=True, timeout=0.2)[0]["note"])
        except MeshError as error:
            assert "didn't answer" in str(error)
    assert "keeps the GIL" in notes[-1] and ask(job.pid)[0]["state"] == "up"


def test_a_fork_in_the_middle_of_a_look_at_the_stacks_collects_garbage():
    source = """if True:
        import gc, os
        from actix_mesh import _frames

        with _frames.no_collections():
            if os.fork() == 0:
                os._exit(int(gc.isenabled()))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python("-c", source).stdout == "1\n"


def test_a_launchers_ranks_are_listed_from_any_of_them_whatever_their_state(tmp_path, stack):
    source = """
    import sys
    from actix_mesh.actor import join, proc_mesh

    join().get()
    children = proc_mesh(workers=1).get() if sys.argv[1] == "1" else None
    print("ready", flush=True)
    sys.stdin.read()
    """
    script = write_script(tmp_path, source)
    shared = {"WORLD_SIZE": "4", "ACTIX_MESH_RENDEZVOUS": free_address()}
    places = [{"RANK": str(rank), "LOCAL_RANK": str(rank % 2)} for rank in range(4)]
    ranks = [start(stack, script, place["RANK"], env=shared | place) for place in places]
    assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * 4

    procs = ask(ranks[3].pid)
    assert [proc["rank"] for proc in procs] == [0, 1, None, 2, 3]
    assert [proc["pid"] for proc in procs if proc["owner"] is None] == [rank.pid for rank in ranks]
    assert procs[3]["coordinates"] == {"hosts": 1, "gpus": 0}

    ranks[3].send_signal(signal.SIGKILL)
    assert "a proc has died" in (warning := ranks[0].stderr.readline()) and "hosts=1, gpus=1" in warning

    def states():
        try:
            return [proc["state"] for proc in ask(shared["ACTIX_MESH_RENDEZVOUS"], timeout=1)]
        except MeshError:
            return None

    with suspended(ranks[2].pid):
        until(lambda: states() == ["up", "up", "up", "silent", "dead"])

    # Neither the asking nor an orderly end is a death.
    assert [rank.communicate(timeout=PATIENCE)[1] for rank in ranks[:3]] == [""] * 3


def test_procs_on_hosts_are_listed_under_those_and_only_their_owner_warns(tmp_path):
    source = """
    import os
    from actix_mesh.actor import proc_mesh, serve
    from actix_mesh.watching import status

    def show():
        procs = status(timeout=300).get()["procs"]
        print([(proc["coordinates"]["hosts"], proc["coordinates"].get("gpus"), proc["state"]) for proc in procs[1:]])
        return procs

    workers = proc_mesh(hosts=2).get().spawn_procs(gpus=1).get()
    os.kill(show()[2]["pid"], 9)
    serve(workers.slice(hosts=0)).get()
    show()
    """
    ended = run_python(write_script(tmp_path, source))

    before, after = ended.stdout.splitlines()
    assert before == "[(0, None, 'up'), (0, 0, 'up'), (1, None, 'up'), (1, 0, 'up')]"
    assert after == "[(0, None, 'up'), (0, 0, 'dead'), (1, None, 'up'), (1, 0, 'up')]"
    (warning,) = (line for line in ended.stderr.splitlines() if "a proc has died" in line)
    assert "hosts=0, gpus=0" in warning and "signal 9" in warning and not warning.startswith("[")
