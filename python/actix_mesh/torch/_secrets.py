"""The secret of a proc that is started for a group.

Anybody who can reach torch's store can read and write it, so no secret goes there in the clear. There are three kinds:

- The user's, from ACTIX_MESH_SECRET.
- The job's on one host. One rank keeps it in a memfd, which only the same user can open, and the store says where that
  is. A stranger who writes to the store can make ranks disagree, but can neither learn it nor choose it.
- One that rank 0 makes for a group, and encrypts for each rank's public key. A stranger who swaps a key in the store
  gets it, so a proc that has this kind never hosts actors.
"""

import os
import secrets
from dataclasses import dataclass, field

import torch.distributed as dist

from .. import _native
from ._addresses import host_id, setting
from ._exchange import Exchange, job_prefix, root_of

_FILE_PREFIX = "actix-mesh-secret-"
_kept_file: int | None = None
"""The memfd that this process keeps open for the other ranks, if it made the host's secret."""


@dataclass(frozen=True)
class Secret:
    text: str = field(repr=False)
    id: str
    """Names it, and tells nothing of it."""


def of_user() -> Secret | None:
    text = setting("ACTIX_MESH_SECRET")
    return Secret(text, "user") if text else None


def of_host(store: dist.Store) -> Secret | None:
    """The secret of this job's ranks on this host, which the first to ask makes. None if it can't be had.

    It is one for the job, and not for a group, so that groups of any of those ranks can share their procs.
    """
    try:
        return _read_or_publish(root_of(store), f"{job_prefix()}/secret/{host_id()}")
    except (OSError, RuntimeError):  # A sandbox may have no memfds, and a user's own store no compare_set.
        return None


def _read_or_publish(store: dist.Store, key: str) -> Secret | None:
    global _kept_file
    ours = Secret(secrets.token_hex(32), os.urandom(16).hex())
    file = _native.memory_file(_FILE_PREFIX + ours.id)
    unwanted: int | None = file

    try:
        os.write(file, ours.text.encode())
        our_location = f"{os.getpid()} {file} {ours.id}"

        # The second try replaces a location that can't be read, as when its process has ended.
        location = ""
        for _ in range(2):
            location = store.compare_set(key, location, our_location).decode()
            if location == our_location:
                unwanted = _kept_file
                _kept_file = file
                return ours
            if theirs := _read(location):
                return theirs
        return None
    finally:
        if unwanted is not None:
            os.close(unwanted)


def _read(location: str) -> Secret | None:
    """The location is anybody's word, so the file is checked before it is really opened."""
    try:
        pid, descriptor, secret_id = location.split()
        file = os.open(f"/proc/{int(pid)}/fd/{int(descriptor)}", os.O_PATH)
    except (OSError, ValueError):
        return None

    try:
        path = f"/proc/self/fd/{file}"
        is_named_so = os.readlink(path) == f"/memfd:{_FILE_PREFIX}{secret_id} (deleted)"
        if not is_named_so or os.fstat(file).st_uid != os.geteuid():
            return None
        with open(path) as opened:
            return Secret(opened.read(), secret_id)
    finally:
        os.close(file)


def from_rank_zero(exchange: Exchange, keys: _native.KeyPair, public_keys: list[str]) -> str:
    """A new secret, for this group's ranks alone. Every rank must call this."""
    if exchange.rank != 0:
        return keys.open(bytes.fromhex(exchange.receive(f"sealed/{exchange.rank}", 0)))

    secret = secrets.token_hex(32)
    for rank in range(1, exchange.size):
        sealed = _native.seal(secret, bytes.fromhex(public_keys[rank]))
        exchange.publish(f"sealed/{rank}", sealed.hex())
    return secret
