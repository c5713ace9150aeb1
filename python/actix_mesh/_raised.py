"""What others are told of an exception in an actor."""

import contextlib
import logging

from . import _context
from ._shape import format_place

Description = tuple[str, str, str, str, bytes, str | None, int | None]
"""Of an exception: where it was raised, its type's name, its message, its traceback, its pickle, and the actor's
name and rank."""

_SERVING_MODULES = {f"{__package__}.{name}" for name in ("_serving", "_server", "_async_server")}
"""Their frames would tell the caller nothing."""


def log_untold(description: Description) -> None:
    place, _, _, trace, *_ = description
    logging.getLogger("actix_mesh.actor").error("with no caller to tell, %s raised\n%s", place, trace.rstrip())


def describe(part: str, error: BaseException) -> Description:
    """What the caller is told of an exception. Nothing that the exception does can make this fail."""
    import traceback

    from ._pickling import dumps

    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals.get("__name__") in _SERVING_MODULES:
        frames = frames.tb_next
    trace = "".join(traceback.format_exception(type(error), error, frames))

    message = "<str() failed>"
    with contextlib.suppress(Exception):
        message = str(error)
    pickled = b""
    with contextlib.suppress(Exception):
        pickled = dumps(error)

    scope = _context.current.get()
    place = f"{part} of actor {scope.name!r} at {format_place(scope.point)}" if scope.name else part
    rank = scope.point.rank if scope.name else None
    return _text(place), _text(type(error).__name__), _text(message), _text(trace), pickled, scope.name, rank


def _text(text: str) -> str:
    """Escapes lone surrogates, which Rust's strings can't hold."""
    return text.encode(errors="backslashreplace").decode()
