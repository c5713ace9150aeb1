"""Rust's events reach Python's `logging`, once, and records name their actor."""

import logging
import os
import signal
import socket

import pytest
from helpers import PATIENCE, Worker, on, pid_of, run_python, until, write_script

from actix_mesh import _native
from actix_mesh.actor import proc_mesh
from actix_mesh.errors import DeliveryError

PRELUDE = """
    import logging, os, socket, sys, threading
    from actix_mesh import _native
    from actix_mesh.actor import Actor, endpoint, proc_mesh, this_proc
    from actix_mesh.watching import status

    class Worker(Actor):
        @endpoint
        def run(self, function):
            return function()

    def lose_a_proc():
        try:
            proc_mesh(gpus=1).get().spawn("worker", Worker).get().run.call_one(lambda: os._exit(3)).get()
        except Exception:
            pass

    def knock():
        "Makes a debug record."
        this_proc()
        host, port = _native.own_proc_id().partition("#")[0].split(":")
        with socket.create_connection((host, port)) as stranger:
            stranger.sendall(b"GET / HT")
            while stranger.recv(100):
                pass
"""


def run_script(folder, source, level=""):
    return run_python(write_script(folder, PRELUDE + source), cwd=folder, env={"ACTIX_MESH_LOG": level})


def test_a_death_is_in_caplog_by_the_time_that_its_call_fails(caplog):
    with proc_mesh(gpus=2).get(PATIENCE) as procs:
        worker = procs.spawn("worker", Worker).get(PATIENCE).slice(gpus=1)
        pid = pid_of(worker)

        with pytest.raises(DeliveryError):
            on(worker, lambda _: os.kill(os.getpid(), signal.SIGKILL))
        (record,) = (record for record in caplog.records if getattr(record, "pid", None) == pid)

    assert (record.name, record.levelname, record.coordinates) == ("actix_mesh.actor", "WARNING", "hosts=0, gpus=1")
    assert "signal 9" in record.cause and record.cause in record.getMessage()
    assert caplog.text.count("a proc has died") == 1


def test_levels_follow_the_loggers_at_once(caplog):
    def knock():
        host, port = _native.own_proc_id().partition("#")[0].split(":")
        with socket.create_connection((host, port)) as stranger:
            stranger.sendall(b"GET / HT")
            while stranger.recv(100):
                pass
            return str(stranger.getsockname()[1])

    knock()
    with caplog.at_level(logging.DEBUG, "actix_mesh.actor"):
        wanted = knock()
        until(lambda: f":{wanted}" in caplog.text)
    assert "turned a connection away" in caplog.text


@pytest.mark.parametrize(
    ("level", "setup", "on_stderr", "in_file"),
    [
        ("", "pass", 1, 0),
        ("", "logging.basicConfig()", 1, 0),
        ("", "logging.basicConfig(filename='log')", 0, 1),
        ("", "logging.getLogger('actix_mesh').setLevel('ERROR')", 0, 0),
        ("debug", "logging.basicConfig(handlers=[logging.StreamHandler(), logging.FileHandler('log')])", 1, 1),
        ("off", "logging.basicConfig()", 0, 0),
    ],
)
def test_a_warning_shows_once(tmp_path, level, setup, on_stderr, in_file):
    (tmp_path / "log").touch()
    ended = run_script(tmp_path, f"\n    {setup}; knock(); lose_a_proc()", level)
    logged = (tmp_path / "log").read_text()

    assert [text.count("a proc has died") for text in (ended.stderr, logged)] == [on_stderr, in_file]
    assert [text.count("turned a connection away") for text in (ended.stderr, logged)] == [level == "debug"] * 2


def test_records_name_their_actor_in_the_scripts_format(tmp_path):
    source = """
    logging.basicConfig(format="%(name)s %(actorName)s %(actorRank)s %(message).19s", stream=sys.stdout)
    logging.getLogger("script").warning("outside")

    def speak():
        logging.getLogger("user").warning("inside", extra={"actor": "mine", "rank": 7})

        # Rust tells of a failure that nobody waits for, from another thread.
        was_told = threading.Event()
        logging.getLogger("actix_mesh.actor").addFilter(lambda _: was_told.set() or True)
        this_proc().spawn("helper", Worker).get().run.call_one(lambda: 1 / 0)
        was_told.wait()

    proc_mesh(gpus=2).get().spawn("trainer", Worker).get().slice(gpus=1).run.call_one(speak).get()
    """
    assert sorted(run_script(tmp_path, source).stdout.splitlines()) == [
        "[hosts=0, gpus=1] actix_mesh.actor trainer 1 an operation failed",
        "[hosts=0, gpus=1] user trainer 1 inside",
        "script None None outside",
    ]


