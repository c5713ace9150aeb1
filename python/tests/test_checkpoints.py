"""State dicts as files."""

import argparse
import collections
import json
from pathlib import Path

import numpy as np
import pytest
from helpers import PATIENCE

from actix_mesh import store

torch = pytest.importorskip("torch")
from models import assert_same, nested  # noqa: E402


def round_trip(state, folder):
    store.save(state, folder / "model.safetensors").get(PATIENCE)
    return store.load(folder).get(PATIENCE)


async def test_a_state_dict_is_saved_and_loaded(tmp_path):
    source = nested()
    path = tmp_path / "model.safetensors"
    await store.save(source, path)
    with pytest.raises(TypeError, match="'hook' can't go in"):
        await store.save({"hook": print}, path)
    assert_same(await store.load(tmp_path), source)
    with pytest.raises(store.StoreError, match="no such file"):
        await store.load(tmp_path / "other.safetensors")
    reference = pytest.importorskip("safetensors.torch").load_file(path)
    assert_same(reference["model.1.bias"], source["model"]["1.bias"])


def test_a_file_with_a_header_of_format_1_loads_whole():
    saved = {
        "net": {"fc.weight": torch.arange(8.0).view(4, 2), "fc.bias": torch.tensor([0.25, -3], dtype=torch.float16)},
        "optimizer": {
            "state": {0: {"step": torch.tensor(5.0), "moments": torch.empty(0, 2)}},
            "param_groups": [{"lr": 3e-4, "betas": (0.8, 0.95), "params": [0], "foreach": None}],
        },
        "mixed": (torch.tensor([False, True]), [torch.tensor(-1), "naïve", b"\x00\xff", {1, 2}]),
        "epoch": 3,
    }
    assert_same(store.load(Path(__file__).with_name("data") / "format-1.safetensors").get(PATIENCE), saved)


def test_the_header_of_format_2_is_pinned_and_a_later_one_is_named(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    state = {"a": {1: np.ones(1, np.float32)}, "best": (float("inf"), torch.bfloat16)}
    round_trip(state, tmp_path)
    with safetensors.safe_open(tmp_path / "model.safetensors", "pt") as file:
        header = json.loads(file.metadata()["actix_mesh"])
    assert header == {
        "format": 2,
        "tree": {"dict": [["a", {"dict": [[1, "a.1"]]}], ["best", "best"]]},
        "values": {"best": {"tuple": [{"float": "inf"}, {"torch.dtype": "bfloat16"}]}},
        "arrays": ["a.1"],
    }

    for change, words in [
        ({"format": 3}, "format 3; load it with a later"),
        ({"values": {"best": {"torch.dtype": "load"}}}, "doesn't fit"),
        ({"values": {"best": {"numpy.array": ["O", [1], {"bytes": "AAAAAAAAAAA="}]}}}, "doesn't fit"),
        ({"arrays": ["absent"]}, "doesn't fit"),
    ]:
        safetensors.save_file({"a.1": torch.ones(1)}, tmp_path / "other", {"actix_mesh": json.dumps(header | change)})
        with pytest.raises(store.StoreError, match=words):
            store.load(tmp_path / "other").get(PATIENCE)


def test_plain_values_come_back_as_they_were(tmp_path):
    values = [float("inf"), -float("inf"), float("nan"), -0.0, 2**200, 1 + 2j, "\ud800\n", b"\0", bytearray(b"x")]
    values += [np.mean([1.0]), np.float32(0.1), np.int64(-3), np.bool_(True), np.str_("a"), np.dtype("<f2")]
    values += [np.array(["cat", "dog"]), np.arange(6).reshape(2, 3)[::-1], np.zeros(()), np.ones(2, ">i4").byteswap()]
    values += [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda", 1), Path("runs/a"), range(1, 9, 2), slice(3)]
    values += [collections.OrderedDict(a=1), collections.Counter([3, 3]), collections.defaultdict(list, a=[1])]
    values += [collections.deque([1], 5), {(1, 2): frozenset([3])}, {"float": "inf"}, argparse.Namespace(lr=0.1)]
    state = dict(enumerate(values))
    wanted = state | {18: state[18].astype("=i4")}
    assert_same(round_trip(state, tmp_path), wanted)


def test_training_goes_on_from_a_checkpoint_as_if_it_had_never_stopped(tmp_path):
    schedulers = torch.optim.lr_scheduler

    def start():
        model = torch.nn.Linear(3, 3)
        optimizer = torch.optim.AdamW(model.parameters())
        warm_up = [schedulers.LinearLR(optimizer, total_iters=2), schedulers.CosineAnnealingLR(optimizer, 9)]
        return {
            "model": model,
            "optimizer": optimizer,
            "warm_up": schedulers.SequentialLR(optimizer, warm_up, [2]),
            "steps": schedulers.MultiStepLR(optimizer, [4]),
            "plateau": schedulers.ReduceLROnPlateau(optimizer, patience=0),
        }

    def run(parts):
        for _ in range(3):
            loss = parts["model"](torch.randn(3) * np.random.rand()).square().sum()
            parts["optimizer"].zero_grad()
            loss.backward()
            for name in "optimizer", "warm_up", "steps":
                parts[name].step()
            parts["plateau"].step(loss.item())
        return parts["model"].weight

    first = start()
    second = start()
    run(first)
    state = {name: part.state_dict() for name, part in first.items()}
    loaded = round_trip(state | {"torch": torch.get_rng_state(), "numpy": np.random.get_state()}, tmp_path)
    wanted = run(first)

    for name, part in second.items():
        part.load_state_dict(loaded[name])
    torch.set_rng_state(loaded["torch"])
    np.random.set_state(loaded["numpy"])
    assert torch.equal(run(second), wanted)


def test_a_save_writes_the_values_at_the_call(tmp_path):
    tensor = torch.randn(1 << 22)
    wanted = tensor.clone()
    saving = store.save({"w": tensor}, tmp_path / "model.safetensors")
    tensor.zero_()
    saving.get(PATIENCE)
    assert torch.equal(store.load(tmp_path).get(PATIENCE)["w"], wanted)


def test_the_files_of_an_index_are_merged_and_a_leftover_is_named(tmp_path):
    files = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    parts = [{"model": {"a": torch.randn(2)}, "step": 4}, {"model": {"b": torch.randn(2)}, "best": 0.5}]
    for file, part in zip(files, parts, strict=True):
        store.save(part, tmp_path / file).get(PATIENCE)
    index = {"weight_map": {"model.a": files[0], "model.b": files[1]}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    wanted = {"model": parts[0]["model"] | parts[1]["model"], "step": 4, "best": 0.5}
    assert_same(store.load(tmp_path).get(PATIENCE), wanted)

    with pytest.raises(store.StoreError, match='"model.safetensors.index.json" and "model.safetensors"'):
        round_trip(wanted, tmp_path)
