"""Under torchrun: trains a model with FSDP2, sends each step by vLLM's own API, and checks what the workers have.

fsdp_trainer.py MODEL STORE URL
"""

import copy
import sys
from unittest import mock

import torch
import torch.distributed as dist
from expected import assert_computes, assert_has, log_probabilities
from servers import Client, last_pulls, wait_until
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM
from vllm.distributed.weight_transfer import HTTPVLLMWeightSyncClient, ModuleSource, WeightTransferTrainerFactory

from actix_mesh.vllm import TrainerInitInfo

STEPS = 3


class OwnSource(ModuleSource):
    """Any other source than `ModuleSource` itself is asked for its shards and their placements."""


def check(server, address, trained, version):
    shares = assert_has(server, trained)
    assert server.version() == str(version)

    def pulls():
        found = [pull for pull in last_pulls(address, "policy") if pull["version"] == version]
        return len(found) == len(shares) and found

    read = max(pull["bytes"] for pull in wait_until(pulls))
    print(f"version {version}: a worker has read at most {read / min(shares):.4f} of its share", flush=True)
    assert read <= 1.05 * min(shares)


def main(path, address, url, source="ModuleSource"):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))

    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    reference = copy.deepcopy(model)
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    sender = WeightTransferTrainerFactory.trainer_init(
        TrainerInitInfo(address=address, name="policy", rank=rank, cast=torch.bfloat16),
        client=HTTPVLLMWeightSyncClient(url),
        source={"ModuleSource": ModuleSource, "OwnSource": OwnSource}[source](model),
    )

    torch.manual_seed(rank)
    for step in range(1, STEPS + 1):
        tokens = torch.randint(model.config.vocab_size, (1, 16))
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

        with mock.patch.object(DTensor, "redistribute", side_effect=AssertionError("a shard was gathered")):
            sender.send_weights()

        trained = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
        if rank == 0:
            # The cast alone moves SmolLM2's log probabilities as far as the engine's arithmetic may.
            reference.load_state_dict({name: tensor.bfloat16() for name, tensor in trained.items()})
            assert_computes(Client(url), log_probabilities(reference))
            check(Client(url), address, trained, step)

    sender.shutdown()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
