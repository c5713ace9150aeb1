"""An update of `vllm serve`, by our backend and by each of vLLM's own ways that runs with no GPU.

The model is SmolLM2-135M-Instruct in bfloat16, and each step changes 2% of its elements, which suits `sparse_disk`.
Each way has a server of its own. They take turns within one run, and every server's weights are checked.

- The *update* lasts from the end of the trainer's step until an idle engine serves the new weights.
- The *pause* is what an update adds to the slowest of a client's one-token requests, which follow each other closely.

vLLM's ways are paused only for the part that needs it, and keep their files in memory. It prints a JSON row for each.
"""

import argparse
import importlib.util
import json
import os
import statistics
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager

import torch
from expected import assert_has
from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from servers import KV_CACHE_BYTES, SMOLLM, Server, Store
from transformers import AutoModelForCausalLM
from vllm.distributed.weight_transfer import HTTPVLLMWeightSyncClient, ModuleSource, WeightTransferTrainerFactory

CHANGED = 0.02
WARM_UP = 3
"""Rounds. Ours has a fresh snapshot to fill in each of its first few."""
SETTLING = 1.5
"""Seconds between two ways, since an engine's processes spin for one after their last call."""


@contextmanager
def paused(server):
    server.post("pause?mode=keep")
    yield
    server.post("resume")


def ours(stack, model, start, overlap=False):
    from actix_mesh.vllm import TrainerInitInfo

    server = start(SMOLLM)
    info = TrainerInitInfo(name=f"overlap={overlap}", rank=0, overlap=overlap, in_flight="keep")
    client = HTTPVLLMWeightSyncClient(server.url)
    return server, WeightTransferTrainerFactory.trainer_init(
        info, client=client, source=ModuleSource(model)
    ).send_weights


def checkpoint(stack, model, start):
    folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
    model.save_pretrained(folder)
    server = start(folder, "--skip-tokenizer-init", backend=None)

    def update():
        save_file({name: tensor.data for name, tensor in model.named_parameters()}, f"{folder}/model.safetensors")
        with paused(server):
            server.call_workers("reload_weights")

    return server, update


