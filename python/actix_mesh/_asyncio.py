"""Where the package meets asyncio. It is imported only once something is awaited, or an actor is async."""

import asyncio
import selectors
import weakref
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from . import _native

_wakers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Any] = weakref.WeakKeyDictionary()
"""For each loop, what lets Rust's threads wake its tasks."""


def waiter(new_waker: Callable[[], Any]) -> tuple[Any, asyncio.Future[None]]:
    """The running loop's waker, and a future that is ready to be yielded to the current task."""
    loop = asyncio.get_running_loop()
    waker = _wakers.get(loop)
    if waker is None:
        _forget_closed_loops()
        waker = new_waker()
        _wakers[loop] = waker
        loop.add_reader(waker.fileno(), waker)

    # A task accepts only a future that is marked as `await future` would mark it.
    future: asyncio.Future[None] = loop.create_future()
    future._asyncio_future_blocking = True
    return waker, future


def _forget_closed_loops() -> None:
    """A waker that was woken after its loop had closed holds that loop, so the weak key alone doesn't free it."""
    for reference in _wakers.keyrefs():
        loop = reference()
        if loop is not None and loop.is_closed():
            _wakers.pop(loop, None)


class MailSelector(selectors.EpollSelector):
    """Lets an actor's event loop wait for mail along with its sockets and timers."""

    def __init__(self, on_mail: Callable[[_native.Delivery], object], on_stop: Callable[[], object]) -> None:
        super().__init__()
        self._on_mail = on_mail
        self._on_stop = on_stop
        self._epoll = self.fileno()
        self.is_taking_mail = False
        """False while the actor is being built, while a call that runs alone has it, and once it must stop."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if not self.is_taking_mail:
            return super().select(timeout)

        delivery, check_io, stopping = _native.next_mail(self._epoll, timeout)
        if delivery is not None:
            self._on_mail(delivery)
        elif stopping:
            self.is_taking_mail = False
            self._on_stop()

        return super().select(0) if check_io else []


def run_and_close(loop: asyncio.AbstractEventLoop, main: Coroutine[Any, Any, None]) -> None:
    """`asyncio.run` on a given loop. Python 3.10 has no `asyncio.Runner`."""
    asyncio.set_event_loop(loop)
    try:
        loop.run_until_complete(main)
    finally:
        try:
            loop.run_until_complete(cancel_all(asyncio.all_tasks(loop)))
            loop.run_until_complete(loop.shutdown_asyncgens())
            loop.run_until_complete(loop.shutdown_default_executor())
        finally:
            loop.close()


async def cancel_all(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Waits for their ends. asyncio itself logs one that fails."""
    cancelled = [task for task in list(tasks) if task.cancel()]
    if cancelled:
        await asyncio.wait(cancelled)
