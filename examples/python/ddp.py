"""Trains a small model with DistributedDataParallel on the actix_mesh backend.

torchrun --nproc-per-node 2 examples/python/ddp.py [--backend gloo] [--steps N] [--save FILE]
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import actix_mesh.torch  # noqa: F401 (registers the backend)


def train(steps: int) -> nn.Module:
    # Each rank has its own data and first weights. DDP replaces the weights with rank 0's.
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(nn.Linear(32, 256), nn.BatchNorm1d(256), nn.Tanh(), nn.Linear(256, 256), nn.Linear(256, 1))
    parallel = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(parallel.parameters(), lr=0.01, momentum=0.9)
    for step in range(1, steps + 1):
        inputs = torch.randn(64, 32)
        loss = nn.functional.mse_loss(parallel(inputs), inputs[:, :4].sum(dim=1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == 1 or step % 10 == 0:
            total = loss.detach()
            dist.all_reduce(total)
            if dist.get_rank() == 0:
                print(f"step {step}: loss {total / dist.get_world_size():.4f}")
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="actix_mesh", choices=["actix_mesh", "gloo"])
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--save", metavar="FILE", help="where rank 0 writes the trained state dict")
    args = parser.parse_args()

    dist.init_process_group(args.backend)
    model = train(args.steps)
    if args.save and dist.get_rank() == 0:
        torch.save(model.state_dict(), args.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
