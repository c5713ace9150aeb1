"""Ranks find each other, and agree on a secret, through torch's store."""

import multiprocessing
import os
import secrets
import socket
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from .. import _native
from ..errors import GroupDeadlineError, GroupError

_FAILED = "!"


def join(store: dist.Store, rank: int, size: int, timeout: timedelta) -> _native.Group:
    # A store outlives its groups, and torch uses a group's name again after destroy_process_group or a restart.
    attempt = f"actix_mesh/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{size}"
    number = (store.add(attempt, 1) - 1) // size
    name = f"{attempt}/{number}"

    def from_all(topic: str, ours: str) -> list[str]:
        keys = [f"{name}/{topic}/{other}" for other in range(size)]
        store.set(keys[rank], ours)
        try:
            store.wait(keys, timeout)
        except RuntimeError as error:
            missing = [other for other, key in enumerate(keys) if not store.check([key])]
            _use_up(store, attempt, (number + 1) * size, size)
            reason = f"ranks {missing} did not join within {timeout}; see their output, or raise the timeout"
            raise GroupDeadlineError(reason) from error
        return [store.get(key).decode() for key in keys]

    own_secret = _setting("ACTIX_MESH_SECRET")
    offered_secret = secrets.token_hex(32) if rank == 0 and not own_secret else ""
    hosts, offers = zip(*(text.split(" ") for text in from_all("host", f"{_host()} {offered_secret}")), strict=True)
    try:
        if bool(own_secret) == bool(offers[0]):
            raise GroupError("ACTIX_MESH_SECRET is set on only some ranks; set it alike on all, or on none")
        bind = _setting("ACTIX_MESH_BIND") or ("127.0.0.1" if len(set(hosts)) == 1 else _reachable_address(store))
        is_launched = "RANK" in os.environ or multiprocessing.parent_process() is not None
        candidate = _native.Candidate(bind, own_secret or offers[0], is_launched)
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


def _reachable_address(store: dist.Store) -> str:
    """This host's address on the way to the store's. Failing that, the mesh picks the one on the default route."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    master = store.host if isinstance(store, dist.TCPStore) else _setting("MASTER_ADDR")
    try:
        for family, kind, _, _, address in sorted(socket.getaddrinfo(master, 1, type=socket.SOCK_DGRAM)):
            with socket.socket(family, kind) as probe:
                probe.connect(address)  # It only looks up the route: nothing is sent.
                ours: str = probe.getsockname()[0]
            if not ours.startswith("127.") and ours != "::1":
                return ours
    except OSError:
        pass
    return "0.0.0.0"
