"""The caller's client of the store. Each actor has its own, and so its own order of calls."""

from .. import _context, _native
from ..errors import ForkError


def client(timeout: float | None = None, progress: _native.Progress | None = None) -> _native.Store:
    if _context.is_home_inherited:
        raise ForkError(
            "this process is a fork, and can't use its parent's store; get the values before the fork, "
            "which takes copies of them along"
        )

    home = _context.store_home() or _native.own_proc_id()

    # A proc keeps its address when it takes a new id, and must keep its client.
    own_address, _, _ = _native.own_proc_id().partition("#")
    home_address, _, _ = home.partition("#")
    key = (own_address, home_address, "#" in home)

    stores = _context.current.get().stores
    if key not in stores:
        # Another thread may get here too, and both must end up with one client.
        stores.setdefault(key, _native.Store(home))

    store: _native.Store = stores[key]
    if progress is not None:
        store = store.with_progress(progress)
    return store.with_timeout(timeout)
