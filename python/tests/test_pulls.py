"""A forward pass or a request sees one version, and weights don't change behind a caller who has stopped waiting."""

import asyncio
import copy
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from helpers import PATIENCE, Worker, on, pid_of, suspended, until

from actix_mesh import store
from actix_mesh.actor import Future, proc_mesh
from actix_mesh.errors import DeadlineError

torch = pytest.importorskip("torch")
from models import Net, output, train  # noqa: E402

nn = torch.nn
pytestmark = pytest.mark.usefixtures("running")


class Sides:
    def __init__(self, make=Net):
        self.trainer, self.generator = make(), make()
        self.publisher = store.publisher("policy", self.trainer).get(PATIENCE)
        self.subscriber = store.subscriber("policy", self.generator).get(PATIENCE)
        self.subscriber.pull().get(PATIENCE)

    def step(self):
        with self.publisher.update():
            train(self.trainer)

    def agree(self):
        return torch.equal(output(self.generator), output(self.trainer))


def pulls_have_stopped():
    return not any(thread.name == "actix-mesh-pull" for thread in threading.enumerate())


class Pausing(Net):
    """It stops in the middle of a call, until it is told to go on."""

    inside, go_on = threading.Event(), threading.Event()

    def pause(self):
        if threading.current_thread() is not threading.main_thread():
            self.inside.set()
            assert self.go_on.wait(PATIENCE)

    def forward(self, x):
        hidden = self.first(x + self.offset)
        self.pause()
        return self.second(hidden)

    def generate(self, x):
        hidden = self.first(x)
        self.pause()
        return self.second(self.first(hidden))


@pytest.mark.parametrize("method", ["__call__", "forward", "generate"])
def test_a_pull_waits_for_a_call_and_the_next_call_for_the_pull(method):
    sides, x = Sides(Pausing), torch.ones(6)
    Pausing.inside.clear(), Pausing.go_on.clear()
    old = getattr(sides.trainer, method)(x)
    sides.step()
    with ThreadPoolExecutor() as threads:
        first = threads.submit(lambda: getattr(sides.generator, method)(x))
        assert Pausing.inside.wait(PATIENCE)
        with pytest.raises(DeadlineError, match="another thread to leave Pausing"):
            sides.subscriber.pull(timeout=1).get(PATIENCE)

        pull = sides.subscriber.pull()
        until(lambda: any(name in vars(sides.generator) for name in ("forward", "generate")))
        second = threads.submit(lambda: getattr(sides.generator, method)(x))
        assert sides.subscriber.version == 0
        Pausing.go_on.set()
        assert pull.get(PATIENCE) == 1 and torch.equal(first.result(), old)
        assert torch.equal(second.result(), getattr(sides.trainer, method)(x))


@pytest.mark.parametrize("wrap", ["plain", "compiled", "compiled in place"])
def test_threads_that_never_stop_computing_see_whole_versions_and_starve_no_pull(wrap):
    def make():
        return nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(6)))

    sides, x, stop = Sides(make), torch.ones(1, 256), threading.Event()
    model = torch.compile(sides.generator, backend="eager") if wrap == "compiled" else sides.generator
    if wrap == "compiled in place":
        model.compile(backend="eager")

    def digest(model):
        with torch.no_grad():
            return model(x).numpy().tobytes()

    def keep_computing():
        seen = set()
        while not stop.is_set():
            seen.add(digest(model))
        return seen

    versions = {digest(model)}
    with ThreadPoolExecutor() as threads:
        computing = [threads.submit(keep_computing) for _ in range(2)]
        try:
            for _ in range(20):
                sides.step()
                versions.add(digest(sides.trainer))
                sides.subscriber.pull().get(PATIENCE)
        finally:
            stop.set()
        assert all(thread.result() <= versions for thread in computing)
    assert digest(model) == digest(sides.trainer)


def test_a_forward_pass_beside_a_pull_that_nobody_waits_for_is_of_one_version():
    sides = Sides()
    for _ in range(30):
        old = output(sides.generator)
        sides.step()
        sides.subscriber.pull()
        new = output(sides.trainer)
        while not torch.equal(got := output(sides.generator), new):
            assert torch.equal(got, old)


def test_between_pulls_a_model_has_nothing_of_ours():
    sides = Sides()
    assert vars(sides.generator).keys() == vars(Net()).keys() and not sides.generator._forward_pre_hooks
    for clone in copy.deepcopy(sides.generator), pickle.loads(pickle.dumps(sides.generator)):
        assert torch.equal(output(clone), output(sides.trainer))


def test_a_model_may_pull_from_its_own_method():
    class Follower(Net):
        def follow(self, subscriber):
            return subscriber.pull().get(PATIENCE)

    sides = Sides(Follower)
    sides.step()
    assert sides.generator.follow(sides.subscriber) == 1 and sides.agree()


def test_a_pull_between_forward_and_backward_trips_autograd():
    sides = Sides()
    for subscriber in sides.subscriber, store.subscriber("policy", sides.generator.state_dict()).get(PATIENCE):
        loss = sides.generator(torch.ones(6)).sum()
        subscriber.pull().get(PATIENCE)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def time_out(pull):
    with pytest.raises(TimeoutError):
        pull.get(timeout=0.05)


