"""What a running mesh is doing: its procs, their actors' queues, and where those are stuck."""

import json
from typing import Any

from . import _native, _records
from ._native import Future

__all__ = ["status"]


def status(target: str | int | None = None, *, stacks: bool = False, timeout: float = 5.0) -> Future[dict[str, Any]]:
    """What `python -m actix_mesh status --json` prints, as a dict.

    `target` is a `HOST:PORT`, or the id of a process on this host. By default it is this process. With `stacks`, every
    Python thread's stack is given, and not only those of actors in a long call. `timeout` is for each proc's answer.
    """
    if isinstance(target, bool) or not isinstance(target, str | int | None):
        raise TypeError(f'the target is an address such as "node1:7000", or the id of a process, not {target!r}')

    _records.forward()
    return _native.mesh_status(None if target is None else str(target), stacks, timeout)._then(json.loads)
