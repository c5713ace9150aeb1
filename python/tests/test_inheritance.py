"""A spawned proc behaves like the script that started it, and ends as a program does."""

import gzip
import json
import os
import signal
import subprocess
import sys

import pytest
from helpers import PATIENCE, Worker, is_gone, on, pid_of, run_python, until, write_script

from actix_mesh.actor import proc_mesh

PRELUDE = """
    import logging, os, pickle, sys
    from actix_mesh.actor import Actor, endpoint, proc_mesh

    class Worker(Actor):
        @endpoint
        def run(self, function, *args):
            return function(*args)

    def worker_on(procs, name="worker"):
        return procs.spawn(name, Worker).get().run
"""


def run_script(folder, source, **options):
    return run_python(write_script(folder, PRELUDE + source), cwd=folder, **options)


def test_modules_are_found_in_the_scripts_order(tmp_path):
    for copy in ("installed", "checkout"):
        (tmp_path / copy).mkdir()
        (tmp_path / copy / "rewards.py").write_text(f"def which(): return {copy!r}")
    source = """
    sys.path.append("installed")
    early = proc_mesh().get()
    sys.path.insert(0, "checkout")
    import rewards
    print(*(worker_on(procs).call_one(rewards.which).get() for procs in (early, proc_mesh().get())))
    """
    assert run_script(tmp_path, source).stdout == "checkout checkout\n"


def test_logs_have_the_scripts_levels_and_format(tmp_path):
    source = """
    procs = proc_mesh().get()
    logging.basicConfig(level=logging.INFO, format="{levelname} {name}: {message}", style="{", stream=sys.stdout)
    logging.getLogger("noisy").setLevel(logging.ERROR)

    def speak():
        logging.getLogger("train").info("shown")
        logging.getLogger("train").debug("hidden")
        logging.getLogger("noisy.part").warning("hidden")

    def speak_in_its_own_way():
        logging.basicConfig(level=logging.DEBUG, format="own %(message)s", stream=sys.stdout)
        logging.debug("way")

    worker_on(procs).call_one(speak).get()
    worker_on(procs, "second").call_one(speak_in_its_own_way).get()
    worker_on(procs, "third").call_one(logging.debug, "still").get()
    """
    lines = [line.partition("] ")[2] for line in run_script(tmp_path, source).stdout.splitlines()]
    assert lines == ["INFO train: shown", "own way", "own still"]


@pytest.mark.parametrize("level", ["WARNING", "Critical"])
def test_the_meshs_log_level_takes_pythons_names(level):
    ended = run_python("-c", "import actix_mesh.actor as a; print(a.this_proc())", env={"ACTIX_MESH_LOG": level})
    assert "ProcMesh" in ended.stdout


def test_the_scripts_definitions_pickle_in_its_procs(tmp_path):
    source = """
    import concurrent.futures, dataclasses, enum, multiprocessing

    class Mode(enum.Enum):
        FAST = 1

    @dataclasses.dataclass
    class Config:
        mode: Mode = Mode.FAST

    def score(config):
        return config, SCALE

    def save():
        return pickle.dumps((Config(), score))

    def in_a_pool(function, method):
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            return pool.submit(function, Config()).result()

    def keep(function):
        sys.kept = function

    SCALE = 1
    if __name__ == "__main__":
        worker = worker_on(proc_mesh().get())
        assert pickle.loads(worker.call_one(save).get()) == (Config(), score)
        assert worker.call_one(in_a_pool, score, "spawn").get() == (Config(), 1)
        worker.call_one(keep, score).get()
        SCALE = 2
        assert worker.call_one(in_a_pool, score, "fork").get() == (Config(), 2)
        assert worker.call_one(lambda: in_a_pool(sys.kept, "fork")).get() == (Config(), 1)
        print("done")
    """
    assert run_script(tmp_path, source).stdout == "done\n"


def test_torch_saves_and_loads_the_scripts_classes(tmp_path):
    pytest.importorskip("torch")
    source = """
    import torch

    class Batch:
        def __init__(self, samples):
            self.samples = samples

    def load_and_save():
        torch.save(list(torch.utils.data.DataLoader([7, 8], num_workers=1, collate_fn=Batch)), "batches.pt")

    worker_on(proc_mesh().get()).call_one(load_and_save).get()
    print([(type(batch) is Batch, batch.samples) for batch in torch.load("batches.pt", weights_only=False)])
    """
    assert run_script(tmp_path, source).stdout == "[(True, [7]), (True, [8])]\n"


