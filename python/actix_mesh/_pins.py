"""Keeps a torch storage's memory in place, which a reference to it doesn't: FSDP frees it with `resize_(0)`.

While a storage is pinned, another one owns its memory, and it only borrows that. Torch refuses to resize a storage
that does.
"""

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

_lock = threading.RLock()


class _Loan:
    """What all the pins of one storage share."""

    def __init__(self) -> None:
        self.pins = 0
        self._owner: Any = None
        self._spare: Any = None
        self._storage: Callable[[], Any] | None = None

    def begin(self, storage: Any) -> None:
        if self._storage is not None:
            return
        self._storage = lambda: storage
        # share_memory_() frees the memory even of a storage that can't be resized.
        if not storage.resizable() and storage.is_shared():
            return

        torch = sys.modules["torch"]
        if not hasattr(storage, "_swap_data_ptr_"):
            # An older torch has one way to forbid resizing, which lasts, needs numpy and works only on the CPU.
            with contextlib.suppress(RuntimeError, TypeError):
                torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).numpy()
            return

        # Each swap leaves the storage at its address, since another thread may be computing with it.
        owner = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), storage.device, storage.nbytes())
        storage._swap_data_ptr_(owner)
        self._owner, self._storage = owner, weakref.ref(storage)
        if owner.nbytes():
            # Unlike a bare pointer, a slice has the allocator, which torch follows without looking.
            spare = owner[:]
            storage._swap_data_ptr_(spare)
            self._spare = spare

    def end(self) -> None:
        storage = self._storage and self._storage()
        # After share_memory_() the storage has other memory, and this can go.
        if storage is None or self._owner is None or storage.data_ptr() != self._owner.data_ptr():
            return
        if self._spare is not None:
            storage._swap_data_ptr_(self._spare)
        storage._swap_data_ptr_(self._owner)


_loans: dict[tuple[int, int], _Loan] = {}
"""By storage and address."""


class Pin:
    """While this lives, the storage can't be resized, and the memory that it has now stays valid."""

    def __init__(self, storage: Any) -> None:
        self._key = None
        key = (storage._cdata, storage.data_ptr())
        with _lock:
            # Counted first: the collector can run another pin's __del__ at any line.
            loan = _loans.setdefault(key, _Loan())
            loan.pins += 1
            self._key = key
            loan.begin(storage)

    def __del__(self) -> None:
        with _lock:
            if self._key is None:
                return
            loan = _loans[self._key]
            loan.pins -= 1
            if loan.pins == 0:
                _loans.pop(self._key).end()


class Recall:
    """Calls `let_go` when one of these storages is about to be resized, or is collected.

    It is for pins that are kept only for speed, and must not keep a model from being offloaded or put to sleep.
    """

    def __init__(self, storages: Iterable[Any], let_go: Callable[[], None]) -> None:
        self._let_go = let_go
        self._watches: list[weakref.ref[Any]] = []
        for storage in storages:
            self._watches.append(weakref.ref(storage, lambda _: let_go()))
            if not isinstance(vars(storage).get("resize_"), _Resize):
                vars(storage)["resize_"] = _Resize(storage)
            storage.resize_.recalls.add(self)

    def end(self) -> None:
        watches, self._watches = self._watches, []
        for watch in watches:
            storage = watch()
            resize = None if storage is None else vars(storage).get("resize_")
            if isinstance(resize, _Resize):
                resize.recalls.discard(self)
                if not resize.recalls:
                    del vars(storage)["resize_"]


class _Resize:
    """Stands in for one storage's `resize_`."""

    def __init__(self, storage: Any) -> None:
        self._storage = weakref.ref(storage)
        self.recalls: weakref.WeakSet[Recall] = weakref.WeakSet()

    def __call__(self, size: int) -> Any:
        storage: Any = self._storage()
        for recall in list(self.recalls):
            recall._let_go()
        return type(storage).resize_(storage, size)


def _unlock_in_fork() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock_in_fork)
