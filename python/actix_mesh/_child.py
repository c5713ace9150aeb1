"""The main program of a spawned proc. It never runs its owner's script."""

import atexit
import contextlib
import os
import sys

from . import _context, _exit, _native


def main() -> None:
    _context.is_spawned = True
    status = _native.serve_as_child()
    if status is None:
        sys.exit("actix_mesh: only proc_mesh() can start a proc")
    _exit.stop()
    # A full shutdown of the interpreter would wait for any thread that an actor left running.
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(status)
