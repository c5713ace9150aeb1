"""The store loses and mixes nothing."""

import dataclasses
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from helpers import PATIENCE, Worker, noise, pid_of, run_python, suspended, until, write_script

from actix_mesh import store
from actix_mesh.actor import current_rank, proc_mesh
from actix_mesh.errors import ActorError, DeliveryError

torch = pytest.importorskip("torch")
from models import assert_same  # noqa: E402


def wait(*futures):
    return [future.get(PATIENCE) for future in futures]


def half(step, rank):
    return store.Shard(np.full(2, step), (4,), (2 * rank,))


def test_calls_on_a_key_take_effect_in_their_order(running):
    large = noise(20 << 20)
    for _ in range(5):
        small = noise(1)
        calls = [store.put("k", large), store.put("k", small), store.get("k"), store.delete("k"), store.exists("k")]
        exists, deleted, got, *_ = wait(*reversed(calls))
        assert (got.tolist(), deleted, exists) == (small.tolist(), True, False)

    for number in range(500):
        store.put_state_dict({"n": number}, "k")
    assert store.get_state_dict("k").get(PATIENCE) == {"n": 499}


def test_a_put_stores_the_values_at_the_call(running, procs, spawn):
    values = {"tensor": torch.randn(1000), "array": noise(1000), "list": [1]}
    wanted = {"tensor": values["tensor"].clone(), "array": values["array"].copy(), "list": [1]}
    with suspended(pid_of(spawn(procs.slice(gpus=0)))):
        putting = store.put_state_dict(values, "k")
        values["tensor"].data.zero_()
        values["tensor"].untyped_storage().resize_(0)
        values["array"][:] = 0
        values["list"].clear()
    wait(putting)
    assert_same(store.get_state_dict("k").get(PATIENCE), wanted)


def test_a_local_error_fails_the_other_ranks_put_and_the_next_ones_pair(running):
    def put(step, rank, extra=0, **options):
        return store.put_state_dict({"w": half(step, rank), "extra": extra}, "k", rank=rank, world_size=2, **options)

    for step, bad in enumerate([{"extra": torch.ones(1).to_sparse()}, {"extra": (n for n in "")}, {"timeout": -1}]):
        doomed = put(10 + step, 0)
        later = put(step, 0)
        with pytest.raises((TypeError, ValueError)):
            put(10 + step, 1, **bad)
        wait(put(step, 1), later)
        with pytest.raises(store.StoreError, match="rank 1 has left this put"):
            wait(doomed)
        assert store.get_state_dict("k").get(PATIENCE)["w"].tolist() == [step] * 4


def test_ranks_that_restart_after_a_crash_in_a_put_land_their_next_ones(running):
    def save(_, step):
        rank = current_rank().rank
        store.put("k", half(step, rank), rank=rank, world_size=2).get()

    for step in 1, 2:
        with proc_mesh(gpus=2).get(PATIENCE) as mesh:
            ranks = mesh.spawn("rank", Worker).get(PATIENCE)
            wait(ranks.run.call(save, step))
            assert store.get("k").get(PATIENCE).tolist() == [step] * 4

            pids = wait(ranks.run.call(lambda _: os.getpid()))[0].values()
            begun = ranks.slice(gpus=0).run.call_one(save, 99)
            until(lambda: store.volumes().get(PATIENCE)[0].used == 48)
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
            with pytest.raises((DeliveryError, ActorError)):
                wait(begun)


def test_ranks_that_name_their_steps_may_skip_some(running):
    def put(step, rank, timeout=None):
        return store.put("k", half(step, rank), rank=rank, world_size=2, step=step, timeout=timeout)

    with pytest.raises(TimeoutError, match="the same put from rank 1"):
        wait(put(1, 0, timeout=1))
    wait(put(2, 0), put(2, 1))
    assert store.get("k").get(PATIENCE).tolist() == [2] * 4


def test_ranks_must_agree_on_a_name_though_their_pickles_differ(running):
    def save(_, extra):
        rank = current_rank().rank

        @dataclasses.dataclass
        class Config:
            name: str
            alias: str

        words = ["".join(["tr", "ain"]), "train"][rank], "train"
        same = {"set": set("abcdefgh"), "config": Config(*words), "dict": dict([("a", 1), ("b", 2)][:: 1 - 2 * rank])}
        own = {"position": rank, "rng": torch.full((8,), rank), "nested": {"seen": [rank]}}
        state = {"w": half(1, rank), "bias": torch.ones(2)} | same | {name: own[name] for name in extra}
        store.put_state_dict(state, "k", rank=rank, world_size=2).get()

    with proc_mesh(gpus=2).get(PATIENCE) as mesh:
        ranks = mesh.spawn("rank", Worker).get(PATIENCE)
        for name in "position", "rng", "nested":
            with pytest.raises(ActorError, match=f'"k/{name}": ranks 0 and 1 put different values.*name of its own'):
                wait(ranks.run.call(save, [name]))
            assert not store.exists("k").get(PATIENCE)
        wait(ranks.run.call(save, []))
    assert store.get_state_dict("k").get(PATIENCE)["set"] == set("abcdefgh")


