"""A trainer in the test's own process."""

import torch
from vllm.distributed.weight_transfer import HTTPVLLMWeightSyncClient, ModuleSource, WeightTransferTrainerFactory

from actix_mesh.vllm import TrainerInitInfo


def sender_for(stack, name, model, servers, **options):
    info = TrainerInitInfo(name=name, rank=0, **options)
    clients = [HTTPVLLMWeightSyncClient(server.url) for server in servers]
    source = ModuleSource(model) if isinstance(model, torch.nn.Module) else model
    sender = WeightTransferTrainerFactory.trainer_init(info, client=clients, source=source)
    stack.callback(sender.shutdown)
    return sender