def interrupt(pull):
    def press(*_):
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGVTALRM, press)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(
                target=lambda: until(lambda: pull._pull.waiters) or os.kill(os.getpid(), signal.SIGVTALRM)
            ).start()
            pull.get(PATIENCE)
    finally:
        signal.signal(signal.SIGVTALRM, before)


@pytest.mark.parametrize("give_up", [time_out, interrupt])
@pytest.mark.parametrize("resume", ["get", "await", "poll"])
def test_a_pull_whose_wait_was_given_up_writes_nothing_until_the_next_wait(give_up, resume):
    sides = Sides()
    old = output(sides.generator)
    pull = sides.subscriber.pull_next()
    assert isinstance(pull, Future)
    give_up(pull)
    sides.step()
    assert sides.subscriber.next_available().get(PATIENCE) == 1
    until(pulls_have_stopped)
    assert not pull.done() and sides.subscriber.version == 0 and torch.equal(output(sides.generator), old)
    assert sides.subscriber.pull(0).get(PATIENCE) == 0, "it holds up no other"

    async def wait():
        return await pull

    while resume == "poll" and not pull.done():
        try:
            pull.get(timeout=0)
        except TimeoutError:
            continue
    assert (asyncio.run(wait()) if resume == "await" else pull.get(PATIENCE)) == 1 and sides.agree()


async def test_a_cancelled_pull_never_writes():
    sides = Sides()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(sides.subscriber.pull_next(), 0.05)
    task = asyncio.create_task(sides.subscriber.pull_next())
    task.cancel()
    pull = sides.subscriber.pull_next()
    assert pull.cancel()
    for cancelled in task, pull:
        with pytest.raises(asyncio.CancelledError):
            await cancelled
    sides.step()
    until(pulls_have_stopped)
    assert sides.subscriber.version == 0 and not sides.agree()


def test_pulls_run_in_the_order_of_their_calls_and_close_ends_those_that_wait():
    sides = Sides()
    sides.step()
    pulls = [sides.subscriber.pull(version) for version in (1, 0, 1, 0, 7)]
    assert pulls[3].get(PATIENCE) == sides.subscriber.version == 0
    sides.subscriber.close()
    with pytest.raises(ValueError, match="closed"):
        pulls[4].get(PATIENCE)


def test_a_hold_keeps_one_version_for_a_whole_request():
    source, dest = {"w": np.zeros(9)}, {"w": np.ones(9)}
    publisher, subscriber = store.publisher("policy", source).get(PATIENCE), store.subscriber("policy", dest).get()
    with subscriber.hold(), ThreadPoolExecutor() as threads:
        with pytest.raises(DeadlineError, match="hold"):
            threads.submit(lambda: subscriber.pull(timeout=1).get(PATIENCE)).result()
        pull = subscriber.pull()
        with subscriber.hold(), pytest.raises(ValueError, match="inside hold"):
            pull.get(PATIENCE)
        assert dest["w"].all()
    assert pull.get(PATIENCE) == 0 and not dest["w"].any()

    async def request():
        async with subscriber.hold():
            first = dest["w"].copy()
            await asyncio.sleep(0.001)
            assert (dest["w"] == first).all() and (first == subscriber.version).all()

    async def keep_requesting():
        while subscriber.version != 10:
            await request()

    async def follow():
        for version in range(1, 11):
            source["w"][:] = version
            await publisher.publish()
            await subscriber.pull()

    async def serve():
        await asyncio.gather(follow(), *(keep_requesting() for _ in range(5)))

    asyncio.run(serve())


@contextmanager
def stalled_midway():
    """A pull that has begun to write, from a trainer that is suspended."""
    with proc_mesh(gpus=1, env={"ACTIX_RDMA_TRANSPORTS": "tcp"}).get(PATIENCE) as mesh:
        trainer, generator = mesh.spawn("trainer", Worker).get(PATIENCE), nn.Linear(6, 6)
        weights = {name: np.ones(tensor.shape, np.float32) for name, tensor in generator.state_dict().items()}
        on(trainer, lambda self: setattr(self, "publisher", store.publisher("policy", weights).get()))
        subscriber, pid = store.subscriber("policy", generator).get(PATIENCE), pid_of(trainer)
        subscriber.pull().get(PATIENCE)
        train(generator)

        # The pull looks at the module once it has its version.
        looking, go_on = threading.Event(), threading.Event()
        generator.register_state_dict_pre_hook(lambda *_: looking.set() or go_on.wait(PATIENCE))
        pull = subscriber.pull()
        assert looking.wait(PATIENCE)
        with suspended(pid):
            go_on.set()
            until(lambda: subscriber.version is None)
            yield pid, generator, subscriber, pull


def test_a_wait_sees_a_pull_through_once_it_writes():
    with stalled_midway() as (pid, generator, _, pull):
        threading.Timer(0.2, os.kill, (pid, signal.SIGCONT)).start()
        assert pull.get(timeout=0.01) == 0 and (generator.weight == 1).all()


def test_mixed_weights_refuse_to_compute():
    with stalled_midway() as (pid, generator, subscriber, pull):
        os.kill(pid, signal.SIGKILL)
        for use in lambda: pull.get(PATIENCE), lambda: output(generator), subscriber.hold().__enter__:
            with pytest.raises(store.MixedError):
                use()

        successor = nn.Linear(6, 6)
        _publisher = store.publisher("policy", successor).get(PATIENCE)
        subscriber.pull().get(PATIENCE)
        assert torch.equal(output(generator), output(successor))
