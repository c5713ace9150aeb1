"""Programs that use torch's distributed features on two ranks. Each gives values that no backend may change."""

import copy
import io
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel


def model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))


def batch(seed):
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(seed))


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def whole(module):
    return [
        (each.full_tensor() if isinstance(each, DTensor) else each).detach().clone() for each in module.parameters()
    ]


def train(module, steps=2, optimizer=None, seed=None):
    optimizer = optimizer or torch.optim.SGD(module.parameters(), lr=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        module(batch(10 * step + (dist.get_rank() if seed is None else seed))).square().mean().backward()
        optimizer.step()
    return whole(module)


def tensor_parallel(module, mesh):
    return parallelize_module(module, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", **options)


def compiled_ddp(rank):
    return train(compiled(DistributedDataParallel(model(rank))))


def compiled_ddp_with_the_python_reducer(rank):
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        return train(compiled(DistributedDataParallel(model(rank))))


def compiled_fsdp(rank):
    return train(compiled(fully_shard(model(), mesh=line())))


def compiled_tensor_parallelism(rank):
    return train(compiled(tensor_parallel(model(), line())), seed=0)


def compiled_collectives(rank):
    def traced(data, group):
        dist.all_reduce(data := data * dist.get_world_size(group) + group.rank(), group=group)
        gathered = functional.all_gather_single(data + rank, 0, group)
        return functional.reduce_scatter_single(gathered, "sum", 0, dist.group.WORLD) + 1

    def with_graph_breaks(data):
        dist.broadcast(data := data * 2, 1)
        dist.all_reduce(data, async_op=True).wait()
        dist.barrier()
        return data + 1

    results = [
        compiled(traced, fullgraph=True)(batch(rank), dist.new_group()),
        compiled(with_graph_breaks)(batch(rank)),
    ]

    # None of the backend's own code is compiled.
    from torch._dynamo.convert_frame import input_codes

    return results, [code().co_name for code in input_codes.seen if "actix_mesh/" in code().co_filename]


def compiled_code_waits_for_a_pending_collective(rank):
    with functional.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(data := torch.full((300_000,), rank + 1.0), async_op=True)
        return compiled(lambda data: functional.wait_tensor(data) * 2, fullgraph=True)(data)


def functional_collectives(rank):
    world = dist.group.WORLD
    data = batch(rank).requires_grad_()
    functional.all_to_all_single_autograd(data, None, None, world).square().sum().backward()

    results = functional.all_reduce_coalesced([batch(rank), batch(rank + 9)], "max", world)
    results += functional.all_gather_into_tensor_coalesced([batch(rank), batch(rank + 9)], world)
    results.append(functional.broadcast(batch(rank), 1, world))
    results.append(functional.permute_tensor(batch(rank).flatten(), [1, 0], world))

    # The result of a functional collective stands for a tensor that may not be there yet.
    dist.all_reduce(pending := functional.all_reduce(batch(rank), "sum", world))
    dist.all_gather_single(gathered := torch.empty(8, 8), functional.all_reduce(batch(rank), "max", world))
    return data.grad, [result + 0 for result in results], pending + 0, gathered


def collectives_with_gradients(rank):
    from torch.distributed.nn import functional as differentiable

    data = batch(rank).requires_grad_()
    parts = differentiable.all_gather(differentiable.all_reduce(data) * data)
    (differentiable.broadcast(sum(parts), 1) * rank).sum().backward()
    return data.grad


def coalescing(rank):
    inputs = [batch(rank), batch(rank + 9)]
    outputs = [torch.empty(8, 8), torch.empty(8, 8)]
    with dist._coalescing_manager():
        for data in inputs:
            dist.all_reduce(data)
    with dist._coalescing_manager(async_ops=True) as works:
        for output, data in zip(outputs, inputs, strict=True):
            dist.all_gather_single(output, data + rank)
    works.wait()
    return outputs


def objects(rank):
    got = [None, None]
    if rank:
        dist.recv_object_list(got, 0)
    else:
        dist.send_object_list([{"é": 1}, batch(0)], 1)
    return got if rank == 0 else (got[0]["é"], got[1])


def sparse_tensors(rank):
    dense = batch(rank) * (batch(rank + 9) > 0.5)
    tensors = [dense.to_sparse(), dense.to_sparse(1), (dense * rank).to_sparse(), torch.zeros(3).to_sparse()]
    tensors.append(torch.sparse_coo_tensor([[1, 1, rank]], [1, 2, 3], (4,), check_invariants=True))
    tensors.append(torch.ones(50_000).to_sparse())

    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    dist.all_reduce(dense)
    assert all(work.wait() for work in works)

    torch.manual_seed(0)
    embedding = DistributedDataParallel(nn.Embedding(10, 4, sparse=True))
    embedding(torch.tensor([rank, 5, 5])).square().sum().backward()
    return [tensor.to_dense() for tensor in [*tensors, embedding.module.weight.grad]], dense


def meta_tensors(rank):
    if rank:
        dist.all_reduce(torch.ones(3, device="meta"))
        dist.broadcast(torch.ones(3, device="meta"), 0)
    dist.all_reduce(data := batch(rank))
    return data


def complex_tensors(rank):
    def data():
        return torch.complex(batch(rank), batch(rank + 9))

    dist.all_reduce(total := data())
    # Ranks that agree on the dtype may differ in how they came by their tensors.
    dist.broadcast(viewed := torch.view_as_complex(torch.ones(3, 2)) if rank else data()[0, :3], 0)
    dist.broadcast(real := torch.ones(4, 8, 2) if rank else torch.view_as_real(data()), 0)
    with torch.inference_mode(rank == 1):
        dist.broadcast(inferred := data(), 0)
    return total, viewed, real, inferred.clone()


def ddp_options(rank):
    results = []
    for options in {"static_graph": True}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}:
        results.append(train(DistributedDataParallel(model(rank), **options), steps=3))

    replica = DistributedDataParallel(model(rank))
    with replica.no_sync():
        replica(batch(rank)).sum().backward()
    replica(batch(rank + 9)).sum().backward()
    results.append([parameter.grad.clone() for parameter in replica.parameters()])

    with replica.join():
        train(replica, steps=1 + 2 * rank)

    torch.save(replica, saved := io.BytesIO())
    saved.seek(0)
    return results, train(copy.deepcopy(replica)), train(torch.load(saved, weights_only=False))


def ddp_hooks(rank):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook, powerSGD_hook

    hooks = [(None, default_hooks.allreduce_hook), (None, default_hooks.fp16_compress_hook)]
    hooks.append(
        (post_localSGD_hook.PostLocalSGDState(None, dist.new_subgroups(1)[0], 1), post_localSGD_hook.post_localSGD_hook)
    )
    power = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
    hooks.append((power, powerSGD_hook.powerSGD_hook))

    results = []
    for state, hook in hooks:
        replica = DistributedDataParallel(model(rank))
        replica.register_comm_hook(state, hook)
        results.append(train(replica, steps=4))
    return results


def zero_redundancy(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    replica = DistributedDataParallel(model(rank))
    optimizer = ZeroRedundancyOptimizer(replica.parameters(), torch.optim.Adam, lr=0.01)
    trained = train(replica, optimizer=optimizer)
    optimizer.consolidate_state_dict(0)
    return trained, optimizer.state_dict()["state"] if rank == 0 else None


def pipelining(rank):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

    gradients = []
    for schedule in ScheduleGPipe, Schedule1F1B:
        stage = PipelineStage(part := model(rank), rank, 2, torch.device("cpu"))
        steps = schedule(stage, 4, loss_fn=nn.functional.mse_loss)
        steps.step(target=batch(1)) if rank else steps.step(batch(0))
        gradients.append([parameter.grad for parameter in part.parameters()])
    return gradients


def device_meshes(rank):
    mesh = init_device_mesh("cpu", (1, 2, 1), mesh_dim_names=("replicate", "shard", "tensor"))
    flat = mesh["replicate", "shard"]._flatten("data")
    hybrid = train(fully_shard(model(), mesh=mesh["replicate", "shard"]))
    both = train(fully_shard(tensor_parallel(model(), mesh["tensor"]), mesh=flat))

    rows = distribute_tensor(batch(rank)[:3], flat, [Shard(0)])
    summed = DTensor.from_local(batch(rank), flat, [Partial()])
    layouts = [
        each.redistribute(flat, [to]).to_local() + 0 for each in (rows, summed) for to in (Shard(1), Replicate())
    ]
    return hybrid, both, layouts


def broadcast_from_rank0(rank):
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    results = []
    for module in fully_shard(model(1), mesh=line()), DistributedDataParallel(model(1)):
        set_model_state_dict(module, {} if rank else model(2).state_dict(), options=options)
        torch.testing.assert_close(whole(module), whole(model(2)))
        results.append(get_model_state_dict(module, options=StateDictOptions(full_state_dict=True)))
    return results


def the_groups_own_methods(rank):
    world = dist.group.WORLD
    world.get_group_store().set(f"key of {rank}", "value")
    world.monitored_barrier(timedelta(seconds=300), wait_all_ranks=True)
    assert world.get_group_store().get(f"key of {1 - rank}") == b"value"

    backend = world._get_backend(torch.device("cpu"))
    devices = {device.type for device in world._device_types}
    return backend.rank(), backend.options._timeout.total_seconds(), world._has_hooks(), devices == {"cpu", "cuda"}


def short_forms_of_the_methods(rank):
    world = dist.group.WORLD
    long = timedelta(seconds=300)
    data = [batch(rank) for _ in range(5)]
    gathered = [[torch.zeros(4, 8), torch.zeros(4, 8)] for _ in range(2)]

    works = [
        world.allreduce(data[0], op=dist.ReduceOp.MAX, timeout=long),
        world.broadcast(data[1], root=1),
        world.scatter(data[2], [batch(8), batch(9)] if rank else [], 1, long),
        world.reduce_scatter(data[3], [batch(rank), batch(rank + 9)], dist.ReduceOp.MIN),
        world.reduce(data[4], 1, dist.ReduceOp.PRODUCT),
        world.allgather(gathered[0], batch(rank), timeout=long),
        world.gather(gathered[1] if rank else [], batch(rank), root=1),
        world.barrier(timeout=long),
    ]
    assert all(work.wait() for work in works)
    return data[: 4 + rank], gathered


def new_group_beside_a_device_id(rank):
    world = dist.group.WORLD
    gpu = torch.device("cuda", 0)
    with mock.patch.multiple(torch.accelerator, current_accelerator=lambda: gpu, device_count=lambda: 1):
        # A new group inherits the world's device, as it does beside NCCL.
        world.bound_device_id = gpu
        groups = [dist.new_group(), dist.new_group(backend="gloo"), dist.new_group(backend="actix_mesh")]
        world.bound_device_id = None

    data = batch(rank)
    for group in groups:
        dist.all_reduce(data, group=group)
    return data


def timeouts(rank):
    """Rank 1 makes none of these calls."""
    short = timedelta(milliseconds=50)
    groups = [dist.new_group() for _ in range(3)]
    if rank == 0:
        with pytest.raises(RuntimeError):
            dist.barrier(groups[0], timeout=short)
        with pytest.raises(RuntimeError, match=r"[Rr]anks? \[?1"):
            groups[1].monitored_barrier(short)

        groups[2].set_timeout(short)
        with pytest.raises(RuntimeError):
            dist.all_reduce(torch.ones(1), group=groups[2])
    dist.barrier()


PROGRAMS = [
    compiled_ddp,
    compiled_ddp_with_the_python_reducer,
    compiled_fsdp,
    compiled_tensor_parallelism,
    compiled_collectives,
    compiled_code_waits_for_a_pending_collective,
    functional_collectives,
    collectives_with_gradients,
    coalescing,
    objects,
    sparse_tensors,
    meta_tensors,
    complex_tensors,
    ddp_options,
    ddp_hooks,
    zero_redundancy,
    pipelining,
    device_meshes,
    broadcast_from_rank0,
    the_groups_own_methods,
    short_forms_of_the_methods,
    new_group_beside_a_device_id,
    timeouts,
]
