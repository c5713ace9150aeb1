"""The store and weight sync, between real processes."""

import asyncio
import os
import signal

import numpy as np
import pytest
from helpers import PATIENCE, noise, on, pid_of, suspended, until

from actix_mesh import store
from actix_mesh.actor import proc_mesh
from actix_mesh.errors import DeadlineError

torch = pytest.importorskip("torch")
from models import assert_same, nested, raw  # noqa: E402

DTYPES = """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float4_e2m1fn_x2 float8_e4m3fn float8_e4m3fnuz
    float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float16 bfloat16 float32 float64 complex64""".split()


async def test_every_dtype_comes_back_fresh_and_in_place(running):
    for dtype in (getattr(torch, name) for name in DTYPES if hasattr(torch, name)):
        tensor, dest = (torch.from_numpy(noise(3 * 32)).view(3, 32).view(dtype) for _ in range(2))
        await store.put("key", tensor)
        assert_same(await store.get("key"), tensor)
        assert await store.get("key", dest) is dest
        assert_same(dest, tensor)


async def test_views_slices_arrays_and_other_values(running):
    grid = torch.randn(6, 8, 5)
    array = noise(48).view(np.int16).reshape(4, 6)
    await store.put_batch({"a/grid": grid.permute(2, 0, 1)[:, ::2], "a/array": array[::-1], "note": {"lr": 0.1}})
    assert_same(await store.get("a/grid", slices=np.s_[1:, :2, 3:7]), grid.permute(2, 0, 1)[1:, ::2][:, :2, 3:7])
    part = torch.randn(8, 2, 5).permute(2, 1, 0)
    await store.get("a/grid", store.Shard(part, (5, 3, 8), (0, 1, 0)))
    assert_same(part, grid.permute(2, 0, 1)[:, 2::2])
    got = await store.get_batch(["a/array", "note"])
    assert type(got["a/array"]) is np.ndarray and (got["a/array"] == array[::-1]).all() and got["note"] == {"lr": 0.1}

    assert await store.keys("a/") == ["a/array", "a/grid"]
    assert [await store.delete("note"), await store.delete("note"), await store.exists("note")] == [True, False, False]
    assert await store.delete_batch(await store.keys()) == 2
    assert [volume.used for volume in await store.volumes()] == [0]


async def test_mistakes_name_the_key_and_lose_nothing(running):
    old = torch.randn(2, 3)
    await store.put("w", old)
    for kind, words, call in [
        (KeyError, "'nope'", lambda: store.get("nope")),
        (ValueError, '"w": its shape is', lambda: store.get("w", torch.empty(3, 2))),
        (ValueError, '"w": its dtype is F32', lambda: store.get("w", torch.empty(2, 3, dtype=torch.int32))),
        (ValueError, "negative bound", lambda: store.get("w", slices=np.s_[-1:])),
        (ValueError, '"w": no rank put', lambda: store.put("w", store.Shard(old[:1], (2, 3), (0, 0)))),
        (TypeError, "'w': safetensors has no dtype", lambda: store.put("w", old.to(torch.complex128))),
        (TypeError, "a key is a str", lambda: store.put(old, "w")),
        (TypeError, "several keys", lambda: store.delete_batch("w")),
        (ValueError, "both 'a.b'", lambda: store.put_state_dict({"a.b": old, "a": {"b": old}}, "w")),
        (store.StoreFullError, 'no room for "w"', lambda: store.put("w", torch.empty(64 << 20, dtype=torch.uint8))),
        (ValueError, "8 GiB", lambda: store.add_volumes(memory_limit="plenty")),
        (ValueError, "running already", store.initialize),
    ]:
        with pytest.raises(kind, match=words):
            await call()
    assert_same(await store.get("w"), old)


def test_with_no_store_the_error_says_how_to_start_one():
    with pytest.raises(store.StoreError, match="store.initialize"):
        store.keys().get(PATIENCE)


def test_any_actor_reaches_the_store_however_deep(running, procs, spawn):
    def from_a_grandchild(_):
        from helpers import Worker

        with proc_mesh(gpus=1).get(PATIENCE) as mesh:
            child = mesh.spawn("child", Worker).get(PATIENCE)
            on(child, lambda _: store.put("doubled", store.get("numbers").get() * 2).get())

    numbers = noise(1000)
    store.put("numbers", numbers).get(PATIENCE)
    on(spawn(procs.slice(gpus=1)), from_a_grandchild)
    assert (store.get("doubled").get(PATIENCE) == numbers * 2).all()


async def test_a_nested_state_dict_comes_back_fresh_and_in_place(running):
    source = nested()
    dest = nested() | {"step": 0}
    await store.put_state_dict(source, "checkpoint")
    fresh = await store.get_state_dict("checkpoint")
    assert_same(fresh, source)
    assert fresh["model"]["0.weight"].data_ptr() == fresh["model"]["1.weight"].data_ptr()
    weight = dest["model"]["0.weight"]
    assert await store.get_state_dict("checkpoint", dest) is dest and dest["model"]["0.weight"] is weight
    assert_same(dest, source)
    for extra in torch.ones(1), 3:
        with pytest.raises(KeyError, match="checkpoint/extra.*leave it out"):
            await store.get_state_dict("checkpoint", {"extra": extra})


