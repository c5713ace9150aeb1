"""Answers a call through a port."""

from __future__ import annotations

import _pickle
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from . import _native, _post
from ._native import Future, Promise
from ._ports import Port, check_accepted
from ._post import Letter
from ._raised import Description, log_untold

if TYPE_CHECKING:
    from ._server import Server


class Reply:
    """Stands in for a call's delivery, and takes what its endpoint returns or raises."""

    wants_reply = True

    def __init__(self, server: Server, delivery: _native.Delivery, sent: tuple[Port[Any], bytes] | None) -> None:
        """`sent` is the port and the pickled arguments, if the call came from `send`."""
        self.endpoint = delivery.endpoint
        self._takes_port = self.endpoint in server.with_port
        self.port: Port[Any] = sent[0] if sent else _CallerPort(server, delivery)
        self._pickled = sent[1] if sent else None

        # The call itself is over, unless its caller waits for an answer.
        if sent or not delivery.wants_reply:
            delivery.succeed(None)

    def arguments_from(self, args: tuple[Any, ...], kwargs: Any) -> tuple[tuple[Any, ...], Any]:
        """The endpoint's arguments, given the delivery's."""
        if self._pickled is not None:
            args, kwargs = _pickle.loads(self._pickled)
        return (self.port, *args) if self._takes_port else args, kwargs

    def succeed(self, result: object) -> None:
        if not self._takes_port:
            self.port.send(result)

    def fail(self, error: Description) -> None:
        if isinstance(self.port, _CallerPort) and not self.port.is_awaited():
            log_untold(error)
        self.port._send(error)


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

    def __reduce__(self) -> tuple[Any, ...]:
        with self._lock:
            if self._opened is None:
                self._opened = _post.open_address(self._take)
                self._server.addresses.add(self._opened)
            if self._delivery is None:
                self._close()
        return Port, (self._opened,)

    def __repr__(self) -> str:
        return "Port(the caller)"
