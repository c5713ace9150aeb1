"""Checks which NIC registrations ops from Python make and use. python/test runs it in the Soft-RoCE guest.

It is a script, with no torch and no pytest, since the guest takes long to import them.
"""

import ctypes
import mmap
import re
import subprocess
import tempfile

import numpy as np
from helpers import PATIENCE, Worker, noise, on, until

from actix_mesh import _native, rdma
from actix_mesh.actor import proc_mesh

LEN = 70_000
"""Under python/test's MALLOC_MMAP_THRESHOLD_, such an array is mostly a mapping of its own, whose pages go with it."""

LIBC = ctypes.CDLL(None)


def number_of_next_registration(buffer):
    """The kernel numbers a device's registrations in turn, so this tells how many it has had."""
    never_kept = mmap.mmap(-1, LEN, flags=mmap.MAP_SHARED)
    holder = rdma.RDMAAction().read_remote(never_kept, buffer)
    holder.submit().get(PATIENCE)
    listing = subprocess.check_output(["rdma", "resource", "show", "mr", "dev", "rxe0"], text=True)
    return max(map(int, re.findall(r"mrn (\d+)", listing)))


def private_mapping():
    return mmap.mmap(-1, LEN, flags=mmap.MAP_PRIVATE)


def identical_ops_register_nothing_after_the_first(buffer, values):
    for local in (noise(LEN), np.frombuffer(bytearray(LEN), np.uint8), np.frombuffer(private_mapping(), np.uint8)):
        buffer.read_into(local).get(PATIENCE)

        before = number_of_next_registration(buffer)
        for _ in range(100):
            local[:] = 0
            buffer.read_into(local[:]).get(PATIENCE)
            assert np.array_equal(local, values)
        buffer.write_from(local).get(PATIENCE)

        registered = number_of_next_registration(buffer) - before - 1
        assert registered == 0, f"{registered} registrations"


def whole_pages_of(array):
    start = -(-array.ctypes.data // mmap.PAGESIZE) * mmap.PAGESIZE
    return ctypes.c_void_p(start), ctypes.c_size_t(LEN // 2)


def drop_pages(array):
    assert LIBC.madvise(*whole_pages_of(array), mmap.MADV_DONTNEED) == 0


def map_over(array):
    fixed = 0x10
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | fixed
    assert LIBC.mmap(*whole_pages_of(array), mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, ctypes.c_long(0)) != -1


def set_state(array):
    """numpy frees the data, and allocates as much again. It copies a state that is in the other byte order."""
    words = np.zeros(array.size, array.dtype.newbyteorder())
    array.__setstate__(words.__reduce__()[2])


def live_memory_with_new_pages_gets_the_bytes(buffer, values):
    missed = []
    for change in (drop_pages, map_over, set_state):
        local = np.zeros(LEN // 2, np.uint16)
        for _ in range(5):
            buffer.read_into(local).get(PATIENCE)
            if not np.array_equal(local.view(np.uint8), values):
                missed.append(change.__name__)
            _native.release_dropped()
            change(local)

    assert not missed, f"reads went to the old pages after {missed}"


def an_action_follows_new_pages(buffer, values):
    for change in (map_over, drop_pages):
        arrays = [noise(LEN), noise(LEN)]
        actions = [rdma.RDMAAction().read_remote(arrays[0], buffer).read_remote(arrays[1], buffer) for _ in range(2)]
        for action in actions:
            action.submit().get(PATIENCE)

        # The second action still holds the old registration while the first runs.
        for action in actions * 2:
            change(arrays[0])
            action.submit().get(PATIENCE)
            assert np.array_equal(arrays[0], values), f"a read went to the old pages after {change.__name__}"


def a_file_that_loses_its_pages_gets_the_bytes(buffer, values):
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        file.truncate(LEN)
        local = mmap.mmap(file.fileno(), LEN)
        for _ in range(3):
            buffer.read_into(local).get(PATIENCE)
            assert local[:] == values.tobytes()
            file.truncate(0)
            file.truncate(LEN)


def memory_can_still_be_resized(buffer, values):
    array = noise(LEN)
    mapping = mmap.mmap(-1, 4 * LEN, flags=mmap.MAP_PRIVATE)
    buffer.read_into(array).get(PATIENCE)
    buffer.read_into(memoryview(mapping)[LEN : 2 * LEN]).get(PATIENCE)
    _native.release_dropped()

    array.resize(100 * LEN)
    mapping.resize(100 * LEN)
    assert array[:LEN].tobytes() == mapping[LEN : 2 * LEN] == values.tobytes()


def new_memory_at_an_old_address_gets_the_bytes(buffer, values):
    live = rdma.stats()["registrations"]
    addresses = []
    for _ in range(10):
        local = np.frombuffer(private_mapping(), np.uint8)
        addresses.append(local.ctypes.data)
        buffer.read_into(local).get(PATIENCE)
        assert np.array_equal(local, values)
        del local

    assert len(set(addresses)) < len(addresses), "no address came twice"
    until(lambda: _native.release_dropped() or rdma.stats()["registrations"] <= live)


with proc_mesh().get(PATIENCE) as mesh:
    values = noise(LEN)
    buffer = on(mesh.spawn("owner", Worker).get(PATIENCE), lambda _, values: rdma.RDMABuffer(values.copy()), values)
    assert buffer.transport == "verbs"

    for check in (
        identical_ops_register_nothing_after_the_first,
        new_memory_at_an_old_address_gets_the_bytes,
        live_memory_with_new_pages_gets_the_bytes,
        an_action_follows_new_pages,
        a_file_that_loses_its_pages_gets_the_bytes,
        memory_can_still_be_resized,
    ):
        check(buffer, values)
        print(check.__name__, "passed")
