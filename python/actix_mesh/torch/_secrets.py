"""The secret of a proc that is started for a group.

Anybody who can reach torch's store can read and write it, so no secret goes there in the clear. There are three kinds:

- The one that is given in ACTIX_MESH_SECRET.
- The one that the user's programs on one host share, through a file that only that user can read.
- One that rank 0 makes for a group, and encrypts for each rank's public key. A stranger who swaps a key in the store
  gets it, so a proc that has this kind never hosts actors.
"""

import secrets
from dataclasses import dataclass, field

from .. import _native
from ._addresses import setting
from ._exchange import Exchange


@dataclass(frozen=True)
class Secret:
    text: str = field(repr=False)
    id: str
    """Names it, and tells nothing of it."""


def of_user() -> Secret | None:
    text = setting("ACTIX_MESH_SECRET")
    return Secret(text, "given") if text else None


OF_HOST = Secret("", "host")
"""The proc reads it by itself. Ranks that see different files, as containers do, find that out when they connect."""


def from_rank_zero(exchange: Exchange, keys: _native.KeyPair, public_keys: list[str]) -> str:
    """A new secret, for this group's ranks alone. Every rank must call this."""
    if exchange.rank != 0:
        return keys.open(bytes.fromhex(exchange.receive(f"sealed/{exchange.rank}", 0)))

    secret = secrets.token_hex(32)
    for rank in range(1, exchange.size):
        sealed = _native.seal(secret, bytes.fromhex(public_keys[rank]))
        exchange.publish(f"sealed/{rank}", sealed.hex())
    return secret
