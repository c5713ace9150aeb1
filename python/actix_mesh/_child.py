"""The main program of a spawned proc. It never runs its owner's script."""

import atexit
import gc
import os
import sys
import threading

from . import _context, _exit, _files, _inheritance, _native, _records, _script

PATIENCE = 2.0
"""Seconds that a stopped proc waits for threads and processes that aren't daemons. A program would wait for ever."""


def main() -> None:
    _context.is_spawned = True
    _script.stand_in(os.environ.pop(_inheritance.SCRIPT_VARIABLE, ""))
    secret_id = os.environ.pop(_inheritance.SECRET_ID_VARIABLE, "")

    _records.forward()
    status = _native.serve_as_child(secret_id or None)
    if status is None:
        sys.exit("actix_mesh: only proc_mesh() can start a proc")

    _exit.stop()
    _end_as_a_program(status)


def _end_as_a_program(status: int) -> None:
    """The interpreter joins threads, runs exit handlers, and closes files. The timer bounds its waits."""
    # Either the interpreter or the timer ends the process: whichever takes this first.
    right_to_end = threading.Lock()

    def stop_waiting() -> None:
        if "multiprocessing.process" in sys.modules:
            for child in sys.modules["multiprocessing.process"].active_children():
                child.terminate()

        if right_to_end.acquire(blocking=False):
            atexit._run_exitfuncs()
            _files.flush_all()
            os._exit(status)

    def threads_have_ended() -> None:
        if threading.current_thread() is timer:
            return

        # If the timer came first, this thread stays here until that has ended the process.
        right_to_end.acquire()

        # The interpreter never closes what a daemon thread holds, and closes what is in a cycle in any order.
        with _files.held():
            gc.collect()
        _files.flush_all()

    # An actor that is stuck in native code, such as torch's, could abort an interpreter that is shutting down.
    if any(thread.is_alive() for thread in _exit.actor_threads):
        stop_waiting()

    timer = threading.Timer(PATIENCE, stop_waiting)
    timer.daemon = True
    timer.start()

    # The last to be registered runs first.
    atexit.register(threads_have_ended)
    sys.exit(status)
