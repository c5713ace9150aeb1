"""Makes a proc's GPU torch's current device, on every thread.

The GPUs keep their numbers, as under torchrun. Putting the proc's own first in `CUDA_VISIBLE_DEVICES` would need no
hooks, but `cuda:{rank}` would then name another GPU, and torch's symmetric memory refuses ranks that all have number 0.

CUDA's current device belongs to a thread, and only that thread can set it. So this waits in three steps:

1. Once the program has imported `torch.cuda`, it queues a call for when torch starts CUDA.
2. That call sets the device, and gives all other threads, present and future, a profile function.
3. The function runs before its thread's next call, sets the device, and removes itself.

Invariants:

- It imports no torch and starts no CUDA, so an actor can still fork, or set `CUDA_VISIBLE_DEVICES` itself.
- It sets a thread's device before the thread can, so the program's own `set_device` wins.
"""

import logging
import os
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import _native

_lock = threading.Lock()
_is_adopted = False


def among(count: int) -> int | None:
    """This proc's GPU, if the process sees so many. More procs than GPUs take them in turn."""
    coordinate = _native.own_gpu()
    return None if coordinate is None or count == 0 else coordinate % count


def adopt() -> None:
    """Call it once the process has its proc, and before it runs an actor. Further calls do nothing."""
    global _is_adopted
    with _lock:
        # Every thread starts on GPU 0.
        if _is_adopted or not _native.own_gpu():
            return
        _is_adopted = True

        if "torch.cuda" in sys.modules:
            # Another thread may be in the middle of that import.
            __import__("torch.cuda")
            _await_start(sys.modules["torch.cuda"])
        else:
            sys.meta_path.insert(0, _AfterImport("torch.cuda", _await_start))


def _await_start(cuda: Any) -> None:
    if cuda.is_initialized():
        # A launcher's rank has used CUDA before it joined, so its running threads have made their choice.
        _on_new_threads(cuda)
    else:
        cuda._lazy_call(lambda: _on_all_threads(cuda))
        _start_at_first_stream(cuda)


def _start_at_first_stream(cuda: Any) -> None:
    """`torch.cuda.Stream()` takes the current device without starting CUDA, so it would be on GPU 0."""
    stream = cuda.Stream
    new = stream.__new__

    def start_and_new(cls: type, *args: Any, **kwargs: Any) -> Any:
        if cuda.is_available():
            cuda.init()
        return new(cls, *args, **kwargs)

    stream.__new__ = staticmethod(start_and_new)
    cuda._lazy_call(lambda: setattr(stream, "__new__", staticmethod(new)))


def _on_all_threads(cuda: Any) -> None:
    select = _on_new_threads(cuda)
    if sys.version_info >= (3, 12):
        threading.setprofile_all_threads(select)
    else:
        _native.profile_other_threads(select)

    # This comes last: torch holds other threads back from CUDA only until the first such call.
    cuda.set_device(among(cuda.device_count()))


def _on_new_threads(cuda: Any) -> Callable[..., None]:
    """Gives the profile function that it has set for them."""
    gpu = among(cuda.device_count())
    process = os.getpid()
    programs_profiler = threading.getprofile()

    def select(*_: object) -> None:
        sys.setprofile(programs_profiler)

        # A fork, such as a DataLoader's worker, has threads too, but can't use CUDA.
        if os.getpid() != process:
            return
        try:
            cuda.set_device(gpu)
        except Exception as error:
            # It would come out of whatever call the thread was about to make.
            thread = threading.current_thread().name
            logging.getLogger("actix_mesh.actor").warning("thread %r can't use cuda:%d: %s", thread, gpu, error)

    threading.setprofile(select)
    return select


class _AfterImport:
    """A finder for `sys.meta_path` that leaves the finding to the others, and calls back once one module has run."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._callback = callback

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name:
            return None

        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later_finders)), None)
        if spec is None or spec.loader is None:
            return spec

        execute = spec.loader.exec_module

        def execute_and_call_back(module: ModuleType) -> None:
            execute(module)
            # A loader may serve other modules too.
            if module.__name__ == name:
                self._callback(module)

        vars(spec.loader)["exec_module"] = execute_and_call_back
        return spec
