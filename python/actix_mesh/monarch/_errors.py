"""Monarch's errors, and which of them each of ours becomes."""

import _pickle
import contextlib
import traceback
from typing import Any

from .. import errors


class ActorError(Exception):
    """An endpoint raised `exception`. Its actor lives on."""

    def __init__(self, exception: BaseException, message: str = "A remote actor call has failed.") -> None:
        self.exception = exception
        self.message = message
        self.exception_formatted = trace_of(exception)

    def __str__(self) -> str:
        return f"{self.message}\n {self.exception_formatted}"

    def __reduce__(self) -> tuple[Any, ...]:
        from .._pickling import dumps

        pickled = b""
        with contextlib.suppress(Exception):
            pickled = dumps(self.exception)
        return _actor_error, (pickled, self.message, self.exception_formatted)


def _actor_error(pickled: bytes, message: str, trace: str) -> ActorError:
    """The text arrives even if the exception doesn't survive pickling."""
    try:
        exception = _pickle.loads(pickled)
    except Exception:
        exception = RuntimeError(trace)

    error = ActorError(exception, message)
    error.exception_formatted = trace
    return error


class SupervisionError(RuntimeError):
    """A call's actor has failed or stopped, or its proc has."""


class MeshFailure:
    """What an owner is told when an actor that it spawned has failed."""

    def __init__(self, mesh_name: str, rank: int, report: str) -> None:
        self.mesh_name = mesh_name
        self._rank = rank
        self._report = report

    def report(self) -> str:
        return self._report

    def __repr__(self) -> str:
        return f"MeshFailure(mesh_name={self.mesh_name}, crashed_ranks=[{self._rank}], event={self._report})"


class Forwarded(Exception):
    """Carries what `Port.exception` was given, which the receiver raises as it is."""


def trace_of(error: BaseException) -> str:
    """Without the layer's own frames, which would tell the reader nothing."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def unwrap(error: errors.ActorError) -> BaseException:
    """What Monarch would raise for an exception in another actor."""
    raised = error.exception
    if isinstance(raised, ActorError | SupervisionError):
        return raised
    if isinstance(raised, Forwarded):
        forwarded: BaseException = raised.args[0]
        return forwarded

    # The arguments or the result didn't survive pickling.
    wrapped = ActorError(raised or RuntimeError(error.message))
    wrapped.exception_formatted = error.remote_traceback
    return wrapped
