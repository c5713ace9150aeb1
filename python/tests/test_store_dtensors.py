"""Real DTensors, from a trainer of two ranks to a generator of three. Each side has its own gloo group."""

import contextlib

import pytest
from helpers import PATIENCE, Worker

from actix_mesh import store
from actix_mesh.actor import Actor, current_rank, endpoint, proc_mesh

torch = pytest.importorskip("torch")

# Each tensor's shape, and the dimension that the trainer and the generator shard it on. None replicates it.
MODEL = {
    "rows_to_columns": ((37, 1030), 0, 1),
    "columns_to_rows": ((64, 2048), 1, 0),
    "replicated_to_rows": ((10, 3), None, 0),
    "rows_to_replicated": ((5, 4, 3), 0, None),
    "too_short_for_every_rank": ((1, 2), 0, 1),
    "scalar": ((), None, None),
}


def whole(name, step):
    return torch.randn(MODEL[name][0], generator=torch.Generator().manual_seed(100 * step + list(MODEL).index(name)))


class Rank(Actor):
    def __init__(self, side, ranks, rendezvous):
        from torch.distributed.device_mesh import init_device_mesh

        torch.distributed.init_process_group("gloo", f"file://{rendezvous}", rank=current_rank().rank, world_size=ranks)
        self.side = side
        self.ranks = ranks
        self.mesh = init_device_mesh("cpu", (ranks,))
        self.weights = self.shards(step=99)

    def shards(self, step):
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor

        dims = {name: spec[self.side] for name, spec in MODEL.items()}
        placements = {name: [Replicate() if dim is None else Shard(dim)] for name, dim in dims.items()}
        return {name: distribute_tensor(whole(name, step), self.mesh, placements[name]) for name in MODEL}

    def set_step(self, step):
        for name, tensor in self.shards(step).items():
            self.weights[name].to_local().copy_(tensor.to_local())

    def holds(self, step):
        return all(torch.equal(self.weights[name].to_local(), t.to_local()) for name, t in self.shards(step).items())

    @endpoint
    def run(self, function):
        return function(self)


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    """Functions that run a function on every rank of the trainer, and of the generator."""
    folder = tmp_path_factory.mktemp("gloo")
    env = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with proc_mesh(gpus=2, env=env).get(PATIENCE) as two, proc_mesh(gpus=3, env=env).get(PATIENCE) as three:
        store.initialize().get(PATIENCE)
        starting = [
            two.spawn("trainer", Rank, 1, 2, folder / "two"),
            three.spawn("generator", Rank, 2, 3, folder / "three"),
        ]
        meshes = [future.get(PATIENCE) for future in starting]
        yield [lambda function, mesh=mesh: mesh.run.call(function).get(PATIENCE).values() for mesh in meshes]
        store.shutdown().get(PATIENCE)


def test_a_state_dict_is_resharded_by_the_store(sides):
    trainers, generators = sides
    trainers(lambda self: (self.set_step(1), store.put_state_dict({"model": self.weights, "step": 1}, "policy").get()))
    get = lambda self: store.get_state_dict("policy", {"model": self.weights, "step": 0}).get()["step"]  # noqa: E731
    assert generators(lambda self: (get(self), self.holds(1))) == [(1, True)] * 3
    fresh = store.get_state_dict("policy").get(PATIENCE)["model"]
    assert all(torch.equal(fresh[name], whole(name, 1)) for name in MODEL)


@pytest.mark.parametrize("options", [{"direct": True}, {}], ids=["direct", "snapshots"])
def test_weight_sync_reshards_them(sides, options):
    def subscribe(self):
        self.subscriber = store.subscriber(str(options), self.weights).get()

    def publish(self):
        self.publisher = store.publisher(str(options), self.weights, **options).get()

    def train(self):
        with self.publisher.update():
            self.set_step(10 + self.publisher.version + 1)

    def pull(self):
        version = self.subscriber.pull().get()
        needed = sum(tensor.to_local().nbytes for tensor in self.weights.values())
        return version, self.holds(10 + version), self.subscriber.last_pull.bytes <= 1.05 * needed

    trainers, generators = sides
    generators(subscribe)
    trainers(publish)
    for version in 1, 2:
        trainers(train)
        assert generators(pull) == [(version, True, True)] * 3


def test_a_model_under_fsdp_syncs_after_an_optimizer_step(sides):
    def train(self):
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(0)
        model = fully_shard(torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 3)), mesh=self.mesh)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        self.publisher = store.publisher("fsdp", model).get()
        for _ in range(2):
            model(torch.randn(4, 5)).square().sum().backward()
            with self.publisher.update():
                optimizer.step()
        return {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}

    trained = sides[0](train)[0]
    plain = {name: torch.randn_like(tensor) for name, tensor in trained.items()}
    assert store.subscriber("fsdp", plain).get(PATIENCE).pull().get(PATIENCE) == 2
    assert all(torch.equal(plain[name], trained[name]) for name in trained)


def test_a_partial_sum_is_refused(sides):
    def put(self):
        from torch.distributed.tensor import DTensor, Partial

        with pytest.raises(ValueError, match="'sum': .* redistribute it"):
            store.put("sum", DTensor.from_local(torch.ones(2), self.mesh, [Partial()]))

    sides[0](put)


def wrapped(self, kind, model):
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    if kind.startswith("fsdp1"):
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
        if kind.endswith("sharded"):
            model.set_state_dict_type(model, torch.distributed.fsdp.StateDictType.SHARDED_STATE_DICT)
        return model
    fully_shard(model.first, mesh=self.mesh)
    return fully_shard(model, mesh=self.mesh)


