"""Scripts as users run them: their start, their exit, forks and launchers."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest
from helpers import PATIENCE, TORCHRUN, is_gone, run_python, until, write_script
from programs import free_address

PRELUDE = """
    import os, sys, threading, time
    from actix_mesh.actor import *
    from actix_mesh.errors import *
    from actix_mesh.rdma import *

    class Worker(Actor):
        @endpoint
        def run(self, function):
            return function(self)
"""


def script(folder, source):
    return write_script(folder, PRELUDE + source)


def test_a_script_needs_no_guard_and_brings_in_nothing_heavy(tmp_path):
    (tmp_path / "neighbour.py").write_text("def triple(x): return 3 * x\n")
    source = """
    from neighbour import triple
    print("top level")
    workers = proc_mesh(gpus=2).get().spawn("worker", Worker).get()
    heavy = lambda _: sorted({"asyncio", "numpy", "torch"} & set(sys.modules))
    buffer = workers.slice(gpus=0).run.call_one(lambda _: RDMABuffer(b"bytes")).get()
    buffer.read_into(local := bytearray(5)).get()
    print(workers.run.call(heavy).get().values(), heavy(None), local, workers.run.choose(lambda _: triple(2)).get())
    """
    ended = run_python(script(tmp_path, source), cwd="/")
    assert ended.stdout.splitlines() == ["top level", "[[], []] [] bytearray(b'bytes') 6"]


def test_output_and_exceptions_from_broadcasts_are_passed_on(tmp_path):
    source = """
    workers = proc_mesh(gpus=2).get().spawn("worker", Worker).get()
    workers.run.broadcast(lambda _: print("from", current_rank().rank))
    workers.slice(gpus=0).run.broadcast(lambda _: 1 / 0)
    sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, script(tmp_path, source)], **pipes) as process:
        printed = {process.stdout.readline() for _ in range(2)}
        assert printed == {"[hosts=0, gpus=0] from 0\n", "[hosts=0, gpus=1] from 1\n"}
        assert any("with no caller to tell" in line for line in process.stderr)
        assert any("ZeroDivisionError" in line for line in process.stderr)
        process.communicate(timeout=PATIENCE)


def test_importing_starts_nothing():
    check = "assert len(os.listdir('/proc/self/task')) == 1 and not {'asyncio', 'cloudpickle'} & set(sys.modules)"
    run_python("-c", f"import os, sys, actix_mesh.actor, actix_mesh.rdma; {check}")


def test_exit_is_clean_whatever_is_still_running(tmp_path):
    source = """
    procs = proc_mesh(gpus=1).get()
    stuck, tidy = (procs.spawn(name, Worker).get() for name in ("stuck", "tidy"))
    local = this_proc().spawn("local", Worker).get()
    def leave_a_thread(self):
        threading.Thread(target=threading.Event().wait, daemon=False).start()
        return os.getpid(), RDMABuffer(bytearray(1 << 20))
    pid, buffer = tidy.run.call_one(leave_a_thread).get()
    print(pid)
    never = stuck.run.call_one(lambda _: threading.Event().wait())
    local.run.broadcast(lambda _: [time.sleep(0) for _ in iter(int, 1)])
    def keep_busy(work):
        while True:
            try:
                work().get()
            except MeshError:
                pass
    calling = lambda: tidy.run.call_one(lambda _: None)
    for work in (lambda: never, calling, lambda: buffer.read_into(bytearray(1 << 20))):
        threading.Thread(target=keep_busy, args=(work,), daemon=True).start()
    sys.exit(3)
    """
    ended = run_python(script(tmp_path, source), status=3, env={"ACTIX_MESH_STOP_TIMEOUT": "1s"})
    assert is_gone(int(ended.stdout)) and "Traceback" not in ended.stderr and "panicked" not in ended.stderr


def test_a_stopped_proc_cleans_up_as_a_script_would(tmp_path):
    source = """
    def keep_a_file(self):
        import atexit
        sys.modules["actix_mesh._exit"].ACTOR_CLEAN_UP = 60  # for a starved machine
        atexit.register(os.mkdir, "at exit")
        self.file = open("unflushed.txt", "w")
        self.file.write("kept")
    with proc_mesh(gpus=1).get() as procs:
        procs.spawn("worker", Worker).get().run.call(keep_a_file).get()
    """
    run_python(script(tmp_path, source), cwd=tmp_path, env={"ACTIX_MESH_STOP_TIMEOUT": "1min"})
    assert (tmp_path / "at exit").exists() and (tmp_path / "unflushed.txt").read_text() == "kept"


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_procs_never_outlive_their_script(tmp_path, ending):
    source = """
    import signal
    signal.signal(signal.SIGINT, signal.default_int_handler)
    workers = proc_mesh(gpus=2).get().spawn("worker", Worker).get()
    print(workers.run.call(lambda _: os.getpid()).get().values(), flush=True)
    serve().get()
    """
    with subprocess.Popen([sys.executable, script(tmp_path, source)], stdout=subprocess.PIPE) as process:
        pids = json.loads(process.stdout.readline())
        process.send_signal(ending)
        assert process.wait(PATIENCE) == -ending
    until(lambda: all(map(is_gone, pids)))