def test_a_cancelled_get_is_quiet_and_a_dead_volume_is_named(spawn):
    with proc_mesh(gpus=1, env={"ACTIX_RDMA_TRANSPORTS": "tcp"}).get(PATIENCE) as mesh:
        store.initialize(mesh).get(PATIENCE)
        try:
            pid = pid_of(spawn(mesh))
            dest = noise(1 << 20)
            before = dest.copy()
            store.put("key", noise(1 << 20)).get(PATIENCE)
            with suspended(pid):
                getting = store.get("key", dest)
                assert getting.cancel()
                with pytest.raises(asyncio.CancelledError):
                    getting.get(PATIENCE)
            assert (store.get("key").get(PATIENCE) != dest).any() and (dest == before).all()
            os.kill(pid, signal.SIGKILL)
            until(lambda: not store.volumes().get(PATIENCE))
            with pytest.raises(store.StoreError, match='"key" was lost with the volume'):
                store.get("key").get(PATIENCE)
        finally:
            store.shutdown().get(PATIENCE)


def test_a_generator_in_another_process_follows_a_trainer(running, owner, transport):
    def subscribe(self):
        self.weights = {"layer": {"w": np.ones((300, 200), np.float32)}}
        self.subscriber = store.subscriber("policy", self.weights).get()

    def pull(self):
        return self.subscriber.pull_next().get(), self.weights["layer"]["w"], self.subscriber.last_pull.transports

    weight = torch.randn(300, 200)
    on(owner, subscribe)
    publisher = store.publisher("policy", {"layer.w": weight, "ignored": 3}).get(PATIENCE)
    for step in range(1, 4):
        with publisher.update():
            weight.normal_()
        version, got, transports = on(owner, pull)
        assert (version, publisher.version, transports) == (step, step, [transport]) and (got == weight.numpy()).all()


@pytest.mark.parametrize("direct", [False, True])
async def test_an_update_that_raises_publishes_nothing(running, direct):
    trainer = torch.nn.Linear(4, 4)
    generator = torch.nn.Linear(4, 4)
    publisher = await store.publisher("policy", trainer, direct=direct)
    subscriber = await store.subscriber("policy", generator)
    committed = trainer.weight.clone()
    with pytest.raises(ZeroDivisionError), publisher.update():
        torch.nn.init.normal_(trainer.weight)
        raise ZeroDivisionError
    if direct:
        with pytest.raises(DeadlineError):
            await subscriber.pull(timeout=0.1)
    else:
        assert await subscriber.pull() == 0 and torch.equal(generator.weight, committed)

    async with publisher.update():
        torch.nn.init.normal_(trainer.weight)
    assert (await subscriber.next_available(), await subscriber.pull()) == (1, 1)
    assert_same(generator.state_dict(), trainer.state_dict())

    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(subscriber.pull_next(), 0.1)
    publisher.close()
    with pytest.raises(store.StoreError, match="publisher of rank 0 is gone"):
        await subscriber.pull()
    assert subscriber.version == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("at_publisher", [True, False])
async def test_a_cast_matches_torch_bit_for_bit(running, dtype, at_publisher):
    # Every upper half, with lower halves at and around each place where either type has a tie.
    edges = [edge + step for edge in range(0, 1 << 16, 1 << 12) for step in (0, 1, (1 << 12) - 1)]
    bits = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16) | np.array(edges, np.uint32)
    source = torch.from_numpy(bits.view(np.float32))
    dest = torch.ones(source.shape, dtype=dtype)
    wanted = source.to(dtype)
    _publisher = await store.publisher("policy", {"w": source}, cast=dtype if at_publisher else None)
    await (await store.subscriber("policy", {"w": dest}, cast=not at_publisher)).pull()
    # Which NaN torch gives depends on the processor, and on the tensor's strides.
    assert torch.equal(dest.isnan(), wanted.isnan())
    assert raw(dest[~dest.isnan()]) == raw(wanted[~wanted.isnan()])


async def test_snapshots_keep_versions_and_deltas_send_little(running):
    weight, dest = (torch.randn(1000, 500).bfloat16() for _ in range(2))
    publisher = await store.publisher("policy", {"w": weight}, deltas=True, first_version=10)
    subscriber = await store.subscriber("policy", {"w": dest})
    assert await subscriber.pull() == 10 and not subscriber.last_pull.is_delta
    for version in 11, 12:
        weight.view(torch.int16)[torch.rand(weight.shape) < 0.02] += 1
        assert await publisher.publish() == await subscriber.pull() == version
        assert subscriber.last_pull.is_delta and subscriber.last_pull.bytes <= 0.05 * weight.nbytes
        assert_same(dest, weight)
    with pytest.raises(store.VersionGoneError):
        await subscriber.pull(10)
