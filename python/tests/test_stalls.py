"""Transfers whose owner stalls or dies. They use tcp, the one transport on which a stopped owner stops a read."""

import asyncio
import gc
import os
import signal
import weakref

import numpy as np
import pytest
from helpers import PATIENCE, Worker, crc, noise, on, pid_of, suspended, until

from actix_mesh import rdma
from actix_mesh.actor import proc_mesh
from actix_mesh.rdma import OwnerGoneError, RDMAAction, RDMABuffer

SIZE = 8 << 20


@pytest.fixture
def stalling():
    """An owner's process id, its buffer, and that buffer's checksum. A connection to it is open."""
    with proc_mesh(env={"ACTIX_RDMA_TRANSPORTS": "tcp"}).get(PATIENCE) as mesh:
        worker = mesh.spawn("owner", Worker).get(PATIENCE)
        buffer, checksum = on(worker, lambda _: (RDMABuffer(values := noise(SIZE)), crc(values)))
        assert buffer.transport == "tcp"
        yield pid_of(worker), buffer, checksum


STARTS = {
    "read": lambda buffer, local, **options: buffer.read_into(local[:SIZE], **options),
    "strided": lambda buffer, local, **options: buffer.read_into(local[::2], **options),
    "action": lambda buffer, local, **options: RDMAAction().read_remote(local, buffer).submit(**options),
}


@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
async def test_after_a_timeout_or_a_cancellation_the_destination_is_quiet(stalling, start):
    (pid, buffer, checksum) = stalling
    local = np.zeros(2 * SIZE, np.uint8)
    with suspended(pid):
        with pytest.raises(TimeoutError, match="deadline"):
            await start(buffer, local, timeout=0.05)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(cancelled := start(buffer, local), 0.05)
        assert cancelled.done()
        blocking = start(buffer, local)
        assert blocking.cancel()
        with pytest.raises(asyncio.CancelledError):
            blocking.get(PATIENCE)
    await buffer.read_into(later := noise(SIZE))
    assert crc(later) == checksum and not local.any()


def test_an_op_that_nobody_holds_still_runs_and_keeps_its_memory(stalling):
    (pid, buffer, checksum) = stalling
    kept = noise(SIZE)
    lost = noise(SIZE)
    alive = weakref.ref(lost)
    with suspended(pid):
        buffer.read_into(kept)
        buffer.read_into(lost)
        del lost
        gc.collect()
        assert alive() is not None
    until(lambda: crc(kept) == checksum)
    until(lambda: rdma.stats() and alive() is None)


def test_a_dead_owner_is_named(stalling):
    pid, buffer, _ = stalling
    with suspended(pid):
        reading = buffer.read_into(noise(SIZE), timeout=PATIENCE)
        os.kill(pid, signal.SIGKILL)
    with pytest.raises(OwnerGoneError, match="owner is gone"):
        reading.get(PATIENCE)