def test_a_programs_own_use_of_logging_still_works(tmp_path):
    source = """
    import logging.config, pickle

    # This disables every logger that exists.
    logging.config.dictConfig({"version": 1})
    logging.disable(sys.maxsize)
    logging.disable(logging.NOTSET)
    lose_a_proc()

    logging.basicConfig(format="%(actorName)s %(actorRank)s %(message)s", stream=sys.stdout)
    user = logging.getLogger("user")
    user.warning("extra", extra={"actorName": "mine"})

    class Record(logging.getLogRecordFactory()):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.actorRank = 7

    logging.setLogRecordFactory(Record)
    user.warning("factory")

    logging.setLogRecordFactory(logging.LogRecord)
    user.addFilter(lambda record: b"actix_mesh" not in pickle.dumps(record))
    user.warning("pickled")
    """
    ended = run_script(tmp_path, source)
    assert ended.stdout.splitlines() == ["mine None extra", "None 7 factory", "None None pickled"]
    assert ended.stderr.count("a proc has died") == 1


def test_a_level_that_the_script_has_taken_back_leaves_its_procs_too(caplog):
    def level_at_a_spawn(name):
        return on(procs.spawn(name, Worker).get(PATIENCE), lambda _: logging.getLogger("chatty").level)

    with proc_mesh(gpus=1).get(PATIENCE) as procs:
        with caplog.at_level(logging.DEBUG, "chatty"):
            assert level_at_a_spawn("first") == logging.DEBUG
        assert level_at_a_spawn("second") == logging.NOTSET


def test_an_ops_fields_and_those_of_its_spans_are_on_its_records(tmp_path):
    source = """
    import numpy as np
    from actix_mesh import store

    store.initialize().get()
    publisher = store.publisher("policy", {"w": np.ones(1000, "u1")}).get()
    subscriber = store.subscriber("policy", {"w": np.zeros(1000, "u1")}).get()

    handler = logging.StreamHandler(sys.stdout)
    handler.addFilter(lambda record: hasattr(record, "seconds"))
    handler.setFormatter(logging.Formatter("%(name)s %(feed)s %(version)d %(bytes)d"))
    logging.basicConfig(level="DEBUG", handlers=[handler])
    subscriber.pull().get()
    logging.disable()
    """
    lines = run_script(tmp_path, source).stdout.splitlines()
    assert lines == ["actix_mesh.rdma policy 0 1000", "actix_mesh.store policy 0 1000"]


def test_a_flood_behind_a_stuck_handler_is_bounded_and_keeps_its_warnings(tmp_path):
    source = """
    is_stuck, may_go_on = threading.Event(), threading.Event()

    class Stuck(logging.Handler):
        def emit(self, record):
            is_stuck.set()
            may_go_on.wait()
            if record.levelno >= logging.WARNING:
                print(record.getMessage()[:100])

    logging.basicConfig(level="DEBUG", handlers=[Stuck()])
    knock()
    is_stuck.wait()

    def fail():
        raise ValueError("x" * 250_000)

    # Each of these makes a large warning.
    worker = this_proc().spawn("worker", Worker).get()
    for _ in range(30):
        worker.run.call_one(fail)
    worker.stop().get()
    status().get()  # It has its turn behind them, on the thread that logs them.
    may_go_on.set()
    """
    ended = run_script(tmp_path, source)
    handled, on_stderr = (text.count("an operation failed") for text in (ended.stdout, ended.stderr))
    assert handled + on_stderr == 30 and handled > 0 and on_stderr > 0
    assert "log records found no room" in ended.stdout


@pytest.mark.parametrize("last_step", ["knock()", "pool.submit(knock)"])
def test_forked_workers_log_for_themselves_and_their_end_is_no_death(tmp_path, last_step):
    source = f"""
    import concurrent.futures, multiprocessing
    pool = concurrent.futures.ThreadPoolExecutor()
    logging.basicConfig(level="DEBUG", format="%(process)d %(message)s", stream=sys.stdout)

    def work(pipe):
        pipe.send(_native.own_proc_id())
        pipe.recv()
        {last_step}

    knock()
    ours, theirs = multiprocessing.Pipe()
    worker = multiprocessing.get_context("fork").Process(target=work, args=(theirs,))
    worker.start()

    its_proc = ours.recv()
    ended = _native.any_ended([its_proc])
    from actix_mesh.actor import ProcMesh
    ProcMesh(dict(hosts=1), [its_proc]).spawn("worker", Worker).get()
    ours.send(None)
    ended.get()
    worker.join()
    print("pids", os.getpid(), worker.pid)
    """
    lines = run_script(tmp_path, source).stdout.splitlines()

    (pids,) = (line.split()[1:] for line in lines if line.startswith("pids"))
    assert sorted(line.split()[0] for line in lines if "turned a connection away" in line) == sorted(pids)
    assert not any("died" in line for line in lines)
