"""How long the NIC registrations of a GPU's tensor are kept, which CPU tensors show as well.

Those of host memory are the engine's affair, and nic_registrations.py counts them on a device.
"""

import gc
import weakref

import pytest

from actix_mesh._registrations import kept_for


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def kept(tensor, start=0, size=8):
    """A weak reference to what is kept for a range, which dies when the registrations end."""
    return weakref.ref(kept_for(tensor, start, size))


def test_a_storage_keeps_a_bounded_number_of_ranges_and_the_busiest(torch):
    tensor = torch.zeros(100_000, dtype=torch.uint8)
    busy = kept(tensor)
    others = []
    for start in range(1, 5000):
        others.append(kept(tensor, start))
        assert kept(tensor)() is busy()
    assert sum(other() is not None for other in others) <= 4096


def test_a_storages_ranges_add_up_to_at_most_twice_its_size(torch):
    tensor = torch.zeros(1000, dtype=torch.uint8)
    by_size = {size: kept(tensor, 0, size) for size in range(1, 1001)}
    assert [size for size, kept in by_size.items() if kept()] == [999, 1000]


def test_views_of_a_storage_share_what_is_kept_until_the_storage_dies(torch):
    tensor = torch.randn(100)
    first = kept(tensor)
    gc.collect()
    assert first() is kept(tensor.view(10, 10))() is not None

    del tensor
    assert first() is None


RESIZES = {
    "method": lambda torch, tensor, size: tensor.untyped_storage().resize_(size),
    "unbound": lambda torch, tensor, size: torch.UntypedStorage.resize_(tensor.untyped_storage(), size),
    "compiled": lambda torch, tensor, size: torch.ops.inductor.resize_storage_bytes_(tensor, size),
}


@pytest.mark.parametrize("resize", RESIZES.values(), ids=RESIZES)
@pytest.mark.parametrize("inference", [False, True])
def test_a_storage_that_is_emptied_loses_what_is_kept(torch, resize, inference):
    with torch.inference_mode(inference):
        tensor = torch.randn(100)
        first = kept(tensor)
        resize(torch, tensor, 0)
    assert first() is None and tensor.untyped_storage().nbytes() == 0


@pytest.mark.parametrize("move", [lambda tensor: tensor.resize_(1000), lambda tensor: tensor.share_memory_()])
def test_a_storage_that_has_moved_gets_nothing_old(torch, move):
    tensor = torch.randn(100)
    first = kept_for(tensor, 0, 8)
    move(tensor)
    assert kept_for(tensor, 0, 8) is not first
