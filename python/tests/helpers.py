"""What the test modules share. It doesn't import torch, so that procs start quickly and the guest can run it."""

import os
import signal
import subprocess
import sys
import textwrap
import time
import zlib
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from actix_mesh.actor import Actor, endpoint

PATIENCE = 300
"""Seconds to wait for something that must happen."""

TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def noise(nbytes):
    """Random bytes, none of them zero."""
    return np.random.default_rng().integers(1, 256, nbytes, dtype=np.uint8)


def crc(memory):
    return zlib.crc32(memory)


class Worker(Actor):
    """Runs any function, so that a test reads from top to bottom. Functions keep their state on `self`."""

    @endpoint
    def run(self, function, *args):
        return function(self, *args)


class AsyncWorker(Actor):
    @endpoint
    async def run(self, function, *args):
        return await function(self, *args)


def on(worker, function, *args):
    return worker.run.call_one(function, *args).get(PATIENCE)


def pid_of(worker):
    return on(worker, lambda _: os.getpid())


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never came to hold"
        time.sleep(0.005)


def thread_states(pid):
    states = []
    for stat in Path(f"/proc/{pid}/task").glob("*/stat"):
        try:
            states.append(stat.read_text().rpartition(") ")[2][0])
        except (FileNotFoundError, ProcessLookupError):
            continue
    return states


def is_gone(pid):
    try:
        return set(thread_states(pid)) <= {"Z", "X"}
    except (FileNotFoundError, ProcessLookupError):
        return True


@contextmanager
def suspended(pid):
    """Holds every thread of a process still."""
    os.kill(pid, signal.SIGSTOP)
    try:
        until(lambda: set(thread_states(pid)) == {"T"})
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def write_script(folder, source):
    path = folder / "script.py"
    path.write_text(textwrap.dedent(source))
    return path


def run_python(*args, env=None, status=0, **options):
    environment = os.environ | (env or {})
    command = [sys.executable, *map(str, args)]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE, **options)
    assert ended.returncode == status, ended.stdout + ended.stderr
    return ended
