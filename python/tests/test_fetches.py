"""A fetch leaves the model serving, and an apply changes it between two calls."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import PATIENCE

from actix_mesh import store
from actix_mesh.errors import DeadlineError

torch = pytest.importorskip("torch")
from models import Net, output, raw  # noqa: E402
from test_pulls import Sides  # noqa: E402

pytestmark = pytest.mark.usefixtures("running")


def test_a_fetch_changes_nothing_and_an_apply_needs_no_trainer():
    sides = Sides()
    before = output(sides.generator)
    sides.trainer.gain = 3.0
    sides.step()

    with sides.subscriber.hold():
        assert sides.subscriber.fetch().get(PATIENCE) == 1
        assert torch.equal(output(sides.generator), before) and sides.subscriber.version == 0

    sides.publisher.close()
    assert sides.subscriber.apply().get(PATIENCE) == 1
    assert sides.agree() and sides.subscriber.version == 1 and sides.subscriber.last_pull.seconds > 0


def test_an_apply_waits_for_a_hold_and_writes_nothing_behind_a_caller_who_gave_up():
    sides = Sides()
    sides.step()
    sides.subscriber.fetch().get(PATIENCE)

    held, go_on = threading.Event(), threading.Event()

    def request():
        with sides.subscriber.hold():
            held.set()
            go_on.wait(PATIENCE)

    thread = threading.Thread(target=request)
    thread.start()
    assert held.wait(PATIENCE)
    applying = sides.subscriber.apply()
    with pytest.raises(DeadlineError):
        applying.get(0.1)

    go_on.set()
    thread.join()
    assert sides.subscriber.version == 0 and not sides.agree()
    assert applying.get(PATIENCE) == 1 and sides.agree()


def test_no_request_sees_two_versions_and_each_version_moves_once():
    def make():
        return torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(8)))

    sides = Sides(make)
    x = torch.randn(64)
    expected = [sides.trainer(x)]
    done = threading.Event()

    def serve():
        answers = []
        while not done.is_set():
            with torch.no_grad():
                answers.append(sides.generator(x))
        return answers

    with ThreadPoolExecutor(3) as pool:
        requests = [pool.submit(serve) for _ in range(3)]
        try:
            for _ in range(20):
                sides.trainer.load_state_dict(make().state_dict())
                expected.append(sides.trainer(x))
                sides.publisher.publish().get(PATIENCE)
                sides.subscriber.fetch_next().get(PATIENCE)
                sides.subscriber.apply().get(PATIENCE)
                assert sides.subscriber.last_pull.bytes == 8 * 65 * 64 * 4
        finally:
            done.set()

    whole = {raw(answer) for answer in expected}
    seen = {raw(answer) for request in requests for answer in request.result()}
    assert seen and seen <= whole


async def test_an_apply_waits_for_a_fetch_only_if_it_has_nothing_new():
    sides = Sides()
    with pytest.raises(ValueError, match="fetch first"):
        await sides.subscriber.apply()

    both = asyncio.gather(sides.subscriber.fetch_next(), sides.subscriber.apply())
    sides.step()
    assert await both == [1, 1] and sides.agree()

    sides.step()
    await sides.subscriber.fetch_next()
    waiting = sides.subscriber.fetch_next()
    assert await sides.subscriber.apply() == 2 and sides.agree()

    sides.subscriber.close()
    with pytest.raises(asyncio.CancelledError):
        await waiting


def test_an_apply_follows_the_module_to_other_memory_and_other_types():
    sides = Sides()
    sides.step()
    sides.subscriber.fetch().get(PATIENCE)
    sides.generator.load_state_dict(Net().state_dict(), assign=True)
    assert sides.subscriber.apply().get(PATIENCE) == 1 and sides.agree()

    sides.trainer.double(), sides.generator.double()
    with pytest.raises(ValueError, match="fetch it again"):
        sides.subscriber.apply().get(PATIENCE)

    sides.publisher.publish().get(PATIENCE)
    sides.subscriber.fetch().get(PATIENCE)
    sides.subscriber.apply().get(PATIENCE)
    assert torch.equal(sides.generator.first.weight, sides.trainer.first.weight)


@pytest.mark.parametrize("relay", [None, True])
def test_a_fetch_takes_a_delta(relay):
    trainer, generator = torch.nn.Linear(512, 512), torch.nn.Linear(512, 512)
    publisher = store.publisher("policy", trainer, deltas=True).get(PATIENCE)
    subscriber = store.subscriber("policy", generator, relay=relay).get(PATIENCE)
    subscriber.pull().get(PATIENCE)

    for _ in range(3):
        trainer.weight.data[::50] += 1
        publisher.publish().get(PATIENCE)
        subscriber.fetch().get(PATIENCE)
        subscriber.apply().get(PATIENCE)
        assert torch.equal(generator.weight, trainer.weight)
        assert subscriber.last_pull.is_delta or (relay is None and subscriber.version == 1)
