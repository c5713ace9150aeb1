"""Takes the place of `monarch.job`, for the jobs whose hosts are all on this machine. They end with the program."""

from collections.abc import Mapping, Sequence

from .. import actor
from . import _missing
from ._meshes import HostMesh, this_host
from ._shape import Layout

__all__ = ["JobState", "LocalJob", "ProcessJob"]
__getattr__ = _missing.refuse(__name__, _missing.JOB)


class JobState:
    """A job's host meshes, as attributes."""

    def __init__(self, hosts: Mapping[str, HostMesh]) -> None:
        self._hosts = hosts

    def __getattr__(self, name: str) -> HostMesh:
        hosts: Mapping[str, HostMesh] = vars(self).get("_hosts", {})
        if name not in hosts:
            raise AttributeError(f"the job has no host mesh {name!r}; it has: {', '.join(sorted(hosts))}")
        return hosts[name]


class _Job:
    def __init__(self) -> None:
        self._running: dict[str, HostMesh] | None = None

    def _start(self) -> dict[str, HostMesh]:
        raise NotImplementedError

    @property
    def active(self) -> bool:
        return self._running is not None

    def apply(self, client_script: str | None = None) -> None:
        """Starts the hosts, unless they have been started."""
        if client_script is not None:
            raise _missing.not_implemented("client_script", "run the script yourself")
        if self._running is None:
            self._running = self._start()

    def state(self, cached_path: str | None = None) -> JobState:
        """Starts the hosts if need be. No file is read or written, since no job outlives its program."""
        self.apply()
        return JobState(self._running or {})

    def kill(self) -> None:
        """Ends the job's hosts, and the procs on them."""
        running, self._running = self._running or {}, None
        for stop in [hosts.shutdown() for hosts in running.values() if hosts._is_owned]:
            stop.get()


class LocalJob(_Job):
    """Each of its meshes is `this_host()`."""

    def __init__(self, hosts: Sequence[str] = ("hosts",)) -> None:
        super().__init__()
        self._names = hosts

    def _start(self) -> dict[str, HostMesh]:
        return {name: this_host() for name in self._names}


class ProcessJob(_Job):
    """Each of its hosts is a process. `meshes` gives each mesh's number of hosts, and `env` their extra variables."""

    def __init__(self, meshes: Mapping[str, int], env: Mapping[str, str] | None = None) -> None:
        super().__init__()
        self._meshes = meshes
        self._env = env

    def _start(self) -> dict[str, HostMesh]:
        starting = {name: actor.proc_mesh(hosts=count, env=self._env) for name, count in self._meshes.items()}

        meshes = {}
        for name, hosts in starting.items():
            meshes[name] = HostMesh(Layout.dense({"hosts": self._meshes[name]}), hosts.get())
            meshes[name]._is_owned = True
        return meshes
