"""What users write in vLLM's init info, update info and loader settings."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args

from .. import _context
from ..store._pulls import DEFAULT_TIMEOUT

InFlight = Literal["wait", "keep", "abort"]

_T = TypeVar("_T")


@dataclass(frozen=True)
class InitInfo:
    """The feed that an engine takes its weights from."""

    name: str
    address: str | None = None
    relay: bool | None = None

    def __post_init__(self) -> None:
        _check("name", self.name, isinstance(self.name, str) and self.name != "", "the feed's name")
        _check("address", self.address, isinstance(self.address, str | None), 'text such as "node0:7000"')
        _check("relay", self.relay, isinstance(self.relay, bool | None), "true or false")

    def store_address(self) -> str:
        address = self.address or _context.attached_address()
        if address is None:
            raise ValueError(
                "the store has no address; run `python -m actix_mesh serve HOST:PORT`, and give that as the address "
                f"or in {_context.STORE_VARIABLE}"
            )
        return address


@dataclass(frozen=True)
class UpdateInfo:
    """One update of an engine."""

    version: int | None = None
    """By default, the latest."""
    overlap: bool = False
    in_flight: InFlight = "wait"
    timeout: float = DEFAULT_TIMEOUT
    feed: Mapping[str, Any] | None = None
    """An init info. Without it, the version is that of whichever feed the engine was last given."""

    def __post_init__(self) -> None:
        is_version = self.version is None or (type(self.version) is int and 0 <= self.version < 1 << 63)
        is_timeout = type(self.timeout) in (int, float) and 0 < self.timeout < math.inf

        _check("version", self.version, is_version, "a whole number, or left out for the latest")
        _check("overlap", self.overlap, isinstance(self.overlap, bool), "true or false")
        _check("in_flight", self.in_flight, self.in_flight in get_args(InFlight), '"wait", "keep" or "abort"')
        _check("timeout", self.timeout, is_timeout, "a number of seconds above 0")


@dataclass(frozen=True)
class LoaderInfo(InitInfo):
    """The feed that an engine starts from."""

    version: int | None = None
    timeout: float = DEFAULT_TIMEOUT

    def split(self) -> tuple[InitInfo, UpdateInfo]:
        return InitInfo(self.name, self.address, self.relay), UpdateInfo(self.version, timeout=self.timeout)


def parse(kind: type[_T], given: Any, what: str) -> _T:
    """`what` is the name by which users know these settings."""
    fields = dataclasses.fields(kind)  # type: ignore[arg-type]
    known = [field.name for field in fields]

    if not isinstance(given, Mapping):
        raise ValueError(f"{what} is one object for all workers, with keys from {known}, not {given!r}")
    if unknown := [key for key in given if key not in known]:
        raise ValueError(f"{what} has no key {unknown[0]!r}; its keys are {known}")
    for field in fields:
        if field.default is dataclasses.MISSING and field.name not in given:
            raise ValueError(f'{what} needs "{field.name}", as in {{"address": "node0:7000", "name": "policy"}}')

    return kind(**given)


def _check(key: str, value: object, is_valid: bool, expected: str) -> None:
    if not is_valid:
        raise ValueError(f"{key} is {expected}, not {value!r}")
