"""The ranks of a new group agree, through torch's store, on the proc that each of them runs it on.

A proc has one secret and one address, both settled at its start, and its peers must hold that secret and reach that
address. So the ranks try three things, and take the first that works for all:

1. Procs that are running already, and hold the same secret. Nearly every subgroup ends here, and costs no proc.
2. A secret that each rank can get by itself: the user's, or else the one of this host. A rank that has no proc with
   it starts one. That is also the proc of its later actors and store, if it listens where theirs would.
3. A new proc on every rank, which only groups use.

Invariants:

- Every rank takes the same steps, since each decision follows from what all of them have published.
- A running proc is never changed: it listens nowhere new, and its secret is handed to nobody.
"""

import json
import multiprocessing
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from .. import _native
from ..errors import GroupError
from . import _addresses, _secrets
from ._addresses import setting
from ._exchange import Exchange

_FAILED = "!"
"""Published in place of a proc's id, and followed by the reason."""
_LOOPBACK = ("127.0.0.1", "::1", "localhost")


class _Offer(NamedTuple):
    """A proc that a rank has running."""

    id: str
    secret_id: str
    is_loopback: bool


class _Introduction(NamedTuple):
    """What each rank publishes first."""

    host: str
    address: str
    """Its address on the way to the store, if that is not loopback."""
    has_chosen_address: bool
    """The user has set its address, and so knows best whether other hosts reach it."""
    has_user_secret: bool
    public_key: str
    offers: list[_Offer]

    @classmethod
    def parse(cls, text: str) -> "_Introduction":
        parsed = cls(*json.loads(text))
        return parsed._replace(offers=[_Offer(*offer) for offer in parsed.offers])


class _Choice(NamedTuple):
    proc: _native.GroupProc
    """This rank's."""
    ids: list[str]
    """Every rank's, in rank order."""


def join(store: dist.Store, rank: int, size: int, timeout: timedelta, count: int) -> list[_native.Group]:
    """Gives so many native groups of the same ranks."""
    rendezvous = _Rendezvous(Exchange(store, rank, size, timeout))
    choice = rendezvous.on_running_procs() or rendezvous.on_standing_secret() or rendezvous.on_new_procs()

    names = [f"{rendezvous.name}/{number}" for number in range(count)]
    joins = [choice.proc.join(choice.ids, name, timeout.total_seconds(), _parent_pid()) for name in names]
    return [joining.get() for joining in joins]


