"""Runs one actor on its thread, from its constructor to its clean-up.

The thread opens the actor's mailbox, builds the actor, and takes calls until it is asked to stop. An actor with only
plain endpoints needs just a loop for that. One with any `async def` gets an event loop, whose selector takes the mail.

Invariants:

- Calls start in the order in which they arrived, and each gets one reply, whatever it raises.
- The actor's exposures and the actor itself are gone before the mailbox closes, and only then does anyone hear that it
  has stopped, or that its constructor failed.

Every spawned proc imports this module, so slow imports wait until they are needed.
"""

import _pickle
import contextlib
import gc
import sys
import threading
from collections.abc import Callable
from contextvars import copy_context
from types import CoroutineType, FunctionType

from . import _context, _exit, _files, _gpu, _inheritance, _native
from ._endpoints import endpoints_of
from ._shape import Point, format_dimensions

Description = tuple[str, str, str, str, bytes]
"""Of an exception: where it was raised, its type's name, its message, its traceback, and its pickle."""


def start(request: _native.StartRequest) -> None:
    _gpu.adopt()
    thread = threading.Thread(target=_run, args=(request,), name=f"actor {request.name}", daemon=True)
    thread.start()
    _exit.actor_threads.add(thread)


def _run(request: _native.StartRequest) -> None:
    if not request.open_mailbox():
        return

    # The recipe brings the mesh's real sizes. These only serve to describe a failure before that.
    scope = _context.Scope(request.name, Point({"ranks": request.rank + 1}, request.rank))
    _context.current.set(scope)

    failure = None
    recipe = None
    try:
        recipe = _Recipe(request, scope)
        if any(map(_is_async, recipe.endpoints.values())):
            _AsyncActor().serve(recipe)
        else:
            _serve_plainly(recipe.build())
    except BaseException as error:
        failure = describe("the event loop" if recipe and recipe.is_built else "__init__()", error)
    finally:
        try:
            _native.drop_exposures(scope.number).get()
            if recipe:
                recipe.release()
        finally:
            _native.close_mailbox()

    if failure and recipe and recipe.is_built:
        _print(failure)
    elif failure:
        # Only now, so that the spawner can use the name again at once.
        request.fail(failure)


class _Recipe:
    """What an actor is built from. It lets go of the arguments, which may be large, once they are used."""

    def __init__(self, request: _native.StartRequest, scope: _context.Scope) -> None:
        self._request = request
        self.is_built = False
        self._actor: list[object] = []
        """Empty, or the actor."""

        scope.point.sizes, path, arguments, logging, store, pickled = request.take_recipe()
        _inheritance.follow_search_path(path)
        _inheritance.follow_arguments(arguments)
        _inheritance.follow_store(store)
        self._class, self._args, self._kwargs = _pickle.loads(pickled)
        # After the imports that this has made, which set their libraries' own levels.
        _inheritance.follow_logging(logging)

        self.endpoints = {name: getattr(self._class, name) for name in endpoints_of(self._class)}

    def build(self) -> object:
        actor = self._class(*self._args, **self._kwargs)
        self._args = None
        self._kwargs = None

        self.is_built = True
        self._actor.append(actor)
        self._request.succeed()
        return actor

    def release(self) -> None:
        """Lets go of the actor. One in a reference cycle would keep its memory and its files past its end."""
        # The list and the argument are two references.
        if self._actor and sys.getrefcount(self._actor[0]) > 2:
            with _files.held():
                self._actor.clear()
                gc.collect()
        self._actor.clear()


def _is_async(method: Callable[..., object]) -> bool:
    from inspect import iscoroutinefunction, unwrap

    return iscoroutinefunction(method) or iscoroutinefunction(unwrap(method))


def _needs_no_task(method: Callable[..., object]) -> bool:
    """True if the method can't suspend. A task for it would be a third of the cost of a call."""
    from opcode import opmap

    if type(method) is not FunctionType or hasattr(method, "__wrapped__"):
        return False

    # Every await, async with and async for compiles to a SEND.
    code = method.__code__
    can_suspend = opmap["SEND"] in code.co_code[::2]
    return _is_async(method) and not can_suspend and "current_task" not in code.co_names