@pytest.mark.parametrize(
    ("given", "expected"), [({}, "8 4 4 2 2"), ({"OMP_NUM_THREADS": "3"}, "3 3 3 3 3")], ids=["default", "given"]
)
def test_thread_pools_share_the_cores(tmp_path, given, expected):
    source = """
    from actix_mesh import _native
    _native.usable_cores = lambda: 8

    def threads(procs):
        return worker_on(procs, "counter").call(lambda: os.environ["OMP_NUM_THREADS"]).get().values()

    with proc_mesh().get() as alone:
        print(*threads(alone), end=" ")
    pair = proc_mesh(gpus=2).get()
    print(*threads(pair), *worker_on(pair.slice(gpus=0)).call_one(lambda: threads(proc_mesh(gpus=2).get())).get())
    """
    ended = run_script(tmp_path, source, env={"OMP_NUM_THREADS": "", "ACTIX_MESH_CORES": ""} | given)
    assert ended.stdout.strip() == expected


@pytest.mark.parametrize("thread", ["none", "daemon", "endless"])
def test_a_clean_stop_flushes_files(tmp_path, thread):
    def write(_):
        import threading

        json.kept = open(tmp_path / "plain", "w")
        json.kept.write("metrics")
        if thread == "none":
            json.packed = gzip.open(tmp_path / "packed", "wt")
            json.packed.write("metrics")
        else:
            threading.Thread(
                target=lambda _: threading.Event().wait(), args=(json.kept,), daemon=thread == "daemon"
            ).start()

    with proc_mesh().get(PATIENCE) as procs:
        on(procs.spawn("worker", Worker).get(PATIENCE), write)
    assert (tmp_path / "plain").read_text() == "metrics"
    assert thread != "none" or gzip.decompress((tmp_path / "packed").read_bytes()) == b"metrics"


