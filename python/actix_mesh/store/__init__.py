"""Tensors by key, and weight sync from trainers to generators. All of it lives in memory.

await store.initialize()                  # once, in the main process; or store.connect("HOST:PORT")
await store.put("grid", torch.ones(4))    # then from any actor
grid = await store.get("grid")
"""

from ..errors import MixedError, StoreError, StoreFullError, VersionGoneError
from ._files import load, save
from ._keyed import delete, delete_batch, exists, get, get_batch, get_state_dict, keys, put, put_batch, put_state_dict
from ._lifecycle import VolumeUsage, add_volumes, address, connect, initialize, shutdown, volumes
from ._publisher import Publisher, Update, publisher
from ._subscriber import Pulled, Subscriber, subscriber
from ._values import Shard, Shards

__all__ = [
    "MixedError",
    "Publisher",
    "Pulled",
    "Shard",
    "Shards",
    "StoreError",
    "StoreFullError",
    "Subscriber",
    "Update",
    "VersionGoneError",
    "VolumeUsage",
    "add_volumes",
    "address",
    "connect",
    "delete",
    "delete_batch",
    "exists",
    "get",
    "get_batch",
    "get_state_dict",
    "initialize",
    "keys",
    "load",
    "publisher",
    "put",
    "put_batch",
    "put_state_dict",
    "save",
    "shutdown",
    "subscriber",
    "volumes",
]
