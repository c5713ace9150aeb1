"""Weight sync follows the model, and not the addresses that it had at the start."""

import copy
import gc
import random
import threading
import weakref

import numpy as np
import pytest
from helpers import PATIENCE, noise

from actix_mesh import rdma, store

torch = pytest.importorskip("torch")
from models import Net, fuse, output, sleep_and_wake, train  # noqa: E402

nn = torch.nn
pytestmark = pytest.mark.usefixtures("running")


def pair(trainer, generator, name="policy", relay=None, **options):
    publisher = store.publisher(name, trainer, **options).get(PATIENCE)
    return publisher, store.subscriber(name, generator, relay=relay).get(PATIENCE)


def sync(publisher, subscriber):
    assert publisher.publish().get(PATIENCE) == subscriber.pull().get(PATIENCE)


@pytest.fixture(scope="module")
def one_rank():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


def replace_parameter(model):
    model.offset = nn.Parameter(torch.randn(6))


def replace_layer(model):
    model.first = nn.Linear(6, 6)


def replace_data(model):
    model.second.weight.data = torch.randn(6, 6)


def assign(model):
    model.load_state_dict(Net().state_dict(), assign=True)


def rebind_buffer(model):
    model.ema = 0.9 * model.ema + torch.randn(6)


def change_extra_state(model):
    model.gain = torch.rand(()).item()


def move(model):
    model.double().float()


def offload(model):
    saved = model.state_dict()
    model.to("meta").to_empty(device="cpu").load_state_dict(saved)


def share(model):
    model.share_memory()


def wrap_layer(model):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model.first = checkpoint_wrapper(model.first)


