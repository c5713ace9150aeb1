"""Which host a rank is on, and where others can reach it."""

import os
import socket
from pathlib import Path

import torch.distributed as dist

from ._exchange import root_of


def setting(name: str) -> str:
    return os.environ.get(name, "").strip()


def host_id() -> str:
    """The same for exactly those processes that share a loopback interface."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    network_namespace = os.stat("/proc/self/ns/net").st_ino
    return f"{boot}/{network_namespace}"


def towards_store(store: dist.Store) -> str:
    """This host's address on the way to the store's host, as `towards` gives it."""
    store = root_of(store)
    return towards(str(store.host) if isinstance(store, dist.TCPStore) else setting("MASTER_ADDR"))


def towards(host: str) -> str:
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
