"""Weight sync of modules on a GPU. See pretend_gpu.py for where these run."""

import threading

import pytest
from helpers import PATIENCE, crc, on, until
from pretend_gpu import GpuWorker, needs_gpu, needs_stand_in, needs_two_gpus, torch

from actix_mesh import store
from actix_mesh.actor import proc_mesh

pytestmark = needs_gpu
on_each_gpu = pytest.mark.parametrize("device", ["cuda:0", pytest.param("cuda:1", marks=needs_two_gpus)])


@pytest.fixture(scope="module")
def workers():
    store.initialize().get(PATIENCE)
    with proc_mesh(procs=2).get(PATIENCE) as mesh:
        workers = mesh.spawn("worker", GpuWorker).get(PATIENCE)
        yield workers.slice(procs=0), workers.slice(procs=1)
    store.shutdown().get(PATIENCE)


def mlp(layers=3):
    return torch.nn.Sequential(*(torch.nn.Linear(256, 128) for _ in range(layers)))


def on_host(model):
    return {name: tensor.cpu().clone() for name, tensor in model.state_dict().items()}


def publish(self, name, device, options):
    self.model = mlp().to(device)
    self.publisher = store.publisher(name, self.model, **options).get(PATIENCE)
    return on_host(self.model)


def subscribe(self, name, device, dtype):
    self.model = mlp().to(device, dtype)
    self.subscriber = store.subscriber(name, self.model, cast=True).get(PATIENCE)


def pull(self):
    self.subscriber.pull().get(PATIENCE)
    return on_host(self.model), self.subscriber.last_pull


def are_equal(got, expected):
    return all(torch.equal(got[name], tensor.to(got[name].dtype)) for name, tensor in expected.items())


@on_each_gpu
@pytest.mark.parametrize("direct", [False, True], ids=["snapshots", "direct"])
def test_a_commit_waits_for_the_current_stream_of_the_weights_gpu(workers, request, device, direct):
    def step(self, values):
        # The stream is not the one that the publisher was made on, and the current GPU may be another.
        with torch.cuda.stream(torch.cuda.Stream(device)), torch.cuda.device(0), self.publisher.update():
            for name, tensor in self.model.state_dict().items():
                self.gpu.fill_late(tensor, values[name])

    trainer, generator = workers
    on(trainer, publish, request.node.name, device, {"direct": direct})
    on(generator, subscribe, request.node.name, "cuda:0", torch.float32)

    on(trainer, step, values := on_host(mlp()))
    assert are_equal(on(generator, pull)[0], values)


@on_each_gpu
@pytest.mark.parametrize("is_apply", [False, True], ids=["pull", "apply"])
def test_a_pull_overwrites_nothing_that_queued_kernels_still_read(workers, request, device, is_apply):
    def pull_behind_kernels(self):
        weight = self.model[0].weight.detach()
        before = weight.cpu().clone()
        seen = [torch.zeros_like(weight) for _ in range(2)]
        if is_apply:
            self.subscriber.fetch().get(PATIENCE)
        torch.cuda.synchronize(device)

        def serve():
            with torch.cuda.stream(torch.cuda.Stream(device)):
                self.gpu.copy_late(seen[0], weight)

        # Neither stream existed when the subscriber was made, and one is another thread's.
        (server := threading.Thread(target=serve)).start()
        server.join()
        with torch.cuda.stream(torch.cuda.Stream(device)), torch.cuda.device(0):
            self.gpu.copy_late(seen[1], weight)
            (self.subscriber.apply() if is_apply else self.subscriber.pull()).get(PATIENCE)

        torch.cuda.synchronize(device)
        assert all(torch.equal(one.cpu(), before) for one in seen)
        return on_host(self.model)

    trainer, generator = workers
    values = on(trainer, publish, request.node.name, "cuda:0", {})
    on(generator, subscribe, request.node.name, device, torch.float32)
    assert are_equal(on(generator, pull_behind_kernels), values)


@pytest.mark.parametrize(("limit", "path"), [(None, "ipc"), ("1 GiB", "ipc"), (1e9, "ipc"), (0, "staged")])
def test_a_pull_tells_its_path_and_casts_as_torch_does(workers, request, limit, path):
    trainer, generator = workers
    values = on(trainer, publish, request.node.name, "cuda:0", {"device_memory_limit": limit})
    on(generator, subscribe, request.node.name, "cuda:0", torch.bfloat16)

    # The subscriber casts the first version, and the trainer the second.
    for _ in range(2):
        got, pulled = on(generator, pull)
        assert are_equal(got, values) and pulled.paths == {path: pulled.bytes}
        on(trainer, lambda self: self.publisher.publish().get(PATIENCE))


@needs_stand_in
def test_waits_do_not_grow_with_the_model_and_nothing_is_pageable(workers, request):
    def counted(self, action):
        names = "waits", "pageable bytes"
        before = [self.gpu.count(name) for name in names]
        action(self).get(PATIENCE)
        return [self.gpu.count(name) - count for name, count in zip(names, before, strict=True)]

    def start(self, make, name, layers, dtype, options):
        self.model = mlp(layers).to("cuda", dtype)
        self.party = make(name, self.model, **options).get(PATIENCE)

    trainer, generator = workers
    costs = []
    for layers in 2, 20:
        name = f"{request.node.name} {layers}"
        on(trainer, start, store.publisher, name, layers, torch.float32, {})
        on(generator, start, store.subscriber, name, layers, torch.bfloat16, {"cast": True})

        pulling = on(generator, counted, lambda self: self.party.pull())
        costs.append((pulling, on(trainer, counted, lambda self: self.party.publish())))

    assert costs[0] == costs[1] and [pageable for _, pageable in costs[0]] == [0, 0]


@pytest.mark.parametrize("limit", [0.5, -1.0, float("inf"), True, [1]])
def test_a_limit_that_is_no_number_of_bytes_is_refused(workers, limit):
    with pytest.raises(ValueError, match="bytes, or text such as"):
        store.publisher("refused", mlp(), device_memory_limit=limit).get(PATIENCE)


def test_a_detour_that_the_transport_does_not_see_is_told_too(workers, request):
    def sync_within_one_proc(self, name):
        publish(self, name, "cuda:0", {"device_memory_limit": 0})
        subscribe(self, name, "cuda:0", torch.float32)
        pulled = pull(self)[1]

        self.publisher.publish().get(PATIENCE)
        self.subscriber.fetch().get(PATIENCE)
        return list(pulled.paths), list(self.subscriber.last_pull.paths)

    assert on(workers[0], sync_within_one_proc, request.node.name) == (["staged"], ["staged"])


@pytest.mark.parametrize("source", ["cuda:0", "cpu"])
def test_a_pull_to_a_gpu_reports_its_progress(workers, request, source):
    def large(device):
        return {name: torch.randint(256, (5 << 20,), dtype=torch.uint8).to(device) for name in "abc"}

    def offer(self, name):
        weights = large(source)
        self.publisher = store.publisher(name, weights).get(PATIENCE)
        return {name: crc(tensor.cpu().numpy()) for name, tensor in weights.items()}

    def take(self, name):
        weights, seen = large("cuda:0"), []
        subscriber = store.subscriber(name, weights).get(PATIENCE)
        subscriber.pull(progress=lambda *numbers: seen.append(numbers)).get(PATIENCE)

        until(lambda: seen and seen[-1] == (15 << 20, 15 << 20))
        return {name: crc(tensor.cpu().numpy()) for name, tensor in weights.items()}

    trainer, generator = workers
    assert on(trainer, offer, request.node.name) == on(generator, take, request.node.name)
