"""Engines that die, join, and have several workers."""

import logging
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import models
import pytest
import torch
from expected import assert_computes, assert_has, log_probabilities
from servers import SMOLLM, Program, Server, from_feed, wait_until
from transformers import AutoConfig, AutoModelForCausalLM
from vllm.distributed.weight_transfer import HTTPVLLMWeightSyncClient, ModuleSource, WeightTransferTrainerFactory

from actix_mesh import store
from actix_mesh.vllm import TrainerInitInfo, UpdateError

pytestmark = pytest.mark.slow


def sender_for(stack, name, model, servers, **options):
    info = TrainerInitInfo(name=name, rank=0, **options)
    clients = [HTTPVLLMWeightSyncClient(server.url) for server in servers]
    sender = WeightTransferTrainerFactory.trainer_init(info, client=clients, source=ModuleSource(model))
    stack.callback(sender.shutdown)
    return sender


def urls(sender):
    return [client.base_url for client in sender.clients]


@torch.no_grad()
def train(model):
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) * 0.01


def tokens(server):
    options = dict(model="policy", prompt=[1, 2, 3], max_tokens=8, temperature=0, return_token_ids=True)
    return server.post("v1/completions", **options)["choices"][0]["token_ids"]


def test_a_replica_dies_in_a_pull_and_a_new_one_joins_with_no_checkpoint(stack, served, tmp_path, caplog):
    survivor, victim = (stack.enter_context(Server(SMOLLM)) for _ in range(2))
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    sender = sender_for(stack, "elastic", model, [survivor.ready(), victim.ready()])
    sender.send_weights()

    witness = tmp_path / "unchanged"
    victim.call_workers("die_within_next_pull", str(witness))
    train(model)
    with caplog.at_level(logging.WARNING):
        sender.send_weights()

    assert victim.process.wait() == -signal.SIGKILL and int(witness.read_text()) > 0
    assert urls(sender) == [survivor.url] and f"{victim.url} is dropped" in caplog.text
    assert_has(survivor, model.state_dict())

    train(model)
    sender.send_weights()
    assert_has(survivor, model.state_dict())

    # It has the dead one's URL, and a folder with no weights.
    AutoConfig.from_pretrained(SMOLLM).save_pretrained(tmp_path)
    options = "--skip-tokenizer-init", *from_feed(served.address, "elastic")
    newcomer = stack.enter_context(Server(tmp_path, *options, port=victim.port)).ready()
    assert newcomer.version() == "3" and tokens(newcomer) == tokens(survivor)
    assert_has(newcomer, model.state_dict())

    def is_back():
        train(model)
        sender.send_weights()
        return newcomer.url in urls(sender)

    wait_until(is_back)
    for server in survivor, newcomer:
        assert server.version() == str(sender.version)
        assert_has(server, model.state_dict())


def test_replicas_start_from_the_feed_and_from_each_other_and_workers_stay_together(stack, served, tmp_path):
    model = models.llama(1)
    model.config.save_pretrained(tmp_path)
    options = "--skip-tokenizer-init", "--tensor-parallel-size=2", *from_feed(served.address, "peers")

    # It starts before the trainer.
    first = stack.enter_context(Server(tmp_path, *options))
    wait_until(lambda: first.log().count("Initializing model took") or first.process.poll())
    sender = sender_for(stack, "peers", model, [], overlap=True)
    sender.add(HTTPVLLMWeightSyncClient(first.ready().url))
    assert_has(first, model.state_dict())

    # One worker takes the version, and the other doesn't.
    train(model)
    sender.send_weights()
    first.call_workers("fail_next_write", "1")
    train(model)
    sender._publisher.publish().get()
    message = first.try_post("update_weights", update_info={}).json()["error"]["message"]
    assert "on worker 1: as the test has asked" in message and "worker 0" not in message and "mixed" in message
    assert first.try_post("v1/completions", model="policy", prompt=[1]).status_code == 503

    sender.send_weights()
    assert_has(first, model.state_dict())

    # An engine that lives and refuses is an error, and is not dropped.
    model.critic = torch.nn.Linear(2, 2)
    with pytest.raises(UpdateError, match=f"{first.url}.*worker 0, worker 1.*critic"):
        sender.send_weights()
    del model.critic
    sender.send_weights()
    assert urls(sender) == [first.url]

    version = sender.version
    sender.shutdown()
    second = stack.enter_context(Server(tmp_path, *options, backend=None)).ready()
    assert second.version() == str(version) and tokens(second) == tokens(first)
    assert_has(second, model.state_dict())

    # With no backend, vLLM's reload takes the latest version.
    train(model)
    stack.enter_context(closing(store.publisher("peers", model, first_version=100).get()))
    second.call_workers("reload_weights")
    assert second.version() == "100"
    assert_has(second, model.state_dict())


