"""What a proc takes over from the script that starts it, or that spawns an actor on it."""

import os
import sys
from collections.abc import Mapping

from . import _context, _logging, _native, _script

SCRIPT_VARIABLE = "ACTIX_MESH_SCRIPT"
SECRET_ID_VARIABLE = "ACTIX_MESH_SECRET_ID"
"""Names the secret that a proc shares with its owner, so that a torch group can tell which procs reach each other."""
CORES_VARIABLE = "ACTIX_MESH_CORES"
"""A proc's share of the cores. It tells the pool sizes that we set from those that the user did."""
POOL_VARIABLES = ("OMP_NUM_THREADS", "RAYON_NUM_THREADS")
"""torch, MKL, OpenBLAS and numexpr follow the first; tokenizers and safetensors the second."""

Imports = tuple[str, list[str]]
"""An interpreter's `sys.prefix`, and its search path."""


def spawners_variables() -> dict[str, str]:
    """What new procs get from the process that asks for them, on whichever host they run."""
    variables = {
        SCRIPT_VARIABLE: _script.import_name(),
        _context.HOME_VARIABLE: _context.home or _native.own_proc_id(),
    }

    if address := _context.attached_address():
        variables[_context.STORE_VARIABLE] = address
    return variables


def environments(procs: int, changes: list[dict[str, str]], spawners: dict[str, str]) -> list[dict[str, str]]:
    """The variables to set for so many new children of this process, which is their spawner or stands for their host.

    There is one set for each of `changes`, which are the user's, and win.
    """
    variables = {
        **spawners,
        "ACTIX_MESH_SYS_PATH": os.pathsep.join(search_path()),
        SCRIPT_VARIABLE: _script.on_this_host(spawners[SCRIPT_VARIABLE]),
    }

    our_share = os.environ.get(CORES_VARIABLE, "")
    cores = int(our_share) if our_share.isdecimal() else _native.usable_cores()
    their_share = str(max(1, cores // (procs + _native.spawned_procs())))
    for name in (*POOL_VARIABLES, CORES_VARIABLE):
        is_users_choice = os.environ.get(name, "").strip() not in ("", our_share)
        if not is_users_choice:
            variables[name] = their_share

    return [{**variables, SECRET_ID_VARIABLE: _secret_id(own), **own} for own in changes]


def _secret_id(changes: Mapping[str, str]) -> str:
    """A proc has its owner's mesh settings, whatever its variables say. If those differ, its groups can't share it."""
    for name, value in changes.items():
        is_mesh_setting = str(name).startswith("ACTIX_MESH_") and name != "ACTIX_MESH_LOG"
        if is_mesh_setting and value != os.environ.get(name):
            return ""
    return _native.own_secret_id() or ""


def settings() -> tuple[Imports, list[str], _logging.Settings, str | None]:
    """What goes with each actor."""
    arguments = [str(argument) for argument in sys.argv]
    return (sys.prefix, search_path()), arguments, _logging.settings(), _context.attached_address()


def follow_store(spawners: str | None) -> None:
    """A proc that was spawned before its owner attached to a store attaches with its next actor."""
    if spawners and _context.is_spawned and _context.attached_address() is None:
        _context.attach(spawners)


def follow_arguments(spawners: list[str]) -> None:
    """`multiprocessing` hands them on to the children that import the script."""
    if _context.is_spawned and sys.argv == ["-c"]:
        sys.argv[:] = spawners


def search_path() -> list[str]:
    """`sys.path` in a form that means the same in another process."""
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def follow_search_path(imports: Imports) -> None:
    """A spawned proc takes its spawner's order. A process that runs a script of its own only gains entries."""
    prefix, spawners = imports

    # A host may have packages of its own, and yet see the spawner's on a shared file system.
    if _context.is_spawned and prefix != sys.prefix:
        spawners = [entry for entry in spawners if not _is_interpreters(entry)]

    if _context.is_spawned:
        sys.path[:] = spawners + [entry for entry in sys.path if entry not in spawners]
    else:
        sys.path.extend([entry for entry in spawners if entry not in sys.path])


def _is_interpreters(entry: str) -> bool:
    """Whether it is a standard library or a folder of installed packages, which are all under `lib/python3*`."""
    return "/lib/python3" in entry or "/lib64/python3" in entry


def follow_logging(spawners: _logging.Settings) -> None:
    if _context.is_spawned:
        _logging.follow(spawners)
