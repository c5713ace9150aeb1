"""The names of Monarch 0.7 that the layer lacks, each with what to use."""

from collections.abc import Callable
from typing import NoReturn

HOSTS = "start a proc on each host with torchrun, mpirun or srun, and use actix_mesh.actor.join()"
TENSORS = "there are no distributed tensors; use torch's DTensor inside actors"
_SETTINGS = "settings are the ACTIX_MESH_* and ACTIX_RDMA_* variables"
_TRANSPORT = "leave it out, since the transport is chosen for each peer"
_TELEMETRY = "use Python's logging, or OpenTelemetry itself"
_IDS = "context().actor_instance.proc_id and actor_id are plain strings"
COMMAND = "procs run this interpreter; set their variables in a bootstrap function"


def _each(advice: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), advice)


ACTOR = {
    **_each(HOSTS, "attach attach_to_workers run_worker_loop_forever run_worker_loop_until_shutdown"),
    **_each(HOSTS, "start_worker_loop_forever"),
    **_each(_TRANSPORT, "ChannelTransport enable_transport"),
    **_each(_TELEMETRY, "get_meter span traced"),
    **_each(_IDS, "ProcId Uid"),
    "config": _SETTINGS,
    "debug_controller": "`python -m actix_mesh status` shows what a job's actors are doing",
    "default_bootstrap_cmd": COMMAND,
    "returns_future": "use a plain `async def`, or asyncio.create_task",
}

TOP_LEVEL = {
    "tools": HOSTS,
    **_each(_SETTINGS, "clear_runtime_config config configure configured get_global_config get_runtime_config"),
    **_each("use that of actix_mesh.monarch.actor", "ActorFuture Extent"),
    **_each(TENSORS, "Future NDSlice OpaqueRef RemoteProcessGroup Selection Shape Simulator Stream Tensor builtins"),
    **_each(TENSORS, "call_on_shard_and_fetch coalescing fetch_shard function_resolvers get_active_mesh"),
    **_each(TENSORS, "get_active_stream grad_function grad_generator inspect no_mesh reduce reduce_ remote set_meta"),
    **_each(TENSORS, "show slice_mesh tensor_engine timer to_mesh world_mesh"),
}

JOB = {
    **_each(HOSTS, "JobTrait SlurmJob exec_command hosts_from_config shell PortForwarder"),
    **_each("a job ends with its program, so make a new one", "job_load job_loads load_current_job set_current_job"),
    **_each(_TELEMETRY, "MeshAdminConfig TelemetryConfig"),
}

SPMD = {"SPMDActor": "call setup_torch_elastic_env, and then run the script in an endpoint with runpy"}


def import_error(module: str, name: str, lacking: dict[str, str]) -> ImportError:
    return ImportError(f"{module} lacks Monarch's {name}: {lacking[name]}", name=module)


def refuse(module: str, lacking: dict[str, str]) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`. It raises `ImportError`, since `from ... import` drops an `AttributeError`'s text."""

    def __getattr__(name: str) -> NoReturn:
        if name in lacking:
            raise import_error(module, name, lacking)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return __getattr__


def not_implemented(name: str, advice: str) -> NotImplementedError:
    return NotImplementedError(f"actix_mesh.monarch lacks Monarch's {name}: {advice}")


def method(name: str, advice: str) -> Callable[..., NoReturn]:
    """Stands in a class for a method that it lacks."""

    def lacking(*_: object, **__: object) -> NoReturn:
        raise not_implemented(name, advice)

    return lacking
