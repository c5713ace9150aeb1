"""Monarch's channels. A value travels with the rank of the actor whose answer it is, or else with None."""

from __future__ import annotations

from typing import Any, Generic, TypeVar

from .. import _ports
from ._errors import Forwarded
from ._future import Future

R = TypeVar("R")


class Port(Generic[R]):
    """Sends values in order to a `PortReceiver`, or answers a call. It can be sent in messages."""

    return_undeliverable = True
    """It has no effect: a value whose receiver is gone never fails its sender."""

    def __init__(self, inner: _ports.Port[Any], rank: int | None = None, once: bool = False) -> None:
        self._inner = inner
        self._rank = rank
        self._once = once
        self._is_used = False

    def send(self, obj: R) -> None:
        self._use()
        self._inner.send((self._rank, obj))

    def exception(self, obj: Exception) -> None:
        """Has the receiver raise `obj`."""
        self._use()
        self._inner.fail(Forwarded(obj))

    def _use(self) -> None:
        if self._once and self._is_used:
            raise RuntimeError("this port was opened with once=True, and has been used")
        self._is_used = True


class CallerPort(Port[R]):
    """The explicit response port of a call that is waited for."""

    def send(self, obj: R) -> None:
        self._inner.send(obj)


class DroppingPort(Port[R]):
    """The explicit response port of a broadcast. An exception that nobody would hear of is raised instead."""

    def __init__(self) -> None:
        pass

    def send(self, obj: R) -> None:
        pass

    def exception(self, obj: Exception) -> None:
        raise obj


class PortReceiver(Generic[R]):
    def __init__(self, inner: _ports.PortReceiver[Any], once: bool) -> None:
        self._inner = inner
        self._once = once
        self._is_used = False

    def recv(self) -> Future[R]:
        if self._once and self._is_used:
            raise ValueError("this port was opened with once=True, and has been used")
        self._is_used = True
        return Future(self._inner.recv()._then(self._value_of))

    def ranked(self) -> RankedPortReceiver[R]:
        return RankedPortReceiver(self._inner, self._once)

    def _value_of(self, pair: tuple[int | None, Any]) -> Any:
        return pair[1]


class RankedPortReceiver(PortReceiver[tuple[int, R]]):
    """Gives each answer to `send` with the rank that it came from."""

    def _value_of(self, pair: tuple[int | None, Any]) -> Any:
        if pair[0] is None:
            raise ValueError("a ranked receiver got a value without a rank; only the answers to send() have one")
        return pair


class Channel(Generic[R]):
    @staticmethod
    def open(once: bool = False) -> tuple[Port[R], PortReceiver[R]]:
        port, receiver = _ports.channel()
        return Port(port, once=once), PortReceiver(receiver, once)

    @staticmethod
    def open_ranked(once: bool = False) -> tuple[Port[R], RankedPortReceiver[R]]:
        port, receiver = _ports.channel()
        return Port(port, once=once), RankedPortReceiver(receiver, once)
