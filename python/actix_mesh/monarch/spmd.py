"""Takes the place of `monarch.spmd`."""

import os

from .. import actor
from .._threads import in_background
from . import _missing
from ._future import Future
from ._meshes import ProcMesh

__all__ = ["setup_torch_elastic_env", "setup_torch_elastic_env_async"]
__getattr__ = _missing.refuse(__name__, _missing.SPMD)


def setup_torch_elastic_env(
    proc_mesh: ProcMesh, master_addr: str | None = None, master_port: int | None = None, use_ipaddr: object = None
) -> None:
    """Gives the procs torchrun's variables. The last dimension counts as the ranks of one host."""
    if (master_addr is None) != (master_port is None):
        raise ValueError("give both master_addr and master_port, or neither")

    proc_mesh.initialized.get()
    procs = proc_mesh._starting.get()
    master = {"MASTER_ADDR": master_addr, "MASTER_PORT": master_port} if master_addr else {}
    if not master:
        Future(procs.set_torchrun_env()).get()

    per_host = [1, *proc_mesh.sizes.values()][-1]
    Future(procs.run(_set_variables, len(procs), per_host, master)).get()


async def setup_torch_elastic_env_async(
    proc_mesh: ProcMesh, master_addr: str | None = None, master_port: int | None = None, use_ipaddr: object = None
) -> None:
    await in_background("actix-mesh-elastic-env", lambda: setup_torch_elastic_env(proc_mesh, master_addr, master_port))


def _set_variables(ranks: int, per_host: int, master: dict[str, str | int | None]) -> None:
    rank = actor.current_rank().rank
    host, local_rank = divmod(rank, per_host)
    variables = {
        **master,
        **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), ranks),
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": per_host,
        "GROUP_RANK": host,
        "GROUP_WORLD_SIZE": ranks // per_host,
        "ROLE_NAME": "rank",
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
