"""Keeps a pull and the use of its weights apart.

Between pulls a model carries no hook, so it compiles, copies, pickles and takes torch's fast paths as it always did. A
pull instead puts barriers in front of the modules' methods, and *admits* the calls that it then finds on the threads'
stacks. It writes once those have ended. Any other call waits at its first barrier.

A gate goes from OPEN through DRAINING to WRITING, and back to OPEN. A `Hold` keeps it in DRAINING, as a call does.

Invariants:

- The gate becomes WRITING only when no hold is left, and every admitted call has ended or is itself waiting for the
  pull. From then on, only a thread that is closing a gate passes a barrier.
- While it is DRAINING, nothing is stopped that an admitted call or a hold may be waiting for.
- After a write that stopped midway the barriers stay, and calls raise `MixedError` at them.
- One lock, `_changed`, guards the state of all gates.
"""

import os
import sys
import threading
import types
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from enum import Enum, auto
from typing import Any

from .. import _frames
from ..errors import MixedError
from . import _stacks
from ._barriers import Barrier
from ._compile_mode import no_recompiles
from ._owners import outermost_modules

_ENTRY_POINTS = ("_call_impl", "_compiled_call_impl", "forward")
"""Every call of a module goes through one of these."""
_POLL = 0.001

_changed = threading.Condition()
"""It guards all gates, since several may stand before one module."""
_writers: Counter[int] = Counter()
"""The threads that are closing a gate, or have closed one."""
_enclosing: ContextVar[tuple["Hold", ...]] = ContextVar("actix_mesh_holds", default=())
"""The holds that the running code, or the code that started its task, has entered."""


class _State(Enum):
    OPEN = auto()
    DRAINING = auto()
    """Calls and holds that have begun go on, and new ones wait."""
    WRITING = auto()


class Gate:
    """One subscriber's. Only one thread at a time closes it."""

    def __init__(self) -> None:
        self.is_mixed = False
        """A write has begun, and none has ended well since."""
        self._state = _State.OPEN
        self._pid = os.getpid()

        self._holds: Counter[int] = Counter()
        """How many holds each thread is in."""
        self._idle: Counter[int] = Counter()
        """The threads that wait for the pull, wherever in the model that may be."""

        self._barriers: list[Barrier] = []
        self._roots: set[int] = set()
        """The ids of the modules that are no other's child."""

        self._is_call: Callable[[types.FrameType], bool] = _stacks.is_compiled_call
        """Tells the frames that the running drain waits for."""
        self._original_calls: set[types.FrameType] = set()
        """The calls that were found on the stacks, and have not ended."""
        self._admitted: set[types.FrameType] = set()
        """Those, and their helpers' calls."""

    @contextmanager
    def closed(self, modules: Callable[[], list[Any]], check: Callable[[str], None]) -> Iterator[None]:
        """Waits until nothing uses the weights. Meanwhile it calls `check`, which may raise, with what it waits for."""
        with ExitStack() as undo:
            try:
                with _changed:
                    self._state = _State.DRAINING
                    undo.enter_context(_counted(_writers))

                    # A hold may hand its calls to any thread, so no barrier goes up before it has ended.
                    while self._holds:
                        check("a hold() of this subscriber to end")
                        _changed.wait(_POLL)

                    if modules():
                        undo.enter_context(no_recompiles())
                        # Compiled calls from before that would still try to compile the barriers.
                        self._drain(_stacks.is_compiled_call, check)
                        self._drain(self._install_barriers(modules()), check)

                    self._state = _State.WRITING
                yield
            finally:
                with _changed:
                    self._state = _State.OPEN
                    self._original_calls = set()
                    self._admitted = set()
                    if not self.is_mixed:
                        self.clear()

                    undo.close()
                    _changed.notify_all()

    def clear(self) -> None:
        """Leaves the modules as they were."""
        with _changed:
            for barrier in self._barriers:
                barrier.leave(self)
            self._barriers = []
            self.is_mixed = False

    def _install_barriers(self, modules: list[Any]) -> Callable[[types.FrameType], bool]:
        """Gives the test for the frames of these modules' calls."""
        self._roots = {id(module) for module in outermost_modules(modules)}

        for module in modules:
            saving = ["state_dict"] if id(module) in self._roots else []
            for method in (*_ENTRY_POINTS, *saving, *_stacks.methods_of(type(module)).public):
                barrier = Barrier.before(module, method, _wait_at_barrier)
                if barrier is not None and self not in barrier.users:
                    barrier.users.append(self)
                    self._barriers.append(barrier)

        return _stacks.calls_of(modules)

    def _drain(self, is_call: Callable[[types.FrameType], bool], check: Callable[[str], None]) -> None:
        """Admits the calls that are running, and waits for their end."""
        self._is_call = is_call
        stacks = self._other_stacks()
        outermost = (_stacks.outermost(stack, is_call) for stack in stacks.values())
        self._original_calls = {call for call in outermost if call is not None}
        self._admitted = set(self._original_calls)

        while True:
            running = self._running_calls(stacks)
            self._original_calls.intersection_update(running)
            if not running and not self._holds:
                return

            obstacle = _stacks.name_of(running[-1].f_code) if running else "its hold()"
            check(f"another thread to leave {obstacle}")
            _changed.wait(_POLL)
            stacks = self._other_stacks()

    def _running_calls(self, stacks: dict[int, _frames.Stack]) -> list[types.FrameType]:
        """The admitted calls that are still on a stack, unless their thread is waiting for the pull."""
        running = []
        for thread, stack in stacks.items():
            if thread not in self._idle:
                running += [frame for frame in stack if frame in self._admitted]
        return running

    @staticmethod
    def _other_stacks() -> dict[int, _frames.Stack]:
        return {thread: stack for thread, stack in _frames.stacks().items() if thread not in _writers}

    def _is_closed_here(self) -> bool:
        """It is never closed to a thread that closes gates, nor in a fork, where nobody would open it again."""
        return self._state is not _State.OPEN and threading.get_ident() not in _writers and self._pid == os.getpid()

    def _is_admitted(self, frame: types.FrameType) -> bool:
        return self._state is _State.DRAINING and not self._admitted.isdisjoint(_frames.stack_from(frame))

    def _stops(self, barrier: Barrier, frame: types.FrameType) -> bool:
        """Whether the call at this barrier must wait."""
        if not self._is_closed_here() or self._is_admitted(frame):
            return False
        if self._state is _State.WRITING:
            return True
        if self.is_held_here():
            return False

        if self._original_calls and id(barrier.module) not in self._roots:
            # One of the original calls may have handed part of its work to this thread, and be waiting for it.
            self._admitted.add(_stacks.outermost(_frames.stack_from(frame), self._is_call) or frame)
            return False
        return True

    def _refuse_if_mixed(self) -> None:
        if self.is_mixed and threading.get_ident() not in _writers:
            raise MixedError(
                "a pull stopped midway, so these weights hold no single version; pull again, "
                "or close the subscriber and load others"
            )

    @contextmanager
    def idle(self) -> Iterator[None]:
        """While this lasts, the calling thread computes nothing."""
        with _counted(self._idle):
            yield

    def is_held_here(self) -> bool:
        return threading.get_ident() in self._holds

    def _try_to_hold(self, is_nested: bool) -> bool:
        with _changed:
            if self._is_closed_here() and not is_nested and not self._is_admitted(sys._getframe()):
                return False

            self._refuse_if_mixed()
            self._holds[threading.get_ident()] += 1
            return True

    def _release(self, thread: int) -> None:
        with _changed:
            self._holds -= Counter([thread])
            _changed.notify_all()