def _serve_plainly(actor: object) -> None:
    while True:
        delivery, _, stopping = _native.next_mail()
        if delivery is not None:
            _call(actor, delivery)
            del delivery
        elif stopping:
            return


def _call(actor: object, delivery: _native.Delivery) -> None:
    try:
        args, kwargs = delivery.arguments()
        delivery.succeed(getattr(actor, delivery.endpoint)(*args, **(kwargs or {})))
    except BaseException as error:
        _fail(delivery, error)


class _AsyncActor:
    """Runs calls on the actor's own event loop, each in a context of its own."""

    def serve(self, recipe: _Recipe) -> None:
        import asyncio

        from ._asyncio import MailSelector

        self._running: set[asyncio.Task[None]] = set()
        stop = asyncio.Event()
        selector = MailSelector(self._start, stop.set)
        self._loop = asyncio.SelectorEventLoop(selector)
        self._current_task = asyncio.current_task

        async def main() -> None:
            self._actor = recipe.build()

            # The constructor may have put something else in an endpoint's place, which must be called with a task.
            unreplaced = recipe.endpoints.keys() - getattr(self._actor, "__dict__", {}).keys()
            self._immediate = {name for name in unreplaced if _needs_no_task(recipe.endpoints[name])}

            selector.is_taking_mail = True
            # This comes once running endpoints have ended, or have had the stop timeout to do so.
            await stop.wait()

        asyncio.set_event_loop(self._loop)
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(main())
        finally:
            vars(self).clear()

    def _start(self, delivery: _native.Delivery) -> None:
        if delivery.endpoint in self._immediate:
            copy_context().run(self._call_at_once, delivery)
        else:
            self._running.add(self._loop.create_task(self._call(delivery)))

    def _call_at_once(self, delivery: _native.Delivery) -> None:
        """Runs a coroutine that can't suspend, and so ends in its first step."""
        try:
            args, kwargs = delivery.arguments()
            coroutine = getattr(self._actor, delivery.endpoint)(*args, **(kwargs or {}))
            try:
                coroutine.send(None)
            except StopIteration as end:
                result = end.value
            delivery.succeed(result)
        except BaseException as error:
            _fail(delivery, error)

    async def _call(self, delivery: _native.Delivery) -> None:
        try:
            args, kwargs = delivery.arguments()
            result = getattr(self._actor, delivery.endpoint)(*args, **(kwargs or {}))
            delivery.succeed(await result if type(result) is CoroutineType else result)
        except BaseException as error:
            _fail(delivery, error)
        finally:
            self._running.discard(self._current_task(self._loop))


def _fail(delivery: _native.Delivery, error: BaseException) -> None:
    description = describe(f"{delivery.endpoint}()", error)
    if not delivery.wants_reply:
        _print(description)
    delivery.fail(description)


def _print(description: Description) -> None:
    place, _, _, trace, _ = description
    print(f"actix_mesh: with no caller to tell, {place} raised\n{trace}", end="", file=sys.stderr)


def describe(part: str, error: BaseException) -> Description:
    """What the caller is told of an exception. Nothing that the exception does can make this fail."""
    import traceback

    from ._pickling import dumps

    # This module's own frames would tell the caller nothing.
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    trace = "".join(traceback.format_exception(type(error), error, frames))

    message = "<str() failed>"
    with contextlib.suppress(Exception):
        message = str(error)
    pickled = b""
    with contextlib.suppress(Exception):
        pickled = dumps(error)

    scope = _context.current.get()
    place = f"{part} of actor {scope.name!r} at {format_dimensions(scope.point)}"
    return _text(place), _text(type(error).__name__), _text(message), _text(trace), pickled


def _text(text: str) -> str:
    """Escapes lone surrogates, which Rust's strings can't hold."""
    return text.encode(errors="backslashreplace").decode()