@pytest.mark.parametrize("kind", ["fsdp1", "fsdp1 sharded", "fsdp2", "fsdp2 after the start"])
def test_sharded_generators_compute_what_sharded_trainers_do(sides, kind):
    def start(self):
        from models import Net

        torch.manual_seed(self.side)
        self.model = Net() if "after" in kind else wrapped(self, kind, Net())
        own_rank = {"rank": current_rank().rank, "world_size": 2} if "after" in kind else {}
        if self.side == 1:
            self.publisher = store.publisher(kind, self.model, **own_rank).get()
        else:
            self.subscriber = store.subscriber(kind, self.model).get()
        if "after" in kind:
            wrapped(self, kind, self.model)

    def train(self):
        from models import output

        optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.model(torch.randn(4, 6)).square().mean().backward()
        with self.publisher.update():
            optimizer.step()
        optimizer.zero_grad()
        return output(self.model)

    def pull(self):
        from models import output

        self.subscriber.pull().get()
        return output(self.model)

    trainers, generators = sides
    trainers(start), generators(start)
    for _ in range(3):
        wanted = trainers(train)[0]
        assert all(torch.equal(got, wanted) for got in generators(pull))

    def pull_apart(self, versions):
        from models import output

        with contextlib.suppress(store.StoreError, ValueError):
            self.subscriber.pull(versions[current_rank().rank]).get()
        if kind.startswith("fsdp1"):
            # Its pulls are collectives, so none has written.
            assert self.subscriber.version == 3 and torch.equal(output(self.model), wanted)
        else:
            with pytest.raises(store.MixedError, match=r"from 2 to 3; .* pull\(3\)"):
                output(self.model)

    generators(lambda self: pull_apart(self, [2, 0, 2]))
    generators(lambda self: pull_apart(self, [3, 2, 3]))
    assert all(torch.equal(got, wanted) for got in generators(pull))


def test_a_lone_publisher_whose_model_is_then_sharded_is_refused(sides):
    def shard(self):
        from models import Net

        model = Net()
        publisher = store.publisher(f"lone {current_rank().rank}", model).get()
        wrapped(self, "fsdp2", model)
        with pytest.raises(ValueError, match="sharded over 2 ranks.*rank= and world_size="):
            publisher.publish().get()

    sides[0](shard)


def test_replicated_dtensors_under_different_keys_each_land(sides):
    def put(self):
        from torch.distributed.tensor import DTensor, Replicate

        rank = current_rank().rank
        tensor = DTensor.from_local(torch.ones(2), self.mesh, [Replicate()])
        store.put(f"tensor {rank}", tensor).get()
        store.put_state_dict({"w": tensor, "rank": rank}, f"dict {rank}").get()

    sides[0](put)
    assert store.get("tensor 1").get(PATIENCE).tolist() == [1, 1]
    assert [store.get_state_dict(f"dict {rank}").get(PATIENCE)["rank"] for rank in (0, 1)] == [0, 1]


def test_each_rank_of_fsdp_over_tensor_parallelism_gets_the_rows_that_it_holds(sides, tmp_path):
    def check(_):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import distribute_tensor
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

        mesh = init_device_mesh("cpu", (4, 2), mesh_dim_names=("dp", "tp"))
        for rows in 17, 16, 9, 3:
            whole = torch.arange(3.0 * rows).view(rows, 3)
            layer = torch.nn.Linear(3, rows, bias=False)
            layer.weight.data.copy_(whole)
            parallelize_module(layer, mesh["tp"], ColwiseParallel())
            sharded = fully_shard(layer, mesh=mesh["dp"]).weight.detach()
            # The same placements give this one other rows, where the cuts are uneven.
            for weight in sharded, distribute_tensor(whole.clone(), mesh, sharded.placements, src_data_rank=None):
                held = weight.to_local().clone()
                store.put("rows", weight).get()
                assert torch.equal(store.get("rows").get(), whole)
                weight.to_local().zero_()
                assert torch.equal(store.get("rows", weight).get().to_local(), held)

    def join(_):
        torch.distributed.init_process_group("gloo", f"file://{tmp_path}/eight", rank=current_rank().rank, world_size=8)

    with proc_mesh(gpus=8, env={"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}).get(PATIENCE) as procs:
        ranks = procs.spawn("rank", Worker).get(PATIENCE)
        for function in join, check:
            ranks.run.call(function).get(PATIENCE)


def test_a_sharded_optimizer_resumes_in_place_once_it_has_its_tensors(sides):
    def resume(self):
        from models import Net
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

        models = [wrapped(self, "fsdp2", Net()) for _ in range(2)]
        old, new = (torch.optim.Adam(model.parameters()) for model in models)
        models[0](torch.ones(6)).sum().backward()
        old.step()
        saved = get_optimizer_state_dict(models[0], old)
        store.put_state_dict({"offset": models[0].offset, "optimizer": saved}, "resume").get()

        with pytest.raises(ValueError, match="'optimizer' has no tensors yet.*get_optimizer_state_dict"):
            store.get_state_dict("resume", {"offset": models[1].offset, "optimizer": new.state_dict()}).get()
        got = store.get_state_dict("resume", {"optimizer": get_optimizer_state_dict(models[1], new)}).get()
        moments = [state["state"]["offset"]["exp_avg"].to_local() for state in (saved, got["optimizer"])]
        assert moments[0].any() and torch.equal(*moments)

    sides[0](resume)