def sparse_disk(stack, model, start):
    from vllm.distributed.weight_transfer.sparse_disk_engine import SparseDiskTrainerInitInfo
    from vllm.distributed.weight_transfer.sparse_nccl_engine import SparseWeightPatch

    server = start(SMOLLM, backend="sparse_disk")
    info = SparseDiskTrainerInitInfo(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")), rank=0)
    sender = WeightTransferTrainerFactory.trainer_init(info, client=HTTPVLLMWeightSyncClient(server.url))
    sent = {name: tensor.data.flatten().clone() for name, tensor in model.named_parameters()}

    def patches():
        for name, tensor in model.named_parameters():
            now = tensor.data.view(-1)

            # This is several times as fast as torch's `nonzero`.
            differs = now.view(torch.int16).numpy() != sent[name].view(torch.int16).numpy()
            indices = torch.from_numpy(differs.nonzero()[0])
            sent[name][indices] = values = now[indices]
            yield SparseWeightPatch(name=name, indices=indices, values=values, full_shape=tuple(tensor.shape))

    def update():
        sender.publish(patches())
        with paused(server):
            sender.send_weights()

    return server, update


def connex(stack, model, start):
    from connex.rl.registry import RegistryServer
    from connex.rl.vllm_backend import ConnexTrainerInitInfo

    os.environ["CONNEX_ADVERTISE_IP"] = "127.0.0.1"
    registry = RegistryServer(host="127.0.0.1")
    stack.callback(registry.close)

    server = start(SMOLLM, backend="connex")
    client = HTTPVLLMWeightSyncClient(server.url)
    info = ConnexTrainerInitInfo(registry_url=f"http://127.0.0.1:{registry.port}", device="cpu", rank=0)
    pairs = [(name, tensor.data) for name, tensor in model.named_parameters()]
    sender = WeightTransferTrainerFactory.trainer_init(info, client=client, source=pairs)

    def update():
        version = sender.publish()
        with paused(server):
            client.start_weight_update()
            client.update_weights({"version": version})
            client.finish_weight_update()

    return server, update


def inproc(stack, model, start):
    """It crosses no process, and so shows the least that vLLM itself takes."""
    from vllm import LLM
    from vllm.distributed.weight_transfer import LLMWeightSyncClient
    from vllm.distributed.weight_transfer.inproc_engine import InprocTrainerInitInfo

    # Its worker would make `torch.set_num_threads` do nothing, after leaving this process one thread.
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": str(torch.get_num_threads())}
    llm = LLM(
        SMOLLM,
        dtype="bfloat16",
        enforce_eager=True,
        max_model_len=256,
        kv_cache_memory_bytes=KV_CACHE_BYTES,
        gpu_memory_utilization=0.1,
        distributed_executor_backend="uni",
        weight_transfer_config={"backend": "inproc"},
    )
    client = LLMWeightSyncClient(llm)
    info = InprocTrainerInitInfo(rank=0)
    return None, WeightTransferTrainerFactory.trainer_init(info, client=client, source=ModuleSource(model)).send_weights


WAYS = {
    "actix_mesh": ours,
    "actix_mesh, overlap": lambda *arguments: ours(*arguments, overlap=True),
    "checkpoint": checkpoint,
    "sparse_disk": sparse_disk,
    "connex": connex,
    "inproc": inproc,  # It changes the environment, so it comes last.
}
RIVALS = ["checkpoint", "sparse_disk", "connex"]


def step(model):
    for tensor in model.parameters():
        bits = tensor.data.view(torch.int16).view(-1)
        bits[torch.randint(len(bits), (int(len(bits) * CHANGED),))] ^= 1


def seconds_of(call):
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def pause_of(server, update):
    def ask():
        return seconds_of(lambda: server.post("v1/completions", model="policy", prompt=[1], max_tokens=1))

    usual = statistics.median(ask() for _ in range(7))
    updating = threading.Thread(target=update)
    updating.start()

    slowest = ask()
    while updating.is_alive():
        slowest = max(slowest, ask())
    return slowest - usual


def main(ranks, rounds, names):
    model = AutoModelForCausalLM.from_pretrained(snapshot_download(SMOLLM, allow_patterns="*.json"), dtype="bfloat16")

    # Its tensors are in the checkpoint's pages until they are copied.
    for tensor in model.parameters():
        tensor.data = tensor.data.clone()

    with ExitStack() as stack:
        os.environ["ACTIX_MESH_STORE"] = stack.enter_context(Store()).address

        def start(path, *options, **settings):
            return stack.enter_context(Server(path, f"--tensor-parallel-size={ranks}", *options, **settings)).ready()

        ways = {name: WAYS[name](stack, model, start) for name in names}
        updates = {name: [] for name in ways}
        pauses = {name: [] for name in ways}

        for _ in range(WARM_UP + rounds):
            step(model)
            for name, (_, update) in ways.items():
                time.sleep(SETTLING)
                updates[name].append(seconds_of(update))

            step(model)
            for name, (server, update) in ways.items():
                if server is not None:
                    time.sleep(SETTLING)
                    pauses[name].append(pause_of(server, update))
                    assert_has(server, model.state_dict())

    report(ranks, updates, pauses)


def report(ranks, updates, pauses):
    def warm(times):
        return round(statistics.median(times[WARM_UP:]) * 1000, 1) if times else None

    fastest = min((warm(updates[name]) for name in RIVALS if name in updates), default=None)
    for name, times in updates.items():
        row = dict(way=name, ranks=ranks, update_ms=warm(times), pause_ms=warm(pauses[name]))
        row["first_update_ms"] = round(times[0] * 1000)
        row["times_the_fastest_rival"] = fastest and round(fastest / warm(times), 2)
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=1, choices=[1, 3], help="the tensor-parallel size")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--way", action="append", choices=WAYS, help="only this one; it may be repeated")
    arguments = parser.parse_args()

    can_run = {"connex": importlib.util.find_spec("connex_rs") is not None, "inproc": arguments.ranks == 1}
    names = [name for name in WAYS if (name in arguments.way if arguments.way else can_run.get(name, True))]
    main(arguments.ranks, arguments.rounds, names)