def step(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    model(torch.randn(2, 6)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


REPLACEMENTS = [replace_parameter, replace_layer, replace_data, assign, rebind_buffer, move, offload]
CHANGES = [*REPLACEMENTS, change_extra_state, share, wrap_layer, sleep_and_wake, step]


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.__name__)
@pytest.mark.parametrize("mode", [{}, {"deltas": True}, {"direct": True}], ids=["default", "deltas", "direct"])
def test_both_sides_follow_their_module(change, mode):
    trainer = Net()
    generator = Net()
    publisher, subscriber = pair(trainer, generator, **mode)
    subscriber.pull().get(PATIENCE)
    # A direct publisher's memory is exposed, and so can't be freed.
    for model in [generator] if mode.get("direct") and change is sleep_and_wake else [trainer, generator]:
        with publisher.update():
            change(model)
            train(trainer)
        subscriber.pull().get(PATIENCE)
        assert torch.equal(output(generator), output(trainer))


@pytest.mark.parametrize("seed", range(24))
def test_after_any_sequence_of_changes_a_pull_gives_the_trainers_outputs(one_rank, seed):
    from torch.distributed.fsdp import FSDPModule, fully_shard

    choices = random.Random(seed)
    torch.manual_seed(seed)
    trainer = Net()
    generator = Net()
    twin = Net()
    publisher, subscriber = pair(trainer, generator, deltas=choices.random() < 0.3, relay=True)
    follower = store.subscriber("policy", twin, relay=True).get(PATIENCE)
    committed = {0: output(trainer)}

    def shard(model):
        fully_shard(model.second, mesh=one_rank)
        fully_shard(model, mesh=one_rank)

    def rewrap(model):
        with torch.no_grad():
            torch.compile(model, backend="eager")(torch.ones(2, 6))

    def fail(model):
        with pytest.raises(ZeroDivisionError), publisher.update():
            step(model)
            raise ZeroDivisionError

    history = []
    for _ in range(25):
        model = choices.choice([trainer, generator])
        moves = [step, output, fail, rebind_buffer, change_extra_state]
        if not isinstance(model, FSDPModule):
            moves += [*(change for change in CHANGES if change is not share), shard, rewrap]
        else:
            moves += [move, sleep_and_wake]
        change = choices.choice(moves)
        history.append((change.__name__, model is trainer))
        change(model)

        if choices.random() < 0.5:
            committed[publisher.publish().get(PATIENCE)] = output(trainer)
        if choices.random() < 0.5:
            for puller, pulled_into in choices.sample([(subscriber, generator), (follower, twin)], 2):
                version = puller.pull().get(PATIENCE)
                assert version == max(committed) and torch.equal(output(pulled_into), committed[version]), history


def test_modules_whose_state_dicts_are_copies_go_through_them():
    trainer = fuse(Net())
    generator = fuse(Net())
    sides = pair(trainer, generator)
    for _ in range(2):
        train(trainer)
        sync(*sides)
        assert torch.equal(output(generator), output(trainer))


def test_what_a_module_derives_on_loading_is_derived_again():
    def cached():
        model = nn.Linear(6, 6)
        model.forward = lambda x: x @ model.transposed
        model.register_load_state_dict_post_hook(lambda model, _: setattr(model, "transposed", model.weight.T + 0))
        return model

    trainer = nn.Linear(6, 6, bias=True)
    generator = cached()
    sync(*pair(trainer, generator))
    assert torch.equal(generator.transposed, trainer.weight.T)


def test_a_change_of_type_or_of_names_on_both_sides_is_followed():
    trainer = Net()
    generator = Net()
    sides = pair(trainer, generator)
    trainer.double()
    with pytest.raises(ValueError, match="dtype is F64"):
        sync(*sides)
    for model in trainer, generator:
        nn.utils.parametrizations.weight_norm(model.double().first)
    sync(*sides)
    x = torch.randn(2, 6, dtype=torch.float64)
    assert torch.equal(generator(x), trainer(x))


def test_a_pull_inside_autocast_or_into_inference_tensors_is_computed_with():
    with torch.inference_mode():
        frozen = fuse(Net())
    trainer = fuse(Net())
    generator = fuse(Net())
    publisher, subscriber = pair(trainer, generator)
    store.subscriber("policy", frozen).get(PATIENCE).pull().get(PATIENCE)
    with torch.autocast("cpu"):
        generator(torch.ones(2, 6))
        sync(publisher, subscriber)
        assert torch.equal(output(generator), output(trainer)) and torch.equal(output(frozen), output(trainer))


def test_while_a_side_is_asleep_it_is_refused_and_nothing_is_lost():
    trainer = Net()
    generator = Net()
    publisher, subscriber = pair(trainer, generator)
    wanted = output(trainer)
    for model, call in (trainer, publisher.publish), (generator, subscriber.pull):
        storage = model.ema.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="'ema'.*resized to 0"):
            call().get(PATIENCE)
        storage.resize_(24)
    assert subscriber.pull().get(PATIENCE) == 0 and torch.equal(output(generator), wanted)


@pytest.mark.parametrize("give_up", [sleep_and_wake, move], ids=["freed", "moved"])
def test_a_relay_serves_after_its_pull_until_its_model_wants_the_memory(give_up):
    trainer = Net()
    models = [Net() for _ in range(3)]
    _publisher = store.publisher("policy", trainer).get(PATIENCE)
    first, second, third = (store.subscriber("policy", model, relay=True).get(PATIENCE) for model in models)
    # Earlier tests' publishers may still be letting go of theirs.
    gc.collect()
    exposures = rdma.stats()["exposures"]
    first.pull().get(PATIENCE), second.pull().get(PATIENCE)
    assert second.last_pull.relayed_bytes == second.last_pull.bytes > 0

    for model in models[:2]:
        give_up(model)
    assert rdma.stats()["exposures"] <= exposures
    third.pull().get(PATIENCE)
    assert third.last_pull.relayed_bytes == 0 and torch.equal(output(models[2]), output(trainer))


