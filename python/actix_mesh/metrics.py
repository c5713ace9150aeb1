"""Bytes, times, failures and versions, for Prometheus. One address covers a whole job.

metrics.serve("0.0.0.0:9400")    # once, in the main process
"""

from . import _native
from ._native import Future

__all__ = ["Server", "serve", "text"]

_running: set["Server"] = set()


class Server:
    """An HTTP endpoint, which runs until it is closed or the process ends. It never needs the GIL."""

    def __init__(self, native: _native.MetricsServer) -> None:
        self._native = native
        _running.add(self)

    @property
    def address(self) -> str:
        """Its host, and the port that it got."""
        return self._native.address

    def close(self) -> None:
        """Frees the port."""
        self._native.close()
        _running.discard(self)

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Server('http://{self.address}/metrics')"


def serve(address: str) -> Server:
    """Serves Prometheus at "HOST:PORT", to anyone who reaches that. Port 0 takes any that is free.

    `/metrics` has this process and every proc that a chain of links leads to, and `/metrics/process` this process
    alone. It starts no proc, so it may come before `store.connect` or `join`.
    """
    if not isinstance(address, str):
        raise TypeError(f"the address is a str such as '127.0.0.1:9400', not {address!r}")
    return Server(_native.MetricsServer(address))


def text() -> Future[str]:
    """What `/metrics` would have, for an endpoint of the program's own."""
    return _native.metrics_text()
