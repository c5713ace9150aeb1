"""A 2-rank FSDP2 trainer's steps, bit for bit in `vllm serve`."""

import re
import signal
from pathlib import Path

import models
import pytest
from servers import SMOLLM, Program, Server, Store, free_port


def torchrun(*arguments):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    return Program(*launcher, f"--master-port={free_port()}", *arguments)


def train_and_check(stack, model, *options, source="ModuleSource"):
    store = stack.enter_context(Store())
    server = stack.enter_context(Server(model, *options)).ready()

    script = Path(__file__).with_name("fsdp_trainer.py")
    log = stack.enter_context(torchrun(script, model, store.address, server.url, source)).finish()
    print(*(line for line in log.splitlines() if "of its share" in line), sep="\n")
    assert log.count("of its share") == 3

    server.process.send_signal(signal.SIGTERM)
    log = server.finish()
    assert "all workers exited gracefully" in log and "force killing" not in log, log


@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_smollm_has_the_trainers_bits_after_each_step(stack, ranks):
    train_and_check(stack, SMOLLM, f"--tensor-parallel-size={ranks}")


@pytest.mark.slow
def test_a_model_with_experts_has_them_too(stack, tmp_path):
    models.qwen_moe(1).save_pretrained(tmp_path)
    train_and_check(stack, tmp_path, "--tensor-parallel-size=2", "--skip-tokenizer-init", source="OwnSource")


@pytest.mark.slow
def test_the_reward_rises_in_the_grpo_example(stack):
    store = stack.enter_context(Store())
    server = stack.enter_context(Server(SMOLLM)).ready()

    example = Path(__file__).parents[2] / "examples/python/grpo.py"
    log = stack.enter_context(torchrun(example, "--store", store.address, "--url", server.url)).finish(1500)

    first, last = re.search(r"mean reward: (\S+) at first, (\S+) at last", log).groups()
    assert float(last) > float(first) + 0.1


@pytest.mark.slow
def test_the_trainer_in_the_manual_runs(stack):
    store = stack.enter_context(Store())
    server = stack.enter_context(Server(SMOLLM)).ready()

    page = (Path(__file__).parents[2] / "docs/vllm.md").read_text()
    script = re.search(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)[1]
    script = script.replace("127.0.0.1:7000", store.address).replace("http://127.0.0.1:8000", server.url)

    stack.enter_context(Program("-c", script)).finish()
    assert server.version() == "2"
