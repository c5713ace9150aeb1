"""Keeps a pull and the use of its weights apart.

Between pulls a model carries no hook, so it compiles, copies, pickles and takes torch's fast paths as it always did. A
pull instead finds the threads that are inside the model by their stacks, and waits for them to leave. So that no new
call gets in, it puts a barrier in front of the modules' methods for as long as it needs one.
"""

import os
import sys
import threading
import types
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any

from ..errors import MixedError

_ENTRIES = ("_call_impl", "_compiled_call_impl", "forward")
"""Every call of a module goes through one of these."""
_PLUMBING = ("__call__", "_wrapped_call_impl")
"""These come before them, and touch no weights."""
_POLL = 0.001

_changed = threading.Condition()
"""It guards all gates, since several may stand before one module."""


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
        self._writer: int | None = None
        self._holds: Counter[int] = Counter()
        self._idle: Counter[int] = Counter()
        """The threads that wait for the pull, wherever in the model that may be."""
        self._modules: dict[int, Any] = {}
        self._methods: set[str] = set()
        self._barriers: list[_Barrier] = []

    @contextmanager
    def closed(self, modules: Callable[[], list[Any]], check: Callable[[str], None]) -> Iterator[None]:
        """Waits until nothing uses the weights. Meanwhile it calls `check`, which may raise, with what it waits for."""
        try:
            with _changed:
                self._state, self._writer = _State.DRAINING, threading.get_ident()
                while self._holds:
                    check("a hold() of this subscriber to end")
                    _changed.wait(_POLL)
                while call := self._bar(modules()):
                    check(f"another thread to leave {call}")
                    _changed.wait(_POLL)
                self._state = _State.WRITING
            yield
        finally:
            with _changed:
                self._state, self._writer = _State.OPEN, None
                if not self.is_mixed:
                    self.clear()
                _changed.notify_all()

    def clear(self) -> None:
        """Leaves the modules as they were."""
        with _changed:
            for barrier in self._barriers:
                barrier.leave(self)
            self._barriers, self._modules, self.is_mixed = [], {}, False

    def _bar(self, modules: list[Any]) -> str | None:
        """Names a call that is still running. If there is none, every module has its barriers."""
        self._modules = {id(module): module for module in modules}
        kinds = {base for kind in set(map(type, modules)) for base in kind.__mro__}
        self._methods = {name for kind in kinds for name in vars(kind)}

        # A running call may hand its modules to other threads, so at first only its own way in is barred.
        running = self._running()
        if not running:
            for module in modules:
                self._add_barriers(module, _ENTRIES)
            running = self._running()
        for module, method in running:
            self._add_barriers(module, _ENTRIES if method in _PLUMBING else [method])
        return next((f"{type(module).__name__}.{method}" for module, method in running), None)

    def _add_barriers(self, module: Any, methods: Iterable[str]) -> None:
        for method in methods:
            barrier = _Barrier.before(module, method)
            if barrier is not None and self not in barrier.gates:
                barrier.gates.append(self)
                self._barriers.append(barrier)

    def _running(self) -> list[tuple[Any, str]]:
        """The outermost call of each thread that is inside the model."""
        running = []
        if self._modules:
            for thread, frame in sys._current_frames().items():
                if thread != self._writer and thread not in self._idle:
                    running += self._calls(frame)[-1:]
        return running

    def _calls(self, frame: types.FrameType | None) -> list[tuple[Any, str]]:
        """The model's methods on a stack, the innermost first."""
        calls = []
        while frame is not None:
            code = frame.f_code
            if code.co_argcount and code.co_name in self._methods:
                owner = frame.f_locals.get(code.co_varnames[0])
                # What torch.compile made of a module runs without that module's own frames.
                compiled = vars(owner).get("_modules", {}).get("_orig_mod") if _is_module(owner) else None
                if id(owner) in self._modules or id(compiled) in self._modules:
                    calls.append((owner, code.co_name))
            frame = frame.f_back
        return calls

    def _stops(self, module: Any, caller: types.FrameType | None) -> bool:
        """Whether a call of `module` has to wait."""
        if self._state is _State.OPEN or self._writer == threading.get_ident() or self._pid != os.getpid():
            return False
        if self._state is _State.WRITING:
            return True
        is_nested = any(owner is not module or method not in _PLUMBING for owner, method in self._calls(caller))
        return not is_nested and threading.get_ident() not in self._holds

    def _refuse_if_mixed(self) -> None:
        if self.is_mixed and self._writer != threading.get_ident():
            raise MixedError(
                "a pull stopped midway, so these weights hold no single version; pull again, "
                "or close the subscriber and load others"
            )

    @contextmanager
    def idle(self) -> Iterator[None]:
        """While this lasts, the calling thread computes nothing."""
        thread = threading.get_ident()
        with _changed:
            self._idle[thread] += 1
        try:
            yield
        finally:
            with _changed:
                self._idle -= Counter([thread])

    def is_held_here(self) -> bool:
        return threading.get_ident() in self._holds

    def _try_to_hold(self, may_nest: bool) -> bool:
        with _changed:
            if self._state is not _State.OPEN and self._pid == os.getpid() and not (may_nest and self.is_held_here()):
                return False
            self._refuse_if_mixed()
            self._holds[threading.get_ident()] += 1
            return True

    def _release(self, thread: int) -> None:
        with _changed:
            self._holds -= Counter([thread])
            _changed.notify_all()


