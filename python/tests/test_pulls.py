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
        self.trainer = make()
        self.generator = make()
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

    inside = threading.Event()
    go_on = threading.Event()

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
    sides = Sides(Pausing)
    x = torch.ones(6)
    Pausing.inside.clear(), Pausing.go_on.clear()
    old = getattr(sides.trainer, method)(x)
    sides.step()
    with ThreadPoolExecutor() as threads:
        first = threads.submit(lambda: getattr(sides.generator, method)(x))
        assert Pausing.inside.wait(PATIENCE)
        with pytest.raises(DeadlineError, match="another thread to leave"):
            sides.subscriber.pull(timeout=1).get(PATIENCE)

        pull = sides.subscriber.pull()
        until(lambda: "generate" in vars(sides.generator))
        second = threads.submit(lambda: getattr(sides.generator, method)(x))
        assert sides.subscriber.version == 0
        Pausing.go_on.set()
        assert pull.get(PATIENCE) == 1 and torch.equal(first.result(), old)
        assert torch.equal(second.result(), getattr(sides.trainer, method)(x))


def compile_in_place(model):
    model.compile(backend="eager")
    return model


WRAPS = {
    "plain": lambda model: model,
    "saved method": lambda model: model.forward,
    "child of another": lambda model: nn.Sequential(nn.Identity(), *model),
    "compiled": lambda model: torch.compile(model, backend="eager", fullgraph=True),
    "compiled in place": compile_in_place,
    "compiled caller": lambda model: torch.compile(lambda x: model(x) + 0, backend="eager", fullgraph=True),
}


@pytest.mark.parametrize("wrap", WRAPS)
def test_threads_that_never_stop_computing_see_whole_versions_and_starve_no_pull(wrap):
    def make():
        return nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(6)))

    torch.compiler.reset()
    sides = Sides(make)
    x = torch.ones(1, 256)
    stop = threading.Event()
    model = WRAPS[wrap](sides.generator)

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
    until(lambda: torch._dynamo.eval_frame._stance.stance == "default")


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
    with pytest.raises(asyncio.TimeoutError):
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
    source = {"w": np.zeros(9)}
    dest = {"w": np.ones(9)}
    publisher = store.publisher("policy", source).get(PATIENCE)
    subscriber = store.subscriber("policy", dest).get()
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
def stalled_midway(kind=nn.Linear):
    """A pull that has begun to write, from a trainer that is suspended."""
    with proc_mesh(gpus=1, env={"ACTIX_RDMA_TRANSPORTS": "tcp"}).get(PATIENCE) as mesh:
        trainer = mesh.spawn("trainer", Worker).get(PATIENCE)
        generator = kind(6, 6)
        weights = {name: np.ones(tensor.shape, np.float32) for name, tensor in generator.state_dict().items()}
        on(trainer, lambda self: setattr(self, "publisher", store.publisher("policy", weights).get()))
        subscriber = store.subscriber("policy", generator).get(PATIENCE)
        pid = pid_of(trainer)
        subscriber.pull().get(PATIENCE)
        train(generator)

        # The pull looks at the module once it has its version.
        looking = threading.Event()
        go_on = threading.Event()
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
        uses = [lambda: pull.get(PATIENCE), lambda: output(generator), generator.state_dict]
        for use in *uses, subscriber.hold().__enter__:
            with pytest.raises(store.MixedError):
                use()

        successor = nn.Linear(6, 6)
        _publisher = store.publisher("policy", successor).get(PATIENCE)
        subscriber.pull().get(PATIENCE)
        assert torch.equal(output(generator), output(successor))


def test_a_language_model_generates_on_threads_from_one_version_each_time():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, tie_word_embeddings=True, eos_token_id=None, **sizes)
    sides = Sides(lambda: transformers.LlamaForCausalLM(config).eval())
    stop = threading.Event()

    def generate(model):
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(torch.tensor([[1, 2]]), **options).logits).numpy().tobytes()

    def keep_generating():
        seen = set()
        while not stop.is_set():
            seen.add(generate(sides.generator))
        return seen

    versions = {generate(sides.trainer)}
    with ThreadPoolExecutor() as threads:
        generating = [threads.submit(keep_generating) for _ in range(2)]
        try:
            for _ in range(60):
                sides.step()
                versions.add(generate(sides.trainer))
                sides.subscriber.pull().get(PATIENCE)
        finally:
            stop.set()
        seen = set().union(*(thread.result() for thread in generating))
    assert len(seen) > 1 and seen <= versions


