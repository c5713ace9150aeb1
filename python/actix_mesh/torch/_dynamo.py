"""Keeps `torch.compile` out of the backend.

A collective that is not traced into a graph runs as plain Python, and so do those of DDP's forward pass. The compiler
would take each of the backend's frames for more of the user's model. `torch.compiler.disable` prevents that, but it
imports the compiler, which takes seconds, and slows every call. So this makes the same marks on the code itself.
"""

import inspect
from types import CodeType
from typing import TypeVar

from torch._C._dynamo import eval_frame

_Class = TypeVar("_Class", bound=type)


def never_compiled(cls: _Class) -> _Class:
    """The class's methods, and all that they call, are neither compiled nor inlined into a graph."""
    for member in vars(cls).values():
        if inspect.isfunction(member):
            _skip(member.__code__)
            vars(member)["_torchdynamo_disable"] = True
    return cls


def _skip(code: CodeType) -> None:
    # Before torch 2.7, a mark can't cover what the code calls.
    if not hasattr(eval_frame, "set_code_exec_strategy"):
        eval_frame.skip_code(code)
        return

    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(code, eval_frame._FrameExecStrategy(skip, skip))