class Hold:
    """While its body runs, under `with` or `async with`, no pull changes the weights."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._threads: list[int] = []

    def __enter__(self) -> None:
        with _changed:
            while not self._gate._try_to_hold(may_nest=True):
                with self._gate.idle():
                    _changed.wait()
            self._threads.append(threading.get_ident())

    def __exit__(self, *_: object) -> None:
        self._gate._release(self._threads.pop())

    async def __aenter__(self) -> None:
        import asyncio

        # Other tasks' holds are on this thread too, and a stream of them must not keep a pull out for ever.
        while not self._gate._try_to_hold(may_nest=False):
            await asyncio.sleep(_POLL)
        self._threads.append(threading.get_ident())

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()


def _is_module(value: Any) -> bool:
    return issubclass(type(value), sys.modules["torch"].nn.Module)


class _Barrier:
    """Stands in one module's `__dict__`, in front of one of its methods."""

    def __init__(self, module: Any, method: str) -> None:
        self.gates: list[Gate] = []
        self._module = module
        self._method = method
        self._shadowed = vars(module).get(method)
        self.__wrapped__ = getattr(module, method)
        self._wait = _never_compiled(self._wait_for_gates)
        vars(module)[method] = self

    @classmethod
    def before(cls, module: Any, method: str) -> "_Barrier | None":
        """None if there is no such method to stand in front of."""
        own = vars(module).get(method)
        if isinstance(own, cls):
            return own
        is_method = callable(own) or isinstance(getattr(type(module), method, None), types.FunctionType)
        return cls(module, method) if is_method and not method.startswith("__") else None

    def leave(self, gate: Gate) -> None:
        self.gates.remove(gate)
        if self.gates or vars(self._module).get(self._method) is not self:
            return
        if self._shadowed is None:
            del vars(self._module)[self._method]
        else:
            vars(self._module)[self._method] = self._shadowed

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._wait()
        return self.__wrapped__(*args, **kwargs)

    def _wait_for_gates(self) -> None:
        caller = sys._getframe()
        with _changed:
            while stopping := [gate for gate in self.gates if gate._stops(self._module, caller)]:
                _wait_idly(stopping)
            for gate in self.gates:
                gate._refuse_if_mixed()


def _wait_idly(gates: list[Gate]) -> None:
    if not gates:
        _changed.wait()
        return
    with gates[0].idle():
        _wait_idly(gates[1:])


def _never_compiled(function: Callable[[], None]) -> Callable[[], None]:
    if "torch._dynamo" not in sys.modules:
        return function
    disabled: Callable[[], None] = sys.modules["torch"].compiler.disable(function)
    return disabled


def _unlock_in_fork() -> None:
    global _changed
    _changed = threading.Condition()


os.register_at_fork(after_in_child=_unlock_in_fork)
