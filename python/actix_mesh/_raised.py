"""What others are told of an exception in an actor."""

import contextlib
import sys

from . import _context
from ._shape import format_dimensions

Description = tuple[str, str, str, str, bytes]
"""Of an exception: where it was raised, its type's name, its message, its traceback, and its pickle."""

_SERVING_MODULES = {f"{__package__}.{name}" for name in ("_serving", "_server", "_async_server")}
"""Their frames would tell the caller nothing."""


def print_untold(description: Description) -> None:
    place, _, _, trace, _ = description
    print(f"actix_mesh: with no caller to tell, {place} raised\n{trace}", end="", file=sys.stderr)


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
    place = f"{part} of actor {scope.name!r} at {format_dimensions(scope.point)}" if scope.name else part
    return _text(place), _text(type(error).__name__), _text(message), _text(trace), pickled


def _text(text: str) -> str:
    """Escapes lone surrogates, which Rust's strings can't hold."""
    return text.encode(errors="backslashreplace").decode()