def test_a_model_that_vllm_cant_plan_goes_through_load_weights(stack, served, tmp_path):
    model = models.llama(1)
    model.save_pretrained(tmp_path)
    options = "--skip-tokenizer-init", *from_feed(served.address, "layerwise")

    sender = sender_for(stack, "layerwise", model, [])
    server = stack.enter_context(Server(tmp_path, *options, env={"VLLM_RELOAD_MODE": "layerwise"})).ready()
    assert_has(server, model.state_dict())

    sender.add(HTTPVLLMWeightSyncClient(server.url))
    for _ in range(2):
        train(model)
        sender.send_weights()
        assert_has(server, model.state_dict())
    assert "load plan" not in server.log()


def test_data_parallel_cores_that_share_experts_update_together(stack, served, tmp_path):
    model = models.qwen_moe(1)
    model.save_pretrained(tmp_path)
    options = "--skip-tokenizer-init", "--data-parallel-size=2", "--data-parallel-address=127.0.0.1"
    options += "--api-server-count=1", *from_feed(served.address, "joint")
    sender = sender_for(stack, "joint", model, [])

    # vLLM wants a NUMA node for each rank unless this is set, to anything.
    server = stack.enter_context(Server(tmp_path, *options, env={"VLLM_CPU_SIM_MULTI_NUMA": "0"})).ready()
    sender.add(HTTPVLLMWeightSyncClient(server.url))

    def assert_all_have_it():
        for _ in range(4):
            assert_computes(server, log_probabilities(model))

    assert_all_have_it()

    with ThreadPoolExecutor(4) as pool:
        answers = [pool.submit(tokens, server) for _ in range(24)]
        while not all(answer.done() for answer in answers):
            train(model)
            sender.send_weights()
    assert all(answer.result() for answer in answers)
    assert_all_have_it()

    assert "deadline" in server.try_post("update_weights", update_info={"version": 999, "timeout": 0.2}).text
    assert tokens(server)

    server.call_workers("fail_next_write", "1")
    assert "data-parallel rank 1" in server.try_post("update_weights", update_info={}).text
    for _ in range(4):
        assert server.try_post("v1/completions", model="policy", prompt=[1]).status_code == 503

    train(model)
    sender.send_weights()
    assert tokens(server)
    assert_all_have_it()


IN_PROCESS = """
import sys, models, torch
from actix_mesh import store
from actix_mesh.vllm import TrainerInitInfo
from vllm import LLM, SamplingParams
from vllm.distributed.weight_transfer import LLMWeightSyncClient, ModuleSource, WeightTransferTrainerFactory

store.initialize().get()
llm = LLM(
    sys.argv[1], dtype="float32", enforce_eager=True, max_model_len=256, kv_cache_memory_bytes=1 << 27,
    gpu_memory_utilization=0.1, skip_tokenizer_init=True, weight_transfer_config={"backend": "actix_mesh"},
    distributed_executor_backend=sys.argv[2],
)
model = models.llama(2)
info = TrainerInitInfo(address=store.address(), name="policy", rank=0)
sender = WeightTransferTrainerFactory.trainer_init(info, client=LLMWeightSyncClient(llm), source=ModuleSource(model))

prompt = list(range(1, 151))
for seed in 3, 4:
    model.load_state_dict(models.llama(seed).state_dict())
    sender.send_weights()
    [output] = llm.generate([{"prompt_token_ids": prompt}], SamplingParams(max_tokens=1, temperature=0))
    assert output.outputs[0].token_ids[0] == model(torch.tensor([prompt])).logits[0, -1].argmax()
    assert (output.num_cached_tokens, llm.get_weight_version()) == (0, str(sender.version))
print("it has followed")
"""


@pytest.mark.parametrize(("has_core_process", "executor"), [("1", "mp"), ("0", "uni")])
def test_an_llm_in_the_trainers_process_follows_it(stack, tmp_path, has_core_process, executor):
    models.llama(1).save_pretrained(tmp_path)
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": has_core_process}

    log = stack.enter_context(Program("-c", IN_PROCESS, tmp_path, executor, env=env)).finish()
    assert "it has followed" in log and "force killing" not in log, log
