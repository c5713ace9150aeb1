"""Updates of one server that has a tiny Llama, by vLLM's own routes, from a trainer in this process."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import models
import pytest
import torch
from expected import assert_computes, assert_has, log_probabilities
from senders import sender_for
from servers import PATIENCE, Program, Server, wait_until

from actix_mesh import store

# Longer than a block of the KV cache, so that the prefix cache keeps some of it.
PROMPT = list(range(1, 151))
UP = "model.layers.1.mlp.up_proj.weight"
_numbers = itertools.count(1)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    models.llama(0).save_pretrained(folder)

    # Few requests fit in this cache, so that some get preempted.
    options = ["--skip-tokenizer-init", "--enable-prompt-tokens-details", "--num-gpu-blocks-override=6"]
    with Server(folder, *options) as server:
        yield server.ready()


class Feed:
    """A new one, which the engine has been told of."""

    def __init__(self, stack, served, engine):
        self.name = f"feed {next(_numbers)}"
        self._stack = stack
        engine.post("init_weight_transfer_engine", init_info={"address": served.address, "name": self.name})

    def publisher(self, weights, **options):
        return self._stack.enter_context(closing(store.publisher(self.name, weights, **options).get()))


@pytest.fixture
def feed(stack, served, engine):
    return Feed(stack, served, engine)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(16) as pool:
        yield pool


def fresh_model():
    return models.llama(next(_numbers))


def train(model):
    model.load_state_dict(fresh_model().state_dict())


def update(engine, **update_info):
    engine.post("start_weight_update")
    engine.post("update_weights", update_info=update_info)
    engine.post("finish_weight_update")


def refusal(engine, **update_info):
    response = engine.try_post("update_weights", update_info=update_info)
    assert not response.ok
    return response.json()["error"]["message"]


def request(tokens, prompt=PROMPT):
    options = dict(temperature=0, ignore_eos=True, return_token_ids=True, return_weight_versions=True)
    return dict(model="policy", prompt=prompt, max_tokens=tokens, **options)


def complete(engine, tokens=4, prompt=PROMPT):
    answer = engine.post("v1/completions", **request(tokens, prompt))
    choice = answer["choices"][0]
    versions = [span["version"] for span in choice["weight_versions"]]
    return choice["token_ids"], versions, answer["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("overlap", [False, True])
def test_no_request_gets_a_prefix_that_old_weights_computed(engine, feed, overlap):
    model = fresh_model()
    publisher = feed.publisher(model)

    for version in range(3):
        update(engine, version=version, overlap=overlap)
        assert_has(engine, model.state_dict())

        _, versions, cached = complete(engine)
        assert (versions, cached) == ([str(version)], 0)
        assert complete(engine)[2] > 0
        assert_computes(engine, log_probabilities(model))

        train(model)
        publisher.publish().get()


@pytest.mark.parametrize("overlap", [False, True])
def test_each_request_sees_one_version_while_updates_come_and_requests_are_preempted(engine, feed, pool, overlap):
    model = fresh_model()
    publisher = feed.publisher(model)
    update(engine)

    # Each grows into a second block, and there are not enough for all.
    prompts = [[number] * 120 for number in range(1, 25)]
    answers = [pool.submit(complete, engine, 40, prompt) for prompt in prompts]
    while not all(answer.done() for answer in answers):
        train(model)
        update(engine, version=publisher.publish().get(), overlap=overlap)

    seen = [answer.result()[1] for answer in answers]
    assert all(len(versions) == 1 for versions in seen) and len(set(map(tuple, seen))) > 1


@pytest.mark.parametrize("in_flight", ["wait", "keep", "abort"])
def test_a_running_request_ends_first_unless_the_caller_says_otherwise(engine, feed, in_flight):
    publisher = feed.publisher(fresh_model())
    publisher.publish().get()
    undisturbed = (["0"], "length")
    expected = {"wait": undisturbed, "keep": (["0", "1"], "length"), "abort": (["0"], "abort")}[in_flight]

    def is_as_expected():
        update(engine, version=0)
        finish = engine.begin_long_request()
        update(engine, version=1, in_flight=in_flight)

        # The request may have ended before the update came.
        choice = finish()
        outcome = [span["version"] for span in choice["weight_versions"]], choice["finish_reason"]
        assert outcome in (expected, undisturbed)
        return outcome == expected

    wait_until(is_as_expected)


def test_the_engine_serves_while_it_waits_for_a_version(engine, feed, pool):
    model = fresh_model()
    publisher = feed.publisher(model)
    update(engine)

    waiting = pool.submit(update, engine, version=1)
    for _ in range(10):
        assert complete(engine)[1] == ["0"]
    assert not waiting.done()

    train(model)
    publisher.publish().get()
    waiting.result(PATIENCE)
    assert_has(engine, model.state_dict())


def test_a_later_update_replaces_one_whose_version_never_comes(engine, feed, pool):
    feed.publisher(fresh_model())
    waiting = pool.submit(refusal, engine, version=99)

    # Nothing shows that it has arrived.
    wait_until(lambda: engine.try_post("update_weights", update_info={}) is not None and waiting.done())
    assert "a later update" in waiting.result()
    update(engine)
    assert engine.version() == "0"


def test_a_version_that_cant_be_had_changes_nothing(engine, feed):
    model = fresh_model()
    publisher = feed.publisher(model)
    update(engine)
    for _ in range(5):
        publisher.publish().get()

    assert "deadline" in refusal(engine, version=99, timeout=0.2)
    message = refusal(engine, version=1)
    assert "worker 0" in message and "No weight has changed" in message

    assert not engine.try_post("finish_weight_update", weight_version="1").ok
    assert complete(engine)[1] == ["0"]
    assert_has(engine, model.state_dict())


@pytest.mark.parametrize(
    ("update_info", "said"),
    [
        ({"verison": 1}, "no key 'verison'"),
        ({"version": "1"}, "whole number"),
        ({"version": True}, "whole number"),
        ({"version": -1}, "whole number"),
        ({"in_flight": "drain"}, '"wait", "keep" or "abort"'),
        ({"timeout": 0}, "seconds"),
    ],
)
def test_bad_update_info_is_refused_by_name(engine, feed, update_info, said):
    assert said in refusal(engine, **update_info)


@pytest.mark.parametrize(
    ("init_info", "said"),
    [
        ({"address": "127.0.0.1:1"}, 'needs "name"'),
        ({"name": "policy"}, "python -m actix_mesh serve"),
        ({"name": "policy", "address": "no port"}, "address"),
    ],
)
def test_bad_init_info_is_refused_and_the_feed_stays(engine, feed, init_info, said):
    feed.publisher(fresh_model())
    assert said in engine.try_post("init_weight_transfer_engine", init_info=init_info).json()["error"]["message"]
    update(engine)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"critic.weight": torch.ones(4)}, "critic"),
        ({"model.norm.weight": None}, "model.norm.weight"),
        ({"model.layers.1.self_attn.k_proj.weight": None}, "k_proj"),
        ({UP: torch.ones(1024, 256)}, "(1024, 256)"),
        ({UP: torch.ones(128, 256)}, "(128, 256)"),
        ({"model.layers.1.mlp.up_proj.bias": torch.ones(512)}, "up_proj.bias"),
        ({"model.layers.1.mlp.up_proj.base_layer.weight": torch.ones(1), UP: None}, "adapters"),
        # vLLM ignores the second name, which transformers doesn't know. So these are left to vLLM's own checks.
        ({"model.norm.weight": None, "model.rotary_emb.inv_freq": torch.ones(32)}, "model.norm.weight"),
        ({UP: None, "model.rotary_emb.inv_freq": torch.ones(32)}, "gate_up_proj"),
    ],
)
def test_tensors_that_dont_fit_the_model_change_nothing(engine, feed, change, said):
    model = fresh_model()
    publisher = feed.publisher(model)
    update(engine)

    other = fresh_model().state_dict() | change
    publisher.publish({name: tensor for name, tensor in other.items() if tensor is not None}).get()
    message = refusal(engine, version=1)
    assert "don't fit" in message and said in message and "No weight has changed" in message

    assert complete(engine)[1] == ["0"]
    assert_has(engine, model.state_dict())
    update(engine, version=publisher.publish().get())


def test_each_sender_gives_the_engine_its_own_feeds_weights(stack, served, engine):
    first, second = fresh_model(), fresh_model()
    senders = [sender_for(stack, f"feed {next(_numbers)}", model, [engine]) for model in (first, second)]
    assert senders[0].clients == []

    for sender, model in (senders[1], second), (senders[0], first):
        sender.send_weights()
        assert len(sender.clients) == 1
        assert_has(engine, model.state_dict())

    engine.call_workers("reload_weights")
    assert engine.version() == "default"


def test_wrappers_are_seen_through_and_adapters_come_merged(engine, feed):
    import peft

    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(fresh_model(), config)
    feed.publisher(torch.nn.DataParallel(model))

    update(engine)
    assert_has(engine, model.merge_and_unload().state_dict())


def test_a_type_that_a_pull_cant_convert_goes_through_host_memory(engine, feed):
    model = fresh_model().double()
    feed.publisher(model)

    update(engine)
    assert_has(engine, model.state_dict())


def test_a_users_pause_outlasts_an_update(engine, feed):
    feed.publisher(fresh_model())
    engine.post("pause")

    update(engine)
    assert engine.get("is_paused") == {"is_paused": True}
    engine.post("resume")
    assert complete(engine)[1] == ["0"]


@pytest.mark.parametrize("overlap", [False, True])
def test_an_update_refills_weights_that_a_sleep_has_discarded(engine, feed, overlap):
    model = fresh_model()
    publisher = feed.publisher(model, cast=torch.bfloat16, deltas=True)
    update(engine)
    publisher.publish().get()

    # A CPU worker keeps its memory, so this spoils it.
    engine.post("sleep?level=2")
    engine.post("weight_checker", action="reset")
    assert "asleep" in refusal(engine)

    engine.post("wake_up?tags=weights")
    update(engine, overlap=overlap)
    assert engine.get("is_sleeping") == {"is_sleeping": True}

    engine.post("wake_up?tags=kv_cache")
    assert complete(engine)[1] == ["1"]
    assert_has(engine, model.state_dict())


@pytest.mark.parametrize(("method", "said"), [("start", "No weight has changed"), ("finish", "mixed")])
def test_a_failure_in_vllms_own_steps_says_what_has_become_of_the_weights(engine, feed, method, said):
    feed.publisher(fresh_model())
    update(engine)

    engine.call_workers("fail_next", f"{method}_weight_update", "0")
    assert said in refusal(engine)
    update(engine)
    assert complete(engine)[1] == ["0"]


TRAINER = """
import sys, time, models
from actix_mesh import store
store.connect(sys.argv[1]).get()
publisher = store.publisher(sys.argv[2], models.llama(0), first_version=7).get()
time.sleep(3600)
"""


def test_nothing_is_served_from_a_pull_that_the_trainers_death_broke_off(stack, served, engine, feed):
    trainer = stack.enter_context(Program("-c", TRAINER, served.address, feed.name))
    update(engine, version=7)

    engine.call_workers("kill_before_next_read", str(trainer.process.pid))
    assert "mixed" in refusal(engine, version=7)
    assert engine.version() == "mixed"
    assert engine.try_post("v1/completions", **request(1)).status_code == 503
    engine.post("pause?mode=keep")
    assert engine.try_post("v1/completions", **request(1)).status_code == 503
    assert "mixed" in engine.try_post("resume").text

    model = fresh_model()
    feed.publisher(model)
    update(engine, version=0)
    assert complete(engine)[1] == ["0"]
    assert_has(engine, model.state_dict())
