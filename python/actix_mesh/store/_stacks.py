"""Finds the calls of models that threads are in.

It goes by code alone, and so also finds calls of other models, which only cost a wait. Telling them apart would take a
frame's locals, and before Python 3.13 reading those of another thread can crash the interpreter.
"""

import inspect
import os
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from .._frames import Stack

_DYNAMO = os.path.join("torch", "_dynamo", "eval_frame.py")


@dataclass(frozen=True)
class Methods:
    """Those of one class of modules."""

    codes: list[types.CodeType]
    public: list[str]
    """The names of those that `torch.nn.Module` lacks."""


_methods: weakref.WeakKeyDictionary[type, Methods] = weakref.WeakKeyDictionary()


def methods_of(kind: type) -> Methods:
    if kind not in _methods:
        _methods[kind] = _find_methods(kind)
    return _methods[kind]


def _find_methods(kind: type) -> Methods:
    inherited = vars(sys.modules["torch"].nn.Module)
    codes = []
    public = set()

    for base in kind.__mro__:
        for name, member in list(vars(base).items()):
            if not isinstance(member, types.FunctionType):
                continue

            # A decorator's own code is shared with all else that it decorates.
            function = inspect.unwrap(member)
            if isinstance(function, types.FunctionType):
                codes.append(function.__code__)
            if not name.startswith("_") and name not in inherited:
                public.add(name)

    return Methods(codes, sorted(public))


def is_compiled_call(frame: types.FrameType) -> bool:
    """What `torch.compile` has made runs without the frames of the modules in it."""
    return frame.f_code.co_filename.endswith(_DYNAMO)


def calls_of(modules: Iterable[Any]) -> Callable[[types.FrameType], bool]:
    """Tells the frames that may be calls of these modules."""
    codes: set[int] = set()
    for kind in set(map(type, modules)):
        codes.update(map(id, methods_of(kind).codes))

    return lambda frame: id(frame.f_code) in codes or is_compiled_call(frame)


def outermost(stack: Stack, is_call: Callable[[types.FrameType], bool]) -> types.FrameType | None:
    return next(filter(is_call, reversed(stack)), None)


def name_of(code: types.CodeType) -> str:
    """With its class from Python 3.11 on."""
    return getattr(code, "co_qualname", code.co_name)