@pytest.mark.parametrize("ending", ["stop", "exit", "kill the proc", "kill the script"])
def test_what_an_actor_started_ends_with_its_proc(tmp_path, ending):
    source = """
    import json, multiprocessing, subprocess, time
    from multiprocessing.shared_memory import SharedMemory

    def start():
        fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=(1000,), daemon=True)
        fork.start()
        engine = subprocess.Popen(["/bin/sleep", "1000"], start_new_session=True, env={})
        sys.memory = SharedMemory(create=True, size=1)
        return sys.memory.name, os.getpid(), fork.pid, engine.pid

    procs = proc_mesh().get()
    print(json.dumps(worker_on(procs).call_one(start).get()), flush=True)
    if sys.stdin.readline():
        procs.stop().get()
        sys.stdin.read()
    """
    command = [sys.executable, write_script(tmp_path, PRELUDE + source)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as script:
        memory, *pids = json.loads(script.stdout.readline())
        assert os.path.exists(f"/dev/shm/{memory}") and not any(map(is_gone, pids))
        if ending == "stop":
            script.stdin.write(b"\n")
        elif ending == "exit":
            script.stdin.close()
        else:
            os.kill(pids[0] if ending == "kill the proc" else script.pid, signal.SIGKILL)
        until(lambda: all(map(is_gone, pids)) and not os.path.exists(f"/dev/shm/{memory}"))


def test_procs_stop_with_the_actor_that_started_them(procs, spawn):
    parent = spawn(procs.slice(gpus=0))
    child = on(parent, lambda _: proc_mesh().get(PATIENCE).spawn("child", Worker).get(PATIENCE))
    pid = pid_of(child)
    parent.stop().get(PATIENCE)
    until(lambda: is_gone(pid))


def test_procs_that_start_together_count_each_other(tmp_path):
    source = """
    starting = [proc_mesh(gpus=3), proc_mesh()]
    print(worker_on(starting[1].get()).call_one(os.getenv, "OMP_NUM_THREADS").get())
    """
    assert run_script(tmp_path, source, env={"OMP_NUM_THREADS": "", "ACTIX_MESH_CORES": "8"}).stdout in ("2\n", "1\n")


def test_a_fork_of_an_actor_keeps_the_procs_that_it_starts(tmp_path):
    source = """
    def fork():
        if (child := os.fork()) == 0:
            os._exit(worker_on(proc_mesh().get()).call_one(int, "7").get())
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    print(worker_on(proc_mesh().get()).call_one(fork).get())
    """
    assert run_script(tmp_path, source).stdout == "7\n"


def test_an_exit_handler_that_ends_a_thread_runs_once(tmp_path):
    source = """
    def start():
        import atexit, threading
        stop = threading.Event()
        (thread := threading.Thread(target=stop.wait, daemon=False)).start()
        atexit.register(lambda: (print("begins"), stop.set(), thread.join(), print("ends")))

    with proc_mesh().get() as procs:
        worker_on(procs).call_one(start).get()
    """
    assert run_script(tmp_path, source).stdout.split()[1::2] == ["begins", "ends"]


def test_a_proc_that_is_stuck_in_its_exit_still_ends_with_its_script(tmp_path):
    source = """
    import atexit, threading
    procs = proc_mesh().get()
    stuck = lambda: (print(os.getpid()), threading.Event().wait())
    worker_on(procs).call_one(lambda: bool(atexit.register(stuck))).get()
    procs.stop().get()
    """
    with subprocess.Popen([sys.executable, write_script(tmp_path, PRELUDE + source)], stdout=subprocess.PIPE) as script:
        pid = int(script.stdout.readline().split()[-1])
        script.kill()
    until(lambda: is_gone(pid))


@pytest.mark.parametrize("ending", ["actor", "proc"])
def test_an_actor_in_a_reference_cycle_closes_its_files(tmp_path, ending):
    def write(self):
        self.itself = self
        self.files = open(tmp_path / "plain", "w"), gzip.open(tmp_path / "packed", "wt")
        for file in self.files:
            file.write("metrics")

    with proc_mesh().get(PATIENCE) as procs:
        on(worker := procs.spawn("worker", Worker).get(PATIENCE), write)
        (worker if ending == "actor" else procs).stop().get(PATIENCE)
        assert (tmp_path / "plain").read_bytes() == gzip.decompress((tmp_path / "packed").read_bytes()) == b"metrics"


def test_a_stop_does_not_wait_out_a_process_that_is_no_daemon(tmp_path):
    source = """
    import atexit, multiprocessing, threading
    def start():
        atexit.register(print, "ended well")
        multiprocessing.get_context("fork").Process(target=threading.Event().wait).start()

    with proc_mesh().get() as procs:
        worker_on(procs).call_one(start).get()
    """
    assert "ended well" in run_script(tmp_path, source, env={"ACTIX_MESH_STOP_TIMEOUT": "1h"}).stdout


def test_nested_and_cached_definitions_pickle_too(tmp_path):
    source = """
    import functools

    class Encoder:
        class Block:
            @functools.cached_property
            def width(self):
                return fibonacci(10)

    class Decoder:
        class Block:
            pass

    @functools.cache
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    def save():
        return Encoder.Block().width, pickle.dumps([Encoder.Block, Decoder.Block, fibonacci])

    width, saved = worker_on(proc_mesh().get()).call_one(save).get()
    print(width, pickle.loads(saved) == [Encoder.Block, Decoder.Block, fibonacci])
    """
    assert run_script(tmp_path, source).stdout == "55 True\n"


@pytest.mark.parametrize("command", [["job/script.py"], ["-m", "job.script"]])
def test_a_pool_that_imports_the_script_sees_its_arguments(tmp_path, command):
    source = """
    import multiprocessing
    SCALE = int(sys.argv[1]) if sys.argv[1:] else 1

    def scale(number):
        return SCALE * number

    def in_a_pool():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.map(scale, [2])

    if __name__ == "__main__":
        print(worker_on(proc_mesh().get()).call_one(in_a_pool).get())
    """
    (tmp_path / "job").mkdir()
    write_script(tmp_path / "job", PRELUDE + source)
    assert run_python(*command, "10", cwd=tmp_path).stdout == "[20]\n"


def test_the_scripts_own_formatter_and_filter_apply(tmp_path):
    source = """
    class Shouting(logging.Formatter):
        def format(self, record):
            return f"{record.job} {record.getMessage().upper()}"

    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(Shouting())
    handler.addFilter(lambda record: setattr(record, "job", 7) or record.msg != "hidden")
    logging.getLogger("app").addHandler(handler)
    worker_on(proc_mesh().get()).call_one(lambda: [*map(logging.getLogger("app").error, ["hidden", "shown"])]).get()
    """
    assert run_script(tmp_path, source).stdout == "[hosts=0] 7 SHOWN\n"
