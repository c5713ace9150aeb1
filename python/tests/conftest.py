import asyncio
import inspect
import itertools
import os
from contextlib import ExitStack

import pytest
from helpers import PATIENCE, Worker

from actix_mesh import store
from actix_mesh.actor import ActorMesh, proc_mesh

FORCED = os.environ.get("ACTIX_RDMA_TRANSPORTS", "").strip()
_numbers = itertools.count()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs each async test in an event loop of its own."""
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    asyncio.run(pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in names}))
    return True


@pytest.fixture(scope="session")
def procs():
    """Two procs that tests share."""
    with proc_mesh(gpus=2).get(PATIENCE) as mesh:
        yield mesh


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def spawn():
    """Spawns actors under fresh names, and stops them after the test."""
    started = []

    def spawn(mesh, cls=Worker, *args, **kwargs):
        started.append(mesh.spawn(f"{cls.__name__}-{next(_numbers)}", cls, *args, **kwargs).get(PATIENCE))
        return started[-1]

    yield spawn
    for actors in started:
        ActorMesh.stop(actors).get(PATIENCE)


@pytest.fixture
def running(procs):
    """A store whose volume is in another process."""
    store.initialize(procs, memory_limit="64 MiB").get(PATIENCE)
    yield
    store.shutdown().get(PATIENCE)


@pytest.fixture(scope="session", params=[FORCED] if FORCED else ["shm", "tcp"])
def transport(request):
    return request.param


@pytest.fixture(scope="session")
def two_meshes(transport):
    """Two meshes of one proc, which have only that transport."""
    starting = [proc_mesh(gpus=1, env={"ACTIX_RDMA_TRANSPORTS": transport}) for _ in range(2)]
    with starting[0].get(PATIENCE) as first, starting[1].get(PATIENCE) as second:
        yield first, second


@pytest.fixture
def owner(two_meshes, spawn):
    """A worker that this process reaches by the transport under test, since that is all that its proc serves."""
    return spawn(two_meshes[0])
