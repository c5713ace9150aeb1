"""Runs an actor's calls and hooks on its thread. This has the loop for an actor with no `async def`.

Besides calls, a server runs *chores*: functions that other threads hand it, such as `__supervise__`. They run one at a
time and in order, and they overtake the calls that are queued.

Most calls are answered by what their endpoint returns. The others are answered through a port: the endpoint is marked
`@with_port`, or the call came from `send` and names a port among its keyword arguments.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from . import _context, _marks, _native, _post
from ._raised import describe, log_untold
from ._singles import actor_on
from ._supervision import Death
from ._supervisor import Supervisor
from .errors import MeshError

if TYPE_CHECKING:
    from ._replies import Reply

HOOKS = ("__cleanup__", "__supervise__")
REPLY_TO = "$port"
"""The keyword argument that holds `send`'s port and id, and the pickled arguments, which may fail to load."""
_WAKE = "$wake"
"""The endpoint of a message that only ends a plain actor's wait for mail."""

Chore = tuple[str, Callable[[], Any]]
"""A function, and what to call it if it raises."""


def is_async(method: Callable[..., object]) -> bool:
    from inspect import iscoroutinefunction, unwrap

    return iscoroutinefunction(method) or iscoroutinefunction(unwrap(method))


class Server:
    """What the servers of plain and of async actors share."""

    def __init__(self, cls: type, endpoints: dict[str, Callable[..., object]]) -> None:
        self.endpoints = endpoints
        self.supervisor = Supervisor(self._supervise) if hasattr(cls, "__supervise__") else None
        self.is_ending = False
        """It takes no more calls, and runs no more chores."""
        self.with_port = _marks.marked(cls, list(endpoints), _marks.WITH_PORT)
        self.addresses: set[_post.Address] = set()
        """Those of the unanswered calls whose ports have been sent in messages."""

        self._actor: Any = None
        self._chores: deque[Chore] = deque()
        self._last_failures: list[Callable[[], None]] = []
        """Those of calls that raised while the actor was ending. Their callers hear only after its clean-up."""

    def serve(self, build: Callable[[], object]) -> None:
        """Builds the actor, takes its calls until it must stop, and has it clean up."""
        raise NotImplementedError

    def _wake(self) -> None:
        """Has the actor's thread look at its chores. Any thread may call it."""
        raise NotImplementedError

    def answer(self, reply: Callable[[], None]) -> None:
        """Sends a call's reply, from any thread."""
        reply()

    def call_soon(self, part: str, function: Callable[[], Any]) -> None:
        """Adds a chore, from any thread. An async actor awaits its result if that is a coroutine."""
        if not self.is_ending:
            self._chores.append((part, function))
            self._wake()

    def _supervise(self, death: Death) -> None:
        self.call_soon("__supervise__()", lambda: self._actor.__supervise__(death))

    def end(self) -> None:
        """Ends the actor without its queued calls."""
        if not self.is_ending:
            self.is_ending = True
            self._wake()

    def release(self) -> None:
        """Lets go of all that can hold the actor, since its scope keeps the server."""
        self.is_ending = True
        self._tell_last_failures()
        self._actor = None
        self._chores.clear()
        for address in self.addresses.copy():
            _post.close_address(address)
        if self.supervisor:
            self.supervisor.close()

    def _fail(self, reply: "_native.Delivery | Reply", error: BaseException) -> None:
        description = describe(f"{reply.endpoint}()", error)
        if not reply.wants_reply:
            log_untold(description)

        if self.is_ending:
            self._last_failures.append(partial(reply.fail, description))
        else:
            reply.fail(description)

    def _tell_last_failures(self) -> None:
        while self._last_failures:
            self._last_failures.pop()()

    def _reply_to(self, delivery: _native.Delivery, kwargs: dict[str, Any] | None) -> "Reply":
        from ._replies import Reply

        return Reply(self, delivery, kwargs.get(REPLY_TO) if kwargs else None)


class PlainServer(Server):
    def __init__(self, cls: type, endpoints: dict[str, Callable[..., object]]) -> None:
        super().__init__(cls, endpoints)
        self._name = _context.current.get().name or ""
        self._thread = threading.get_ident()

    def serve(self, build: Callable[[], object]) -> None:
        self._actor = build()
        self._take_calls()
        self.is_ending = True

        if hasattr(self._actor, "__cleanup__"):
            self._do(("__cleanup__()", self._actor.__cleanup__))

    def _take_calls(self) -> None:
        while not self.is_ending:
            if self._chores:
                self._do(self._chores.popleft())
                continue

            delivery, _, stopping = _native.next_mail()
            if delivery is not None:
                self._call(delivery)
                del delivery
            elif stopping:
                return

    def _call(self, delivery: _native.Delivery) -> None:
        reply: _native.Delivery | Reply = delivery
        try:
            endpoint = delivery.endpoint
            args, kwargs = delivery.arguments()
            if (kwargs and REPLY_TO in kwargs) or endpoint in self.with_port:
                reply = self._reply_to(delivery, kwargs)
                args, kwargs = reply.arguments_from(args, kwargs)

            reply.succeed(None if endpoint == _WAKE else getattr(self._actor, endpoint)(*args, **(kwargs or {})))
        except BaseException as error:
            self._fail(reply, error)

    def _do(self, chore: Chore) -> None:
        part, function = chore
        try:
            function()
        except BaseException as error:
            log_untold(describe(part, error))

    def _wake(self) -> None:
        if threading.get_ident() == self._thread:
            return

        # If the mailbox is full or is closing, the thread is about to look anyway.
        with contextlib.suppress(MeshError):
            getattr(actor_on(_native.own_proc_id(), self._name, [_WAKE]), _WAKE).broadcast()