def test_neither_side_keeps_old_memory_alive():
    gc.disable()
    try:
        models = Net(), Net()
        sides = pair(*models)
        for _ in range(50):
            sync(*sides)
            for model in models:
                assert model.ema.untyped_storage().resizable()
                old = weakref.ref(model.ema.untyped_storage())
                rebind_buffer(model)
                assert old() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("change", REPLACEMENTS, ids=lambda change: change.__name__)
@pytest.mark.parametrize("is_trainer", [True, False])
def test_a_dict_that_its_module_has_left_behind_is_refused_until_it_is_updated(change, is_trainer):
    models = Net(), Net()
    dicts = [model.state_dict() for model in models]
    sides = pair(*dicts)
    change(models[not is_trainer])
    with pytest.raises(ValueError, match="has been left behind.*give the module itself"):
        sync(*sides)

    dicts[not is_trainer].update(models[not is_trainer].state_dict())
    sync(*sides)
    assert torch.equal(output(models[0]), output(models[1]))


def test_a_dict_may_outlive_its_module_and_have_its_entries_rebound():
    model = nn.Linear(2, 2)
    source = model.state_dict()
    dest = {"weight": np.zeros((2, 2), np.float32)}
    sides = pair(source, dest)
    del model
    for change in (lambda: source["weight"].add_(1)), (lambda: source.update(weight=torch.randn(2, 2))):
        change()
        dest["weight"] = dest["weight"].copy()
        sync(*sides)
        assert (dest["weight"] == source["weight"].numpy()).all()


def test_bare_dlpack_objects_and_memoryviews_are_weights_and_no_weights_are_refused():
    class Bare:
        def __init__(self, array):
            self.array = array

        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

    source = {"a": noise(9), "b": noise(9)}
    dest = {"a": Bare(noise(9)), "b": rdma.alloc(9)}
    sync(*pair({"a": Bare(source["a"]), "b": source["b"]}, dest))
    assert (dest["a"].array == source["a"]).all() and bytes(dest["b"]) == source["b"].tobytes()
    for start in store.publisher, store.subscriber:
        with pytest.raises(ValueError, match="no tensors"):
            start("empty", {"step": 3}).get(PATIENCE)
    with pytest.raises(KeyError, match='publishes no "c".*leave this one out'):
        sync(*pair(source, {"c": noise(9)}, "other"))


def test_a_commit_has_the_values_at_the_call_whatever_follows():
    source = {"tensor": torch.randn(1 << 22), "array": noise(1 << 22)}
    dest = copy.deepcopy(source)
    subscriber = store.subscriber("policy", dest).get(PATIENCE)
    publisher = None
    for _ in range(3):
        source["tensor"].normal_()
        source["array"] += 1
        wanted = copy.deepcopy(source)
        committing = publisher.publish() if publisher else store.publisher("policy", source)
        source["tensor"].data.zero_()
        source["array"] += 1
        publisher = publisher or committing.get(PATIENCE)
        subscriber.pull().get(PATIENCE)
        assert torch.equal(dest["tensor"], wanted["tensor"]) and (dest["array"] == wanted["array"]).all()


def test_steps_on_another_thread_tear_neither_a_pull_nor_a_commit():
    trainer, generator = (nn.ParameterList(torch.zeros(1 << 18) for _ in range(8)) for _ in range(2))
    publisher, subscriber = pair(trainer, generator)
    has_stepped = threading.Event()
    stop = threading.Event()

    @torch.no_grad()
    def keep_stepping():
        while not stop.is_set():
            for weight in trainer:
                weight.add_(1)
            has_stepped.set()

    thread = threading.Thread(target=keep_stepping)
    thread.start()
    try:
        assert has_stepped.wait(PATIENCE)
        for _ in range(5):
            assert subscriber.pull().get(PATIENCE) == 0 and not any(weight.any() for weight in generator)
        with pytest.raises(ValueError, match="changed by another thread during the commit"):
            for _ in range(1000):
                publisher.publish().get(PATIENCE)
    finally:
        stop.set()
        thread.join()
    assert subscriber.pull().get(PATIENCE) == publisher.version