class Handing(Pausing):
    """It uses its own parameter first, and then waits for other threads or takes a hold."""

    def with_helpers(self, _, x):
        hidden = x + self.offset
        self.pause()
        with ThreadPoolExecutor() as helpers:
            return helpers.submit(self.second, helpers.submit(self.first, hidden).result()).result()

    def with_a_hold(self, subscriber, x):
        hidden = x + self.offset
        self.pause()
        with subscriber.hold():
            return self.first(hidden)


@pytest.mark.parametrize("method", ["with_helpers", "with_a_hold"])
def test_a_call_that_has_begun_runs_to_its_end_whatever_it_waits_for(method):
    sides = Sides(Handing)
    x = torch.ones(6)
    Pausing.inside.clear(), Pausing.go_on.clear()
    old = getattr(sides.trainer, method)(sides.subscriber, x)
    sides.step()
    with ThreadPoolExecutor() as threads:
        call = threads.submit(getattr(sides.generator, method), sides.subscriber, x)
        assert Pausing.inside.wait(PATIENCE)
        pull = sides.subscriber.pull()
        until(lambda: method in vars(sides.generator))
        clones = copy.deepcopy(sides.generator), pickle.loads(pickle.dumps(sides.generator))
        Pausing.go_on.set()
        assert pull.get(PATIENCE) == 1 and torch.equal(call.result(), old)
    assert all(torch.equal(getattr(clone, method)(sides.subscriber, x), old) for clone in clones)


def test_a_method_that_is_called_during_a_write_waits_for_it():
    class Scoring(nn.Linear):
        def score(self):
            return self.weight.sum().item()

    with stalled_midway(Scoring) as (pid, generator, _, _), ThreadPoolExecutor() as threads:
        with pytest.raises(ValueError, match='"weight" is being filled'):
            store.put("weight", generator.weight)
        score = threads.submit(generator.score)
        os.kill(pid, signal.SIGCONT)
        assert score.result() == 36


def test_a_thread_inside_autocast_computes_with_a_pull_that_nobody_waits_for():
    sides = Sides()
    with torch.autocast("cpu"):
        sides.generator(torch.ones(6))
        sides.step()
        sides.subscriber.pull()
        until(lambda: sides.subscriber.version == 1)
        assert torch.equal(sides.generator(torch.ones(6)), sides.trainer(torch.ones(6)))


async def test_holds_nest_in_a_task_and_a_task_keeps_its_pull_going():
    sides = Sides()
    pull = sides.subscriber.pull_next()
    awaiting = asyncio.create_task(pull)
    await asyncio.to_thread(time_out, pull)
    async with sides.subscriber.hold():
        sides.step()
        await asyncio.to_thread(until, lambda: sides.subscriber._gate._state.name == "DRAINING")
        async with sides.subscriber.hold():
            assert not await asyncio.to_thread(sides.agree)
    assert await awaiting == 1 and sides.agree()


def test_a_pull_keeps_its_deadline_behind_another():
    sides = Sides()
    first = sides.subscriber.pull_next()
    with pytest.raises(DeadlineError, match="earlier pull"):
        sides.subscriber.pull(timeout=0.05).get(PATIENCE)
    assert first.cancel()


def test_a_scripted_module_follows_while_a_thread_calls_it():
    sides = Sides(lambda: torch.jit.script(nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))))
    stop = threading.Event()
    with ThreadPoolExecutor() as threads:
        calling = threads.submit(lambda: [output(sides.generator).shape for _ in iter(stop.is_set, True)])
        try:
            for _ in range(10):
                sides.step()
                sides.subscriber.pull().get(PATIENCE)
        finally:
            stop.set()
        assert calling.result() and sides.agree()
