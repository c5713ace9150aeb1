"""The main program of a spawned proc. It never runs its owner's script."""

import atexit
import contextlib
import gc
import os
import sys
import threading

from . import _context, _exit, _inheritance, _native, _script

THREAD_WAIT = 2.0
"""Seconds that a stopped proc waits for threads that aren't daemons, where a program would wait for ever."""


def main() -> None:
    _context.is_spawned = True
    _script.stand_in(os.environ.pop(_inheritance.SCRIPT_VARIABLE, ""))
    status = _native.serve_as_child()
    if status is None:
        sys.exit("actix_mesh: only proc_mesh() can start a proc")
    _exit.stop()
    _end_as_a_program(status)


def _end_as_a_program(status: int) -> None:
    """The interpreter joins threads, runs exit handlers, and closes files. Only the first step may be cut short."""
    first = threading.Lock()

    def give_up_on_threads() -> None:
        if first.acquire(blocking=False):
            atexit.unregister(threads_have_ended)
            atexit._run_exitfuncs()
            _flush_files()
            os._exit(status)

    def threads_have_ended() -> None:
        first.acquire()
        timer.cancel()
        timer.join()
        # The interpreter never closes what a daemon thread still holds.
        if threading.active_count() > 1:
            _flush_files()

    timer = threading.Timer(THREAD_WAIT, give_up_on_threads)
    timer.daemon = True
    timer.start()
    # The last to be registered runs first.
    atexit.register(threads_have_ended)
    sys.exit(status)


def _flush_files() -> None:
    import _io

    for file in gc.get_objects():
        if issubclass(type(file), _io._IOBase):
            with contextlib.suppress(Exception):
                # A reader that waits for input holds the lock that a flush needs.
                if file.writable():
                    file.flush()
