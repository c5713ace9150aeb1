"""Ranks find each other, and agree on a secret, through torch's store.

Anybody who can reach that store can read it. So each rank puts a public key there, and rank 0 a secret sealed for each.
"""

import json
import multiprocessing
import os
import secrets
import socket
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from .. import _native
from ..errors import GroupDeadlineError, GroupError

_FAILED = "!"


class _Introduction(NamedTuple):
    host: str
    address: str
    """Its address on the way to the store, if that is not loopback."""
    public_key: str
    """Empty if it has a secret of the user's."""


def join(store: dist.Store, rank: int, size: int, timeout: timedelta) -> _native.Group:
    # A store outlives its groups, and torch uses a group's name again after destroy_process_group or a restart.
    attempt = f"actix_mesh/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{size}"
    number = (store.add(attempt, 1) - 1) // size
    name = f"{attempt}/{number}"

    def wait_for(keys: dict[int, str]) -> list[str]:
        try:
            store.wait(list(keys.values()), timeout)
        except RuntimeError as error:
            missing = [other for other, key in keys.items() if not store.check([key])]
            _use_up(store, attempt, (number + 1) * size, size)
            reason = f"ranks {missing} did not join within {timeout}; see their output, or raise the timeout"
            raise GroupDeadlineError(reason) from error
        return [store.get(key).decode() for key in keys.values()]

    def from_all(topic: str, ours: str) -> list[str]:
        store.set(f"{name}/{topic}/{rank}", ours)
        return wait_for({other: f"{name}/{topic}/{other}" for other in range(size)})

    def agree_on_secret() -> str:
        if len({bool(other.public_key) for other in everyone}) > 1:
            raise GroupError("ACTIX_MESH_SECRET is set on only some ranks; set it alike on all, or on none")
        if own_secret:
            return own_secret
        if rank != 0:
            (sealed,) = wait_for({0: f"{name}/sealed/{rank}"})
            return keys.open(bytes.fromhex(sealed))
        secret = secrets.token_hex(32)
        for other in range(1, size):
            store.set(f"{name}/sealed/{other}", _native.seal(secret, bytes.fromhex(everyone[other].public_key)).hex())
        return secret

    own_secret = _setting("ACTIX_MESH_SECRET")
    keys = _native.KeyPair()
    ours = _Introduction(_host(), _address_towards(_host_of(store)), "" if own_secret else keys.public.hex())
    everyone = [_Introduction(*json.loads(text)) for text in from_all("host", json.dumps(ours))]
    try:
        bind = _setting("ACTIX_MESH_BIND") or _address_to_bind(ours, everyone)
        parent = multiprocessing.parent_process()
        candidate = _native.Candidate(bind, agree_on_secret(), parent.pid if parent else None)
    except Exception as error:
        store.set(f"{name}/proc/{rank}", f"{_FAILED}rank {rank} can't join: {error}")
        raise
    ids = from_all("proc", candidate.id())
    for failure in (text for text in ids if text.startswith(_FAILED)):
        raise GroupError(failure.removeprefix(_FAILED))
    return candidate.join(ids, name, timeout.total_seconds()).get()


def _use_up(store: dist.Store, counter: str, end: int, size: int) -> None:
    """Takes the seats that are left in a failed attempt, so that all ranks of the next try draw the same name."""
    for _ in range(size):  # Each race that is lost here takes a seat too.
        if (drawn := store.add(counter, 0)) >= end:
            return
        store.compare_set(counter, str(drawn), str(end))


def _setting(name: str) -> str:
    return os.environ.get(name, "").strip()


def _host() -> str:
    """The same for exactly those processes that share a loopback interface."""
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{os.stat('/proc/self/ns/net').st_ino}"


def _address_to_bind(ours: _Introduction, everyone: list[_Introduction]) -> str:
    elsewhere = [other for other in everyone if other.host != ours.host]
    if not elsewhere:
        return "127.0.0.1"
    # On the store's own host its name may resolve to loopback, and then the way to another rank tells.
    other = next((other.address for other in elsewhere if other.address), "")
    # Given a wildcard, the mesh announces the address on the default route.
    return ours.address or _address_towards(other) or "0.0.0.0"


def _host_of(store: dist.Store) -> str:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return str(store.host) if isinstance(store, dist.TCPStore) else _setting("MASTER_ADDR")


def _address_towards(host: str) -> str:
    """This host's address on the way to another. It is empty if that is loopback, or unknown."""
    try:
        for family, kind, _, _, address in sorted(socket.getaddrinfo(host or None, 1, type=socket.SOCK_DGRAM)):
            with socket.socket(family, kind) as probe:
                probe.connect(address)  # It only looks up the route: nothing is sent.
                ours: str = probe.getsockname()[0]
            if not ours.startswith("127.") and ours != "::1":
                return ours
    except OSError:
        pass
    return ""
