"""Ends a process's proc in good order, and in bounded time."""

import atexit
import os
import sys
import threading
import time
import weakref

from . import _native, _records

ACTOR_CLEAN_UP = 2.0
"""Seconds that actors' threads get to end after their proc has. One that is stuck in an endpoint is left behind."""

actor_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
background_work: "weakref.WeakKeyDictionary[object, list[_native.Future[int]]]" = weakref.WeakKeyDictionary()
"""By their owners, futures that may wait for ever. The stop would make them fail, with a warning."""


def stop_at_exit() -> None:
    """Rust calls this when it starts the proc. Exit handlers that are registered later can still use that."""
    atexit.unregister(stop)
    atexit.register(stop)
    _records.forward()

    if _skips_exit_handlers():
        import multiprocessing.util

        # After all of multiprocessing's own.
        multiprocessing.util.Finalize(None, _end_forked_worker, exitpriority=-1000)


def _skips_exit_handlers() -> bool:
    """Whether this is a process that `multiprocessing` has forked, and will end with `os._exit`."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is None or multiprocessing.parent_process() is None:
        return False

    method = getattr(multiprocessing.current_process(), "_start_method", None)
    return (method or multiprocessing.get_start_method(allow_none=True)) in ("fork", "forkserver")


def _end_forked_worker() -> None:
    """Its peers would take an end with no goodbye for a death. Threads that it has yet to join may need the proc."""
    if _awaited_threads():
        threading.Thread(target=_stop_after_other_threads, name="actix-mesh-exit", daemon=False).start()
    else:
        _stop_after_other_threads()


def _stop_after_other_threads() -> None:
    while threads := _awaited_threads():
        threads[0].join()
    stop()
    _records.close()


def _awaited_threads() -> list[threading.Thread]:
    """The other threads that the process's end waits for."""
    others = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    return [thread for thread in others if not thread.daemon and thread.is_alive()]


def stop() -> None:
    for futures in list(background_work.values()):
        for future in futures:
            future.cancel()

    _native.stop_own_proc().get()

    deadline = time.monotonic() + ACTOR_CLEAN_UP
    for thread in list(actor_threads):
        thread.join(max(0, deadline - time.monotonic()))


os.register_at_fork(after_in_child=actor_threads.clear)
os.register_at_fork(after_in_child=background_work.clear)
