"""Fused and stacked layouts, casts, FP8 and iterators, held against torch's own slicing and arithmetic."""

import copy
import random
import weakref
from types import SimpleNamespace

import pytest
from helpers import PATIENCE

from actix_mesh import store

torch = pytest.importorskip("torch")
from models import Net, assert_same, output, train  # noqa: E402

pytestmark = pytest.mark.usefixtures("running")


def pulled(name, weights, **options):
    subscriber = store.subscriber(name, weights, **options).get(PATIENCE)
    subscriber.pull().get(PATIENCE)
    return subscriber


def rank_of_fused(whole, dim, sections, rank, ranks, dtype):
    """A rank's one local tensor, which has its part of each section; that as shards; and what it should hold."""
    starts = [sum(sections[:index]) + rank * size // ranks for index, size in enumerate(sections)]
    sizes = [size // ranks for size in sections]

    def expected():
        return torch.cat([whole.narrow(dim, *span) for span in zip(starts, sizes, strict=True)], dim).to(dtype)

    local = torch.zeros_like(expected())
    shards = [
        store.Shard(box, whole.shape, [start * (axis == dim) for axis in range(whole.ndim)])
        for box, start in zip(local.split(sizes, dim), starts, strict=True)
    ]
    return local, store.Shards(shards), expected


@pytest.mark.parametrize("seed", range(12))
def test_fused_matrices_and_stacked_experts_are_resharded_at_both_ends(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = rng.choice([[120, 200], [4, 48, 100]])
    dim = rng.choice([len(shape) - 2, len(shape) - 1])
    sections = [12 * rng.randint(4, 12) for _ in range(rng.choice([2, 3]))]
    shape[dim] = sum(sections)
    whole = torch.randn(shape)

    ranks = rng.choice([1, 2, 3])
    trainers = [rank_of_fused(whole, dim, sections, rank, ranks, torch.float32) for rank in range(ranks)]
    publishers = [
        store.publisher("policy", {"fused": shards}, rank=rank, world_size=ranks).get(PATIENCE)
        for rank, (_, shards, _) in enumerate(trainers)
    ]

    dtype = rng.choice([torch.float32, torch.bfloat16, torch.float16])
    ranks = rng.choice([2, 4])
    generators = [rank_of_fused(whole, dim, sections, rank, ranks, dtype) for rank in range(ranks)]
    subscribers = [store.subscriber("policy", {"fused": shards}, cast=True).get() for _, shards, _ in generators]

    for _ in range(3):
        whole.normal_()
        for publisher, (local, _, expected) in zip(publishers, trainers, strict=True):
            local.copy_(expected())
            publisher.publish().get(PATIENCE)
        for subscriber, (local, _, expected) in zip(subscribers, generators, strict=True):
            subscriber.pull().get(PATIENCE)
            assert_same(local, expected())


def test_the_store_takes_shards_at_both_ends():
    whole = torch.randn(24, 10)
    local, shards, expected = rank_of_fused(whole, 0, [8, 16], 0, 1, torch.float32)
    local.copy_(expected())
    store.put("fused", shards).get(PATIENCE)
    store.put_state_dict({"fused": shards}, "model").get(PATIENCE)
    assert_same(store.get("fused").get(PATIENCE), whole)

    for get in lambda into: store.get("fused", into), lambda into: store.get_state_dict("model", {"fused": into}):
        local, shards, expected = rank_of_fused(whole, 0, [8, 16], 1, 2, torch.float32)
        get(shards).get(PATIENCE)
        assert_same(local, expected())


def test_shards_that_make_no_sense_are_refused(tmp_path):
    def rows(start, of=8):
        return store.Shard(torch.ones(4, 2), (of, 2), (start, 0))

    with pytest.raises(TypeError, match="one or more"):
        store.Shards([torch.ones(2)])
    with pytest.raises(ValueError, match="global shapes"):
        store.Shards([rows(0), rows(4, of=9)])
    with pytest.raises(ValueError, match="don't overlap"):
        store.publisher("policy", {"w": store.Shards([rows(0), rows(3)])}).get(PATIENCE)
    with pytest.raises(ValueError, match="same memory"):
        memory = torch.zeros(7, 2)
        pulled("policy", {"w": store.Shards(store.Shard(memory[at : at + 4], (8, 2), (at, 0)) for at in (0, 3))})
    with pytest.raises(ValueError, match="whole tensors"):
        store.save({"w": store.Shards([rows(0), rows(4)])}, tmp_path / "file").get(PATIENCE)


def test_views_that_overlap_under_different_names_are_refused_but_a_tensors_own_views_are_not():
    whole = torch.randn(4, 4)
    trained = {"q": whole, "k": torch.randn(4, 4), "transposed": whole.t(), "row": whole[1]}
    _publisher = store.publisher("policy", trained).get(PATIENCE)

    fused = torch.zeros(8, 4)
    for slipped in (
        {"q": fused[:4], "k": fused[3:7]},
        {"q": fused[:4], "row": fused[1], "k": fused[3:7]},
        {"q": store.Shard(fused[:3], (4, 4), (0, 0)), "k": store.Shard(fused[:1], (4, 4), (0, 0))},
    ):
        with pytest.raises(ValueError, match="same memory"):
            pulled("policy", slipped)
    assert not fused.any()

    weights = {"q": fused[:4], "k": fused[4:], "transposed": fused[:4].t(), "row": fused[1]}
    pulled("policy", weights)
    assert_same(weights, trained)


def test_a_missing_name_shows_the_nearest_and_those_left_over_are_reported_or_refused():
    weights = {f"layers.{layer}.{name}": torch.randn(3) for layer in range(30) for name in ("up", "down")}
    _publisher = store.publisher("policy", weights).get(PATIENCE)

    with pytest.raises(KeyError, match=r'nearest names are \["layers\.17\.down"'):
        pulled("policy", {"layers.17.dwn": torch.zeros(3)})

    most = {name: torch.zeros(3) for name in weights if name != "layers.4.up"}
    with pytest.raises(ValueError, match=r"layers\.4\.up"):
        pulled("policy", most, strict=True)
    assert not any(tensor.any() for tensor in most.values())
    assert pulled("policy", most).last_pull.untaken == ["layers.4.up"]


@pytest.mark.parametrize("side", ["trainer", "generator"])
def test_wrappers_are_seen_through_for_tensors_and_extra_state(side):
    models = {"trainer": Net(), "generator": Net()}
    models["trainer"].gain = 3.0
    wrapped = models | {side: torch.nn.DataParallel(torch.compile(models[side], backend="eager"))}

    _publisher = store.publisher("policy", wrapped["trainer"]).get(PATIENCE)
    pulled("policy", wrapped["generator"], strict=True)
    assert_same(output(models["generator"]), output(models["trainer"]))


def test_either_side_can_rename_or_leave_out():
    trainer = torch.nn.ModuleDict({"policy": Net(), "critic": torch.nn.Linear(2, 2)})
    trainer.policy.gain = 3.0
    generator = torch.nn.ModuleDict({"engine": Net(), "cache": torch.nn.Linear(2, 2)})

    def published(name):
        return name.replace("policy.", "shared.") if name.startswith("policy.") else None

    names = {name: name.replace("engine.", "shared.") for name in generator.state_dict()}
    _publisher = store.publisher("policy", trainer, rename=published).get(PATIENCE)
    pulled("policy", generator, rename=names | {"cache.weight": None, "cache.bias": None}, strict=True)
    assert_same(output(generator.engine), output(trainer.policy))

    with pytest.raises(ValueError, match="given twice"):
        store.publisher("other", trainer.critic, rename=lambda _: "same").get(PATIENCE)


def test_an_iterator_is_never_more_than_one_tensor_ahead():
    alive = weakref.WeakSet()

    def pairs(version):
        for layer in range(20):
            assert not alive
            tensor = torch.full((100, 100 + layer), float(version + layer))
            alive.add(tensor.untyped_storage())
            yield str(layer), tensor
            del tensor

    publisher = store.publisher("policy", pairs(0)).get(PATIENCE)
    weights = {str(layer): torch.empty(100, 100 + layer) for layer in range(20)}
    subscriber = pulled("policy", weights)

    for version in range(1, 4):
        publisher.publish(pairs(version)).get(PATIENCE)
        subscriber.pull().get(PATIENCE)
        assert all((tensor == version + int(name)).all() for name, tensor in weights.items())

    with pytest.raises(ValueError, match="used up"):
        publisher.publish().get(PATIENCE)


def test_a_function_gives_each_version_with_its_ties_and_one_that_fails_publishes_nothing():
    trainer, generator = Net(), Net()
    for model in trainer, generator:
        model.second.weight = model.first.weight
    trainer.gain = 3.0

    def gathered():
        for name, value in trainer.state_dict().items():
            yield name, copy.deepcopy(value)

    publisher = store.publisher("policy", gathered, deltas=True).get(PATIENCE)
    subscriber = pulled("policy", generator, strict=True)
    with publisher.update():
        train(trainer)

    def failing():
        yield "offset", torch.zeros(6)
        raise RuntimeError("the gather has failed")

    with pytest.raises(RuntimeError, match="gather"):
        publisher.publish(failing()).get(PATIENCE)
    with pytest.raises(TypeError, match="pairs of a name and a tensor"):
        publisher.publish(trainer.parameters()).get(PATIENCE)
    with pytest.raises(ValueError, match="no tensors"):
        publisher.publish(iter([])).get(PATIENCE)

    assert subscriber.pull().get(PATIENCE) == 1
    assert_same(output(generator), output(trainer))

    trainer.second.weight = torch.nn.Parameter(torch.randn(6, 6))
    publisher.publish().get(PATIENCE)
    with pytest.raises(ValueError, match="shares memory"):
        subscriber.pull().get(PATIENCE)
    assert subscriber.version == 1


def quantized_by_transformers(weight):
    """Its quantiser takes whole blocks only, so the edges are filled up with zeros."""
    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
    config = SimpleNamespace(weight_block_size=(128, 128), scale_fmt="float")
    quantizer = fp8.Fp8Quantize(SimpleNamespace(quantization_config=config))

    *_, rows, columns = weight.shape
    result = quantizer.convert({"w": torch.nn.functional.pad(weight, (0, -columns % 128, 0, -rows % 128))})
    return {"w": result["w"][..., :rows, :columns], "w_scale_inv": result["w_scale_inv"]}


def block_cuts(whole, dim, rng, step):
    """Shards that end at multiples of `step`, by rank."""
    size = whole.shape[dim]
    cuts = [0, *sorted(rng.randrange(0, size, step) for _ in range(rng.randint(0, 2))), size]
    return [
        store.Shard(whole.narrow(dim, start, end - start), whole.shape, [start * (a == dim) for a in range(whole.ndim)])
        for start, end in zip(cuts, cuts[1:], strict=False)
    ]


@pytest.mark.parametrize("seed", range(12))
def test_fp8_blocks_have_the_bits_of_transformers_under_resharding(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = [*rng.choice([[], [3]]), rng.choice([128, 300, 512]), rng.choice([100, 384, 700])]
    whole = torch.zeros(shape, dtype=rng.choice([torch.float32, torch.bfloat16, torch.float16]))

    shards = block_cuts(whole, rng.randrange(whole.ndim), rng, 128)
    publishers = [
        store.publisher("policy", {"w": shard}, fp8="w", rank=rank, world_size=len(shards)).get(PATIENCE)
        for rank, shard in enumerate(shards)
    ]

    got = {name: torch.empty_like(tensor).contiguous() for name, tensor in quantized_by_transformers(whole).items()}
    subscribers = [
        store.subscriber("policy", {name: shard}).get(PATIENCE)
        for name, tensor in got.items()
        for shard in block_cuts(tensor, rng.randrange(whole.ndim), rng, 1)
    ]

    for _ in range(3):
        # The sizes span all of FP8's range and beyond, and one block has only zeros.
        whole.copy_(torch.randn(shape) * 10 ** torch.empty(shape).uniform_(-6, 1))
        whole[..., :128, 128:256] = 0
        for publisher in publishers:
            publisher.publish().get(PATIENCE)
        for subscriber in subscribers:
            subscriber.pull().get(PATIENCE)
        assert_same(got, quantized_by_transformers(whole))


def test_what_fp8_can_not_hold_is_refused():
    half = store.Shard(torch.ones(100, 128), (200, 128), (100, 0))
    for weights, pattern, words in [
        ({"norm": torch.ones(128)}, "*", "only matrices"),
        ({"w": half}, "w", "multiples of 128"),
        ({"w": torch.ones(4, 4)}, ["*.weight"], "matches none"),
    ]:
        with pytest.raises(ValueError, match=words):
            store.publisher("policy", weights, fp8=pattern).get(PATIENCE)