class _Rendezvous:
    """Making one introduces the ranks to each other. Its three public methods are the three steps."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._keys = _native.KeyPair()
        self._user_secret = _secrets.of_user()
        self._running = {proc.id: proc for proc in _native.GroupProc.running()}
        self._rejected: set[str] = set()
        """The ids of the secrets whose procs turned out not to reach each other."""

        self._ours = _Introduction(
            host=_addresses.host_id(),
            address=_addresses.towards_store(exchange.store),
            has_chosen_address=bool(setting("ACTIX_MESH_BIND") or setting("ACTIX_MESH_ANNOUNCE")),
            has_user_secret=self._user_secret is not None,
            public_key=self._keys.public.hex(),
            offers=[_Offer(proc.id, proc.secret_id, proc.is_loopback) for proc in self._running.values()],
        )
        self._everyone = [_Introduction.parse(text) for text in exchange.all_gather("host", json.dumps(self._ours))]
        self._elsewhere = [other for other in self._everyone if other.host != self._ours.host]

        if any(other.has_user_secret != self._ours.has_user_secret for other in self._everyone):
            raise GroupError("ACTIX_MESH_SECRET is set on only some ranks; set it alike on all, or on none")

        # Groups on one proc need different names, and torch's prefix for the store is not visible from here.
        self.name = f"{exchange.name}/{self._everyone[0].public_key[:16]}"

    def on_running_procs(self) -> _Choice | None:
        usable = [self._usable_procs(rank) for rank in self._everyone]

        for secret_id in usable[0]:
            if all(secret_id in procs for procs in usable):
                ids = [procs[secret_id] for procs in usable]
                choice = _Choice(self._running[ids[self._exchange.rank]], ids)
                if self._all_reach_each_other(choice):
                    return choice
        return None

    def on_standing_secret(self) -> _Choice | None:
        secret = self._user_secret or (None if self._elsewhere else _secrets.OF_HOST)
        if secret is None or secret.id in self._rejected:
            return None

        def find_or_start() -> _native.GroupProc:
            if running := self._usable_procs(self._ours).get(secret.id):
                return self._running[running]
            return self._start(secret, may_be_own=self._listens_as_own_proc_would())

        choice = self._gather_procs("standing", find_or_start)
        return choice if self._all_reach_each_other(choice) else None

    def on_new_procs(self) -> _Choice:
        """There is no probe here. If these procs can't reach each other either, the join itself says why."""

        def start() -> _native.GroupProc:
            if self._user_secret:
                text = self._user_secret.text
            else:
                public_keys = [other.public_key for other in self._everyone]
                text = _secrets.from_rank_zero(self._exchange, self._keys, public_keys)
            # Even the user's secret gets a new id, which tells these procs from those that were rejected.
            return self._start(_secrets.Secret(text, self.name), may_be_own=False)

        return self._gather_procs("new", start)

    def _usable_procs(self, rank: _Introduction) -> dict[str, str]:
        """For each secret's id, the id of the rank's first proc that has it, and that the other hosts can dial."""
        usable: dict[str, str] = {}
        for offer in rank.offers:
            if not self._elsewhere or not offer.is_loopback or rank.has_chosen_address:
                usable.setdefault(offer.secret_id, offer.id)
        return usable

    def _all_reach_each_other(self, choice: _Choice) -> bool:
        """A vote. The same secret id doesn't prove the same secret, and a proc may have taken another for dead."""
        secret_id = choice.proc.secret_id
        rank = self._exchange.rank

        # Ranks that are threads of one process offer the same proc, but a proc has only one rank in a group.
        if len(set(choice.ids)) < len(choice.ids):
            self._rejected.add(secret_id)
            return False

        # Each rank begins with the one after it, so that they don't all dial rank 0 at once.
        reaches_all = choice.proc.reaches(choice.ids[rank + 1 :] + choice.ids[:rank]).get()
        votes = self._exchange.all_gather(f"reaches/{secret_id}", "yes" if reaches_all else "no")

        if "no" in votes:
            self._rejected.add(secret_id)
            return False
        return True

    def _gather_procs(self, topic: str, get_ours: Callable[[], _native.GroupProc]) -> _Choice:
        """If one rank gets no proc, as with a bad setting, all raise."""
        try:
            proc = get_ours()
        except Exception as error:
            self._exchange.publish(topic, f"{_FAILED}rank {self._exchange.rank} can't join: {error}")
            raise

        ids = self._exchange.all_gather(topic, proc.id)
        for text in ids:
            if text.startswith(_FAILED):
                raise GroupError(text.removeprefix(_FAILED))
        return _Choice(proc, ids)

    def _start(self, secret: _secrets.Secret, may_be_own: bool) -> _native.GroupProc:
        return _native.GroupProc.start(self._address_to_bind(), secret.text, secret.id, _parent_pid(), may_be_own)

    def _listens_as_own_proc_would(self) -> bool:
        """A proc for actors listens on loopback, unless the user has given it both an address and a secret."""
        if self._user_secret and setting("ACTIX_MESH_BIND"):
            return True
        return self._address_to_bind() in _LOOPBACK

    def _address_to_bind(self) -> str:
        if chosen := setting("ACTIX_MESH_BIND"):
            return chosen
        if not self._elsewhere:
            return "127.0.0.1"
        if self._ours.address:
            return self._ours.address

        # On the store's own host its name may resolve to loopback, and then the way to another rank tells.
        other = next((other.address for other in self._elsewhere if other.address), "")
        # Given a wildcard, the mesh announces the address on the default route.
        return _addresses.towards(other) or "0.0.0.0"


def _parent_pid() -> int | None:
    """The process that started the ranks, if `multiprocessing` did."""
    parent = multiprocessing.parent_process()
    return parent.pid if parent else None
