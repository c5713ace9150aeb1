"""Answers a call through a port."""

from __future__ import annotations

import _pickle
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from . import _context, _errands, _native, _post
from ._native import Future, Promise
from ._ports import Port, check_accepted
from ._post import Address, Key, Letter
from ._raised import Description, log_untold
from ._shape import format_place
from .errors import DeliveryError, MeshError, PortClosedError

if TYPE_CHECKING:
    from ._server import Server


class Reply:
    """Stands in for a call's delivery, and takes what its endpoint returns or raises."""

    wants_reply = True

    def __init__(self, server: Server, delivery: _native.Delivery, sent: tuple[Address, bytes, bytes] | None) -> None:
        """`sent` is the port's address, an id and the pickled arguments, if the call came from `send`."""
        self.endpoint = delivery.endpoint
        self._takes_port = self.endpoint in server.with_port
        self.port = _SenderPort(server, delivery, *sent[:2]) if sent else _CallerPort(server, delivery)
        self._pickled = sent[2] if sent else None

        # The call itself is over, unless its caller waits for an answer.
        if not delivery.wants_reply:
            delivery.succeed(None)

    def arguments_from(self, args: tuple[Any, ...], kwargs: Any) -> tuple[tuple[Any, ...], Any]:
        """The endpoint's arguments, given the delivery's."""
        if self._pickled is not None:
            args, kwargs = _pickle.loads(self._pickled)
        return (self.port, *args) if self._takes_port else args, kwargs

    def succeed(self, result: object) -> None:
        from ._pickling import dumps  # cloudpickle is slow to import.

        self.port.conclude(None if self._takes_port else dumps(result))

    def fail(self, error: Description) -> None:
        if isinstance(self.port, _CallerPort) and not self.port.is_awaited():
            log_untold(error)
        self.port.conclude(error)


class _SenderPort(Port[Any]):
    """The port that `send` named. The sender tells it if the call is lost, so the call lasts while an answer is due.

    That is until the endpoint has ended, the port has been used, passed on or dropped, and what it sent has arrived.
    """

    def __init__(self, server: Server, delivery: _native.Delivery, address: Address, send: bytes) -> None:
        super().__init__(address)
        self._server = server
        self._delivery: _native.Delivery | None = delivery
        self._endpoint = delivery.endpoint
        self._scope = _context.current.get()
        self._key = send, self._scope.point.rank
        self._has_ended = False
        self._is_used = False
        self._is_closing = False

    def conclude(self, letter: Letter | None) -> None:
        """The endpoint has ended, with this result or exception unless it answers by itself."""
        if letter is not None:
            self._send(letter, self._key)
        self._has_ended = True
        if self._is_used:
            self._end_call()

    def _send(self, letter: Letter, key: Key | None = None) -> Future[None]:
        sending = _post.post(self._address, letter, key)._then(check_accepted)
        try:
            # A letter that is too large is refused at once.
            if sending.done():
                sending.get()
        except PortClosedError:
            pass
        except DeliveryError as refusal:
            _post.post(self._address, _post.raising(self._lost(refusal)), key)

        self._note_use()
        return sending

    def _lost(self, refusal: DeliveryError) -> DeliveryError:
        name, point = self._scope.name, self._scope.point
        cause = str(refusal).partition("not delivered: ")[2] or refusal
        error = DeliveryError(f"{self._endpoint}() of actor {name!r} at {format_place(point)} lost its answer: {cause}")
        error.actor, error.rank = name, point.rank
        return error

    def _share(self) -> Address:
        self._note_use()
        return self._address

    def _note_use(self) -> None:
        self._is_used = True
        if self._has_ended:
            self._end_call()

    def _end_call(self) -> None:
        if not self._is_closing:
            self._is_closing = True
            _errands.run(partial(self._reply_after, _post.close_key(self._address, self._key)))

    async def _reply_after(self, arrival: Future[None]) -> None:
        """The reply takes another link than the letters, and would otherwise overtake them."""
        try:
            await arrival
        except MeshError:
            # A dropped delivery fails its call, so the sender reports the loss.
            self._delivery = None

        delivery, self._delivery = self._delivery, None
        if delivery is not None:
            self._server.answer(partial(delivery.succeed, None))

    def __del__(self) -> None:
        # An endpoint may choose to give no answer. This may run within the collector, so the actor's thread replies.
        if self._delivery is not None and self._has_ended and not self._is_closing:
            self._server.call_soon(f"{self._endpoint}()", partial(self._delivery.succeed, None))


class _Pickled:
    """Arrives as the value that these bytes are the pickle of."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    def __reduce__(self) -> tuple[Any, ...]:
        return _pickle.loads, (self._pickled,)


class _CallerPort(Port[Any]):
    """Takes the one answer to a call. It has an address only once it has been sent in a message.

    If it is dropped before then, so is the delivery, and the call fails.
    """

    def __init__(self, server: Server, delivery: _native.Delivery) -> None:
        self._server = server
        self._delivery: _native.Delivery | None = delivery
        self._opened: _post.Address | None = None
        self._lock = threading.Lock()

    def is_awaited(self) -> bool:
        delivery = self._delivery
        return delivery is not None and delivery.wants_reply

    def conclude(self, letter: Letter | None) -> None:
        if letter is not None:
            self.answer(letter)

    def answer(self, letter: Letter) -> bool:
        with self._lock:
            delivery, self._delivery = self._delivery, None
        self._close()
        if delivery is None:
            return False

        if isinstance(letter, bytes):
            self._server.answer(partial(delivery.succeed, _Pickled(letter)))
        else:
            self._server.answer(partial(delivery.fail, letter))
        return True

    def _close(self) -> None:
        if self._opened:
            _post.close_address(self._opened)
            self._server.addresses.discard(self._opened)

    def _send(self, letter: Letter) -> Future[None]:
        promise = Promise()
        promise.succeed(self.answer(letter))
        accepted: Future[bool] = Future(promise)
        return accepted._then(check_accepted)

    def _take(self, letter: Letter, tell: Callable[[bool], object]) -> None:
        tell(self.answer(letter))

    def _share(self) -> Address:
        with self._lock:
            if self._opened is None:
                self._opened = _post.open_address(self._take)
                self._server.addresses.add(self._opened)
            if self._delivery is None:
                self._close()
        return self._opened

    def __repr__(self) -> str:
        return "Port(the caller)"
