"""Engines that die, join, and have several workers."""

import json
import logging
import signal
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import models
import pytest
import torch
from expected import assert_computes, assert_has, log_probabilities
from safetensors.torch import save_file
from senders import sender_for
from servers import SMOLLM, Program, Server, from_feed, wait_until
from transformers import AutoConfig, AutoModelForCausalLM
from vllm.distributed.weight_transfer import HTTPVLLMWeightSyncClient

from actix_mesh import store
from actix_mesh.vllm import UpdateError

pytestmark = pytest.mark.slow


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
    first.call_workers("fail_next", "start_weight_update", "1")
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


def test_an_engine_with_lora_takes_no_partial_update_and_recovers_from_a_failed_one(stack, served, tmp_path):
    model = models.llama(1)
    model.save_pretrained(tmp_path)
    server = stack.enter_context(Server(tmp_path, "--skip-tokenizer-init", "--enable-lora")).ready()
    weights = model.state_dict()
    sender = sender_for(stack, "lora", lambda: weights.items(), [server])

    # Only vLLM can judge a feed that has this name.
    unknown = {"model.rotary_emb.inv_freq": torch.ones(32)}
    partial = {name: tensor for name, tensor in weights.items() if "1.self_attn.k_proj" not in name}
    reshaped = weights | {"lm_head.weight": torch.ones(256, 1024)}

    for misfit, said in (partial, "No weight has changed"), (partial | unknown, "qkv_proj.*mixed"), (reshaped, "mixed"):
        weights = misfit
        with pytest.raises(UpdateError, match=said):
            sender.send_weights()

        train(model)
        weights = model.state_dict()
        sender.send_weights()
        assert_computes(server, log_probabilities(model))


@pytest.mark.parametrize("kind", ["gemma", "llama"])
def test_a_tied_engine_takes_a_head_only_if_it_equals_the_embedding(stack, served, tmp_path, kind):
    first, model = (getattr(models, kind)(seed, tie_word_embeddings=True) for seed in (1, 2))
    first.save_pretrained(tmp_path)

    # Some checkpoints have a tied head too, and vLLM then ties the model only after the load.
    if kind == "llama":
        copies = {name: tensor.clone() for name, tensor in first.state_dict().items()}
        save_file(copies, tmp_path / "model.safetensors")
    server = stack.enter_context(Server(tmp_path, "--skip-tokenizer-init")).ready()

    sender = sender_for(stack, f"tied {kind}", model, [server])
    sender.send_weights()
    assert_computes(server, log_probabilities(model))

    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    sender.send_weights()

    train(model)
    with pytest.raises(UpdateError, match="lm_head.*No weight has changed"):
        sender.send_weights()
    assert server.version() == "2"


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

    with ThreadPoolExecutor(2) as pool:
        # A failed update aborts nothing.
        finish = server.begin_long_request()
        update_info = {"version": 999, "timeout": 0.1, "in_flight": "abort"}
        assert "deadline" in server.try_post("update_weights", update_info=update_info).text
        assert finish()["finish_reason"] == "length"

        # A resume comes while one core waits for the other.
        server.post("pause?mode=keep")
        server.call_workers("delay_next_preparation", "1", str(tmp_path / "go"))
        updating = pool.submit(server.post, "update_weights", update_info={})
        wait_until((tmp_path / "go.awaited").exists)
        resuming = pool.submit(server.post, "resume")
        assert not wait([updating, resuming], timeout=0.5).done

        (tmp_path / "go").touch()
        assert updating.result() and resuming.result() and tokens(server)

    server.call_workers("fail_next", "start_weight_update", "1")
    assert "data-parallel rank 1" in server.try_post("update_weights", update_info={}).text
    for _ in range(4):
        assert server.try_post("v1/completions", model="policy", prompt=[1]).status_code == 503

    train(model)
    server.post("pause")
    sender.send_weights()
    server.post("resume")
    assert tokens(server)
    assert_all_have_it()


def test_data_parallel_cores_that_are_apart_need_a_named_version(stack, served, tmp_path):
    model = models.llama(1)
    model.save_pretrained(tmp_path)
    options = "--skip-tokenizer-init", "--data-parallel-size=2", "--data-parallel-address=127.0.0.1"
    server = Server(tmp_path, *options, "--api-server-count=1", env={"VLLM_CPU_SIM_MULTI_NUMA": "0"})
    sender = sender_for(stack, "apart", model, [stack.enter_context(server).ready()])

    train(model)
    sender.send_weights()
    assert server.version() == "1"
    assert_computes(server, log_probabilities(model))

    assert "name one" in server.try_post("update_weights", update_info={}).text
    server.call_workers("fail_next", "start_weight_update", "1")
    assert "Others may have the version" in server.try_post("update_weights", update_info={"version": 0}).text


def test_an_engine_whose_kv_connector_cant_forget_old_weights_refuses_updates(stack, served, tmp_path):
    model = models.llama(1)
    model.save_pretrained(tmp_path)
    storage = {"shared_storage_path": str(tmp_path / "kv")}
    connector = {"kv_connector": "ExampleConnector", "kv_role": "kv_both", "kv_connector_extra_config": storage}
    server = Server(tmp_path, "--skip-tokenizer-init", "--kv-transfer-config", json.dumps(connector))
    sender = sender_for(stack, "connected", model, [stack.enter_context(server).ready()])

    with pytest.raises(UpdateError, match="ExampleConnector can't clear its cache"):
        sender.send_weights()
    assert server.version() == "default" and tokens(server)


IN_PROCESS = """
import contextlib, sys, models, torch
from actix_mesh import store
from actix_mesh.vllm import TrainerInitInfo
from vllm import LLM, SamplingParams
from vllm.distributed.weight_transfer import LLMWeightSyncClient, ModuleSource, WeightTransferTrainerFactory

store.initialize().get()
llm = LLM(
    sys.argv[1], dtype="float32", enforce_eager=True, max_model_len=256, kv_cache_memory_bytes=1 << 27,
    gpu_memory_utilization=0.1, skip_tokenizer_init=True, weight_transfer_config={"backend": "actix_mesh"},
    distributed_executor_backend=sys.argv[2], worker_extension_cls="probes.Probes",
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

    # Mixed weights fail a request at once.
    llm.collective_rpc("fail_next", args=("finish_weight_update", 0))
    with contextlib.suppress(Exception):
        llm.update_weights({"update_info": {}})
    [output] = llm.generate([{"prompt_token_ids": prompt}])
    assert (output.outputs[0].finish_reason, llm.get_weight_version()) == ("error", "mixed")
print("it has followed")

# At exit vLLM allows 5 s, which a worker and then its core can take to end.
llm.llm_engine.engine_core.shutdown(timeout=60)
"""


@pytest.mark.parametrize(("has_core_process", "executor"), [("1", "mp"), ("0", "uni")])
def test_an_llm_in_the_trainers_process_follows_it(stack, tmp_path, has_core_process, executor):
    models.llama(1).save_pretrained(tmp_path)
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": has_core_process}

    log = stack.enter_context(Program("-c", IN_PROCESS, tmp_path, executor, env=env)).finish()
    assert "it has followed" in log and "force killing" not in log, log
