"""What becomes of a failure that reaches the main program."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module

from .. import _context
from .._threads import Serial
from ._errors import MeshFailure


def _end_program(failure: MeshFailure) -> None:
    sys.exit(1)


unhandled_fault_hook: Callable[[MeshFailure], object] = _end_program
"""Ends the program. Assign another to `actor.unhandled_fault_hook`; one that returns has handled the failure."""


class Faults:
    """Runs the hook for each failure in turn, on a thread."""

    def __init__(self) -> None:
        self._serial = Serial("actix-mesh-unhandled-fault")
        self._has_interrupted = False

    def add(self, failure: MeshFailure) -> None:
        self._serial.add(partial(self._run_hook, failure))

    def _run_hook(self, failure: MeshFailure) -> None:
        try:
            import_module(f"{__package__}.actor").unhandled_fault_hook(failure)
        except BaseException as error:
            print(f"actix_mesh: unhandled_fault_hook raised {error!r} for this:\n{failure.report()}", file=sys.stderr)
            if not self._has_interrupted:
                self._has_interrupted = True
                _interrupt_main()


def _interrupt_main() -> None:
    """Only the main thread can end the interpreter in good order, so it gets a `KeyboardInterrupt` if it can."""
    main = threading.main_thread()
    if main.ident and main.is_alive() and callable(signal.getsignal(signal.SIGINT)) and not _context.is_spawned:
        signal.pthread_kill(main.ident, signal.SIGINT)
    elif main.is_alive():
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(1)