def test_the_nesting_of_pipeline_stages_is_merged(running):
    a, b, c = torch.randn(3, 2)
    stages = [
        {"model": {"0.w": a}, "optimizer": {"state": {0: {"m": a}}}, "step": 1},
        {"model": {}, "optimizer": {}, "step": 1},
        {"model": {"1.w": b}, "optimizer": {"state": {1: {"m": c}}}, "step": 1, "last": (c, "x")},
    ]
    wait(*[store.put_state_dict(stages[rank], "k", rank=rank, world_size=3) for rank in (2, 0, 1)])
    wanted = {"model": {"0.w": a, "1.w": b}, "optimizer": {"state": {0: {"m": a}, 1: {"m": c}}}, "step": 1}
    assert_same(store.get_state_dict("k").get(PATIENCE), wanted | {"last": (c, "x")})
    assert_same(store.get_state_dict("k", {"model": {}}).get(PATIENCE), {"model": wanted["model"]})


def test_a_get_in_place_fills_a_fresh_optimizer_and_a_tied_model(running):
    def start():
        model = torch.nn.Sequential(torch.nn.Embedding(7, 5), torch.nn.Linear(5, 7))
        model[1].weight = model[0].weight
        return model, torch.optim.Adam(model.parameters())

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.tensor([1, 2])).square().sum().backward()
        optimizer.step()
        return model[1].weight

    first = start()
    (model, optimizer) = start()
    step(*first)
    # Checkpoints on the hub have a tied weight under one name.
    weights = {name: tensor for name, tensor in first[0].state_dict().items() if name != "1.weight"}
    wait(store.put_state_dict({"model": weights, "optimizer": first[1].state_dict()}, "k"))

    loss = model(torch.tensor([1])).sum()
    (state,) = wait(store.get_state_dict("k", {"model": model.state_dict(), "optimizer": optimizer.state_dict()}))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    optimizer.load_state_dict(state["optimizer"])
    assert torch.equal(step(model, optimizer), step(*first))


def test_results_are_private_across_a_fork_which_cannot_use_the_store(tmp_path):
    script = """
        import os, sys, torch
        from actix_mesh import store
        from actix_mesh.errors import ForkError

        store.initialize().get()
        store.put_batch({"ones": torch.ones(1 << 16), "twos": torch.full((1 << 16,), 2.0)}).get()
        store.put_state_dict({"w": torch.ones(9)}, "dict").get()
        store.save({"w": torch.ones(9)}, "model.safetensors").get()
        results = [store.get("ones").get(), store.get_state_dict("dict").get()["w"], store.load(".").get()["w"]]
        dropped = store.get("ones").get()

        reused, tell = os.pipe()
        if (child := os.fork()) == 0:
            for result in results:
                result.numpy()[:] = 7
            os.read(reused, 1)
            try:
                store.get("ones")
            except ForkError:
                os._exit(0 if dropped.numpy().max() == 1 else 1)
            os._exit(2)

        del dropped
        twos = store.get("twos").get()
        os.write(tell, b"!")
        assert os.waitpid(child, 0)[1] == 0
        assert all(result.max() == 1 for result in results)
    """
    run_python(write_script(tmp_path, script), cwd=tmp_path)


def test_default_limits_follow_the_processs_own_cgroup(tmp_path):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("it needs a mount namespace")
    script = """
        import numpy as np, pytest
        from actix_mesh import store

        store.initialize().get()
        assert store.volumes().get()[0].limit == 40 << 20
        with pytest.raises(ValueError, match="a snapshot takes 104857600 bytes.*direct mode"):
            store.publisher("large", {"w": np.zeros(100 << 20, np.uint8)}).get()
    """
    mock = """
        mount -t tmpfs none /sys/fs/cgroup && cd /sys/fs/cgroup && mkdir -p job/step
        echo $((80 << 20)) > job/memory.max && echo 0::/job/step > own
        mount --bind own /proc/$$/cgroup && exec "$@"
    """
    command = ["unshare", "--mount", "sh", "-ec", mock, "-", sys.executable, write_script(tmp_path, script)]
    subprocess.run(command, check=True, timeout=PATIENCE)


def test_a_masked_array_keeps_its_mask_or_is_refused(running, tmp_path):
    masked = np.ma.array([1, 2], mask=[False, True])
    wait(store.put("k", masked))
    assert store.get("k").get(PATIENCE).tolist() == [1, None]
    with pytest.raises(TypeError, match="MaskedArray"):
        store.save({"m": masked}, tmp_path / "model.safetensors")
