"""Runs one actor on its thread, from its constructor to its clean-up."""

import _pickle
import contextlib
import sys
import threading
from types import CoroutineType
from typing import Any

from . import _context, _exit, _native
from ._meshes import endpoints_of
from ._shape import Point, spell

STOP_GRACE = 5.0
"""Seconds that running async endpoints get to finish when their actor is stopped."""

Description = tuple[str, str, str, str, bytes]


def start(order: _native.Order) -> None:
    thread = threading.Thread(target=_run, args=(order,), name=f"actor {order.name}", daemon=True)
    thread.start()
    _exit.actor_threads.add(thread)


def _run(order: _native.Order) -> None:
    if not order.open_mailbox():
        return
    scope = _context.Scope(order.name, Point({"ranks": order.rank + 1}, order.rank))
    _context.current.set(scope)
    failure = None
    try:
        scope.point.sizes, path, pickled = order.recipe()
        sys.path.extend(entry for entry in path if entry not in sys.path)
        _serve(order, *_pickle.loads(pickled))
    except BaseException as error:
        failure = describe("__init__", error)
    finally:
        try:
            _native.drop_exposures(scope.number).get()
        finally:
            _native.close_mailbox()
    # Only now, so that the spawner can use the name again at once.
    if failure:
        order.fail(failure)


def _serve(order: _native.Order, cls: type, args: Any, kwargs: Any) -> None:
    from inspect import iscoroutinefunction, unwrap

    methods = [getattr(cls, name) for name in endpoints_of(cls)]
    if any(iscoroutinefunction(method) or iscoroutinefunction(unwrap(method)) for method in methods):
        return _AsyncActor().serve(order, cls, args, kwargs)
    actor = cls(*args, **kwargs)
    order.succeed()
    del args, kwargs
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
    """Runs each call as a task of the actor's own event loop."""

    def serve(self, order: _native.Order, cls: type, args: Any, kwargs: Any) -> None:
        import asyncio

        from ._asyncio import MailSelector

        self._running: set[asyncio.Task[None]] = set()
        stop = asyncio.Event()
        selector = MailSelector(self._start, stop.set)
        self._loop = asyncio.SelectorEventLoop(selector)
        self._current_task = asyncio.current_task

        async def main() -> None:
            self._actor = cls(*args, **kwargs)
            order.succeed()
            selector.taking_mail = True
            await stop.wait()
            if self._running:
                await asyncio.wait(self._running, timeout=STOP_GRACE)

        asyncio.set_event_loop(self._loop)
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(main())
        finally:
            vars(self).clear()

    def _start(self, delivery: _native.Delivery) -> None:
        self._running.add(self._loop.create_task(self._call(delivery)))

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
    description = place, _, _, trace, _ = describe(delivery.endpoint, error)
    if not delivery.wants_reply:
        print(f"actix_mesh: in a broadcast, {place} raised\n{trace}", end="", file=sys.stderr)
    delivery.fail(description)


def describe(method: str, error: BaseException) -> Description:
    """What the caller is told of an exception. Nothing that the exception does can make this fail."""
    import traceback

    from ._pickling import dumps

    scope = _context.current.get()
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    trace = "".join(traceback.format_exception(type(error), error, frames))
    message, pickled = "<str() failed>", b""
    with contextlib.suppress(Exception):
        message = str(error)
    with contextlib.suppress(Exception):
        pickled = dumps(error)
    place = f"{method}() of actor {scope.name!r} at {spell(scope.point)}"
    return _text(place), _text(type(error).__name__), _text(message), _text(trace), pickled


def _text(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