@contextmanager
def _counted(threads: Counter[int]) -> Iterator[None]:
    """Counts the calling thread in `threads` meanwhile. Subtracting from a Counter removes what reaches zero."""
    thread = threading.get_ident()
    with _changed:
        threads[thread] += 1

    try:
        yield
    finally:
        with _changed:
            threads -= Counter([thread])


def _wait_at_barrier(barrier: Barrier, frame: types.FrameType) -> None:
    """Waits until no gate stops the call."""
    with _changed:
        while stopping := [gate for gate in barrier.users if gate._stops(barrier, frame)]:
            with ExitStack() as idling:
                for gate in stopping:
                    idling.enter_context(gate.idle())
                _changed.wait()

        if barrier.method in (*_ENTRY_POINTS, "state_dict"):
            for gate in barrier.users:
                gate._refuse_if_mixed()


class Hold:
    """While its body runs, under `with` or `async with`, no pull changes the weights."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._threads: list[int] = []
        """The thread of each entry that has not been left."""

    def _is_nested(self) -> bool:
        return any(outer._gate is self._gate and outer._threads for outer in _enclosing.get())

    def _begin(self) -> None:
        self._threads.append(threading.get_ident())
        still_held = [outer for outer in _enclosing.get() if outer._threads and outer is not self]
        _enclosing.set((*still_held, self))

    def __enter__(self) -> None:
        with _changed:
            # Blocking would also stop the other holds on this thread from ending.
            while not self._gate._try_to_hold(self._is_nested() or self._gate.is_held_here()):
                with self._gate.idle():
                    _changed.wait()
            self._begin()

    def __exit__(self, *_: object) -> None:
        self._gate._release(self._threads.pop())

    async def __aenter__(self) -> None:
        import asyncio

        while not self._gate._try_to_hold(self._is_nested()):
            await asyncio.sleep(_POLL)
        self._begin()

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()


def _unlock_in_fork() -> None:
    global _changed
    _changed = threading.Condition()


os.register_at_fork(after_in_child=_unlock_in_fork)
