"""Runs the calls of an actor that has an `async def`, on an event loop whose selector takes the mail.

Each call has a context of its own. While one that is marked `@one_at_a_time` runs, the selector takes no mail, so later
calls wait in the bounded mailbox, as they do behind a plain `def`.
"""

import asyncio
import contextlib
from collections.abc import Callable
from contextvars import copy_context
from opcode import opmap
from types import CoroutineType, FunctionType
from typing import TYPE_CHECKING

from . import _marks, _native
from ._asyncio import MailSelector, cancel_all, run_and_close
from ._raised import describe, log_untold
from ._server import REPLY_TO, Chore, Server, is_async

if TYPE_CHECKING:
    from ._replies import Reply

_SUSPEND = opmap.get("SEND") or opmap["YIELD_FROM"]
"""Every await, async with and async for compiles to this instruction. Python 3.11 renamed it."""


def _needs_no_task(method: Callable[..., object]) -> bool:
    """True if the method can't suspend. A task for it would be a third of the cost of a call."""
    if type(method) is not FunctionType or hasattr(method, "__wrapped__"):
        return False

    code = method.__code__
    return is_async(method) and _SUSPEND not in code.co_code[::2] and "current_task" not in code.co_names


class AsyncServer(Server):
    def __init__(self, cls: type, endpoints: dict[str, Callable[..., object]]) -> None:
        super().__init__(cls, endpoints)
        self._alone = _marks.marked(cls, list(endpoints), _marks.ALONE)
        self._immediate: set[str] = set()
        self._running: set[asyncio.Task[None]] = set()

        self._has_chores = asyncio.Event()
        self._must_stop = asyncio.Event()
        self._selector = MailSelector(self._start, self.end)
        self._loop = asyncio.SelectorEventLoop(self._selector)

    def serve(self, build: Callable[[], object]) -> None:
        run_and_close(self._loop, self._main(build))

    async def _main(self, build: Callable[[], object]) -> None:
        self._actor = build()

        # The constructor may have put something else in an endpoint's place, which must be called with a task.
        unreplaced = self.endpoints.keys() - getattr(self._actor, "__dict__", {}).keys()
        self._immediate = {name for name in unreplaced if _needs_no_task(self.endpoints[name])}

        # Chores that are there already start before the first call.
        chores = self._loop.create_task(self._do_chores())
        if self._chores:
            await asyncio.sleep(0)
        self._selector.is_taking_mail = not self.is_ending

        # A stop comes once running endpoints have ended, or have had the stop timeout to do so.
        await self._must_stop.wait()
        if hasattr(self._actor, "__cleanup__"):
            await cancel_all([chores, *self._running])
            await self._do(("__cleanup__()", self._actor.__cleanup__))
        self._tell_last_failures()

    def _start(self, delivery: _native.Delivery) -> None:
        endpoint = delivery.endpoint
        if endpoint in self._immediate:
            copy_context().run(self._call_at_once, delivery, endpoint)
            return

        task = self._loop.create_task(self._call(delivery, endpoint))
        self._running.add(task)
        if endpoint in self._alone:
            self.leave_mail()
            task.add_done_callback(self.take_mail_again)

    def leave_mail(self) -> None:
        """Later calls wait in the mailbox. A call's first step is in time to say so."""
        self._selector.is_taking_mail = False

    def take_mail_again(self, _: object = None) -> None:
        self._selector.is_taking_mail = not self.is_ending

    def _call_at_once(self, delivery: _native.Delivery, endpoint: str) -> None:
        """Runs a coroutine that can't suspend, and so ends in its first step."""
        reply: _native.Delivery | Reply = delivery
        try:
            args, kwargs = delivery.arguments()
            if (kwargs and REPLY_TO in kwargs) or endpoint in self.with_port:
                reply = self._reply_to(delivery, kwargs)
                args, kwargs = reply.arguments_from(args, kwargs)

            coroutine = getattr(self._actor, endpoint)(*args, **(kwargs or {}))
            try:
                coroutine.send(None)
            except StopIteration as end:
                result = end.value
            reply.succeed(result)
        except BaseException as error:
            self._fail(reply, error)

    async def _call(self, delivery: _native.Delivery, endpoint: str) -> None:
        reply: _native.Delivery | Reply = delivery
        try:
            args, kwargs = delivery.arguments()
            if (kwargs and REPLY_TO in kwargs) or endpoint in self.with_port:
                reply = self._reply_to(delivery, kwargs)
                args, kwargs = reply.arguments_from(args, kwargs)

            result = getattr(self._actor, endpoint)(*args, **(kwargs or {}))
            reply.succeed(await result if type(result) is CoroutineType else result)
        except BaseException as error:
            self._fail(reply, error)
        finally:
            self._running.discard(asyncio.current_task(self._loop))

    async def _do_chores(self) -> None:
        while not self.is_ending:
            if self._chores:
                await self._do(self._chores.popleft())
            else:
                self._has_chores.clear()
                await self._has_chores.wait()

    async def _do(self, chore: Chore) -> None:
        part, function = chore
        try:
            result = function()
            if type(result) is CoroutineType:
                await result
        except BaseException as error:
            was_cut_short = self.is_ending and isinstance(error, asyncio.CancelledError)
            if not was_cut_short:
                log_untold(describe(part, error))

    def end(self) -> None:
        self._selector.is_taking_mail = False
        super().end()

    def answer(self, reply: Callable[[], None]) -> None:
        """A reply leaves from the actor's thread, which may not be looking at its mailbox."""
        if asyncio._get_running_loop() is self._loop:
            reply()
        else:
            self._soon(reply)

    def _wake(self) -> None:
        self._soon(self._must_stop.set if self.is_ending else self._has_chores.set)

    def _soon(self, function: Callable[[], None]) -> None:
        # The loop is closed once the actor has ended.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(function)

    def release(self) -> None:
        super().release()
        self._running.clear()
