"""Keeps `torch.compile` from compiling barriers.

A barrier fails the guards of compiled code. In the mode that is set here, with `torch.compiler.set_stance`, that code
then runs eagerly, and so meets the barrier. The mode is one for the process, so the first user sets it and the last
restores it.
"""

import os
import sys
import threading
import time
import types
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from .. import _frames
from . import _stacks

_POLL = 0.005
_lock = threading.Lock()
_users = 0
_restore = ExitStack()


@contextmanager
def no_recompiles() -> Iterator[None]:
    global _users
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    if dynamo is None:
        yield
        return

    with _lock:
        # A mode that the user has chosen stays.
        mode = getattr(getattr(dynamo, "_stance", None), "stance", None)
        if not _users and mode == "default":
            _restore.enter_context(sys.modules["torch"].compiler.set_stance("eager_on_recompile"))
        _users += 1

    try:
        yield
    finally:
        # With fullgraph=True, a call that ran eagerly fails if it ends in the default mode.
        if calls := _compiled_calls():
            threading.Thread(target=_leave_after, args=[calls], name="actix-mesh-compile", daemon=True).start()
        else:
            _leave_after(calls)


def _compiled_calls() -> set[types.FrameType]:
    calls: set[types.FrameType] = set()
    for stack in _frames.stacks().values():
        calls.update(filter(_stacks.is_compiled_call, stack))
    return calls


def _leave_after(calls: set[types.FrameType]) -> None:
    """Stops counting as a user, once these calls have ended."""
    global _users
    while calls:
        time.sleep(_POLL)
        calls &= _compiled_calls()

    with _lock:
        _users -= 1
        if not _users:
            _restore.close()


def _reset_in_fork() -> None:
    global _lock, _users
    _lock = threading.Lock()
    _users = 0
    _restore.close()


os.register_at_fork(after_in_child=_reset_in_fork)