def test_a_fork_cannot_use_the_mesh_and_does_not_harm_it(tmp_path):
    source = """
    procs = proc_mesh(gpus=1).get()
    worker = procs.spawn("worker", Worker).get()
    theirs, ours = worker.run.call_one(lambda _: RDMABuffer(b"theirs")).get(), RDMABuffer(bytearray(b"ours"))
    pending, action = worker.run.call_one(lambda _: 7), RDMAAction().read_remote(bytearray(6), theirs)
    (allocated := alloc(4 << 20))[-4:] = b"kept"
    if (child := os.fork()) == 0:
        uses = [lambda: worker.run.call_one(print), lambda: worker.run.broadcast(print), procs.stop, worker.stop]
        uses += [lambda: procs.spawn("late", Worker), lambda: theirs.read_into(bytearray(6)), ours.drop]
        for use in [*uses, pending.get, action.submit, lambda: worker.slice(gpus=0)]:
            try:
                use()
                sys.exit(f"{use} didn't raise")
            except ForkError:
                pass
        del ours, pending, allocated
        assert proc_mesh().get().spawn("own", Worker).get().run.call_one(lambda _: 8).get() == 8
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0 and pending.get() == 7 and allocated[-4:] == b"kept"
    action.submit().get()
    def read(_):
        ours.read_into(local := bytearray(4)).get()
        return local
    assert worker.run.call_one(read).get() == b"ours"
    """
    run_python(script(tmp_path, source))


@pytest.mark.parametrize(
    ("name", "value", "cure"), [("ACTIX_RDMA_TRANSPORTS", "pigeon", "shm"), ("ACTIX_MESH_LOG", "loud", "debug")]
)
def test_a_bad_setting_is_a_value_error_that_lists_the_good_ones(name, value, cure):
    ended = run_python("-c", "from actix_mesh.actor import *; proc_mesh(gpus=1)", env={name: value}, status=1)
    assert f"ValueError: {name}" in ended.stderr and cure in ended.stderr


JOINING = """
    assert is_available()
    world = join().get()
    if current_rank().rank == 0:
        workers = world.spawn("worker", Worker).get()
        buffers = workers.run.call(lambda _: RDMABuffer(os.environ["RANK"].encode())).get()
        for point, buffer in buffers:
            buffer.read_into(local := bytearray(1)).get()
            print(dict(point), local.decode())
    else:
        serve(world.slice(hosts=0, gpus=0)).get()
"""
JOINED = ["{'hosts': 0, 'gpus': 0} 0", "{'hosts': 0, 'gpus': 1} 1"]


def test_ranks_that_torchrun_started_join(tmp_path):
    pytest.importorskip("torch")
    assert run_python(*TORCHRUN, script(tmp_path, JOINING)).stdout.splitlines() == JOINED


def test_a_rank_that_is_early_or_starts_a_second_store_is_told_the_cure(tmp_path):
    pytest.importorskip("torch")
    source = """
    import torch.distributed as dist
    from actix_mesh import store
    from actix_mesh.errors import StoreError

    join().get()
    import actix_mesh.torch
    dist.init_process_group("actix_mesh")
    if dist.get_rank() == 1:
        for call in store.initialize, lambda: store.put("key", 1).get():
            try:
                call()
            except StoreError as error:
                print(error)
    dist.barrier()
    """
    ran = run_python(*TORCHRUN, script(tmp_path, source))

    second_store, early = ran.stdout.splitlines()
    assert "only on rank 0" in second_store
    assert "initialize() on rank 0" in early
    assert "one-way messages failed" not in ran.stderr


def test_a_restarted_rank_takes_its_place(tmp_path):
    source = """
    world = join().get()
    print("joined", flush=True)
    for line in sys.stdin:
        serve(world.slice(hosts=int(line))).get()
        world = current_world().get()
        workers = world.spawn(os.urandom(8).hex(), Worker).get()
        print(*workers.run.call(lambda _: os.getpid()).get().values(), flush=True)
    """
    path = script(tmp_path, source)
    rendezvous = free_address()

    with ExitStack() as stack:

        def start(rank):
            env = os.environ | {"RANK": str(rank), "WORLD_SIZE": "2", "ACTIX_MESH_RENDEZVOUS": rendezvous}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = stack.enter_context(subprocess.Popen([sys.executable, path], env=env, **pipes))
            stack.callback(process.kill)
            return process

        ranks = [start(0), start(1)]
        assert [rank.stdout.readline() for rank in ranks] == ["joined\n"] * 2

        for lost, survivor in (1, 0), (0, 1):
            ranks[lost].kill()
            ranks[lost].wait()
            print(lost, file=ranks[survivor].stdin, flush=True)

            ranks[lost] = start(lost)
            assert ranks[lost].stdout.readline() == "joined\n"
            assert ranks[survivor].stdout.readline().split() == [str(rank.pid) for rank in ranks]


def test_joining_comes_first_and_needs_a_launcher(tmp_path):
    assert "no launcher found" in run_python(script(tmp_path, "    join().get()"), status=1).stderr
    assert "has not joined" in run_python(script(tmp_path, "    current_world()"), status=1).stderr
    assert "before any other use" in run_python(script(tmp_path, "    this_proc(); join()"), status=1).stderr


def test_the_doctor_tries_the_transports():
    report = json.loads(run_python("-m", "actix_mesh", "doctor", "--json").stdout)
    assert report["healthy"] and "tcp" in str(report["transfers"])
    assert "usage" in run_python("-m", "actix_mesh", status=2).stderr


def test_a_progress_bar_in_a_proc_is_seen_before_its_line_ends(stack):
    source = """if True:
        import sys
        from actix_mesh.actor import proc_mesh

        procs = proc_mesh().get()
        procs.run(lambda: sys.stdout.write("dos\\r\\n\\r10%\\r20%\\r30%")).get()
        sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    script = stack.enter_context(subprocess.Popen([sys.executable, "-c", source], **pipes))

    expected = b"[hosts=0] dos\r\n[hosts=0] 10%\r[hosts=0] 20%\r"
    assert script.stdout.read(len(expected)) == expected
    assert script.communicate(timeout=PATIENCE)[0] == b"[hosts=0] 30%\n"
