"""Where the package meets asyncio. It is imported only once something is awaited, or an actor is async."""

import asyncio
import selectors
import weakref
from collections.abc import Callable
from typing import Any

from . import _native

_doorbells: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Any] = weakref.WeakKeyDictionary()


def waiter(new_doorbell: Callable[[], Any]) -> tuple[Any, asyncio.Future[None]]:
    """The running loop's doorbell, and a future that is ready to be yielded to the current task."""
    loop = asyncio.get_running_loop()
    doorbell = _doorbells.get(loop)
    if doorbell is None:
        # A doorbell that was rung too late holds its closed loop.
        for known in [known() for known in _doorbells.keyrefs()]:
            if known is not None and known.is_closed():
                _doorbells.pop(known, None)
        doorbell = _doorbells[loop] = new_doorbell()
        loop.add_reader(doorbell.fileno(), doorbell)
    future: asyncio.Future[None] = loop.create_future()
    future._asyncio_future_blocking = True
    return doorbell, future


class MailSelector(selectors.EpollSelector):
    """Lets an actor's event loop wait for mail along with its sockets and timers."""

    def __init__(self, on_mail: Callable[[_native.Delivery], object], on_stop: Callable[[], object]) -> None:
        super().__init__()
        self._on_mail, self._on_stop = on_mail, on_stop
        self._epoll = self.fileno()
        self.taking_mail = False

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if not self.taking_mail:
            return super().select(timeout)
        delivery, io_turn, stopping = _native.next_mail(self._epoll, timeout)
        if delivery is not None:
            self._on_mail(delivery)
        elif stopping:
            self.taking_mail = False
            self._on_stop()
        return super().select(0) if io_turn else []
