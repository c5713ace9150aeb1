"""Stands in front of modules' methods for a while, and leaves no trace.

A barrier is an entry in a module's `__dict__` that hides one method, and asks a guard before it calls that. Several
users may share it, and the last to leave restores what was there. A copy or a pickle of the module that is made
meanwhile gets the method itself.
"""

import copy
import sys
import types
from collections.abc import Callable
from typing import Any

Guard = Callable[["Barrier", types.FrameType], None]
"""It may block or raise. The frame is that of the barrier's call."""


class Barrier:
    """It is in one module's `__dict__`, under the name of a method. Its users come and leave under one lock."""

    def __init__(self, module: Any, method: str, guard: Guard) -> None:
        self.module = module
        self.method = method
        self.users: list[Any] = []
        self.__wrapped__ = getattr(module, method)
        self._guard = guard
        self._shadowed = vars(module).get(method)
        """What the module's `__dict__` had in its place, if anything."""

        vars(module)[method] = self

    @classmethod
    def before(cls, module: Any, method: str, guard: Guard) -> "Barrier | None":
        """None if there is no such method to stand in front of."""
        own = vars(module).get(method)
        if isinstance(own, cls):
            return own

        is_method = callable(own) or isinstance(getattr(type(module), method, None), types.FunctionType)
        return cls(module, method, guard) if is_method else None

    def leave(self, user: Any) -> None:
        self.users.remove(user)
        if self.users or vars(self.module).get(self.method) is not self:
            return

        if self._shadowed is None:
            del vars(self.module)[self.method]
        else:
            vars(self.module)[self.method] = self._shadowed

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._guard(self, sys._getframe())
        return self.__wrapped__(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)

    def __reduce__(self) -> Any:
        return _same, (self.__wrapped__,)


def _same(method: Any) -> Any:
    """Stored pickles of modules name this function."""
    return method
