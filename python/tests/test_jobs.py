"""Two torch jobs on one feed. Nothing but their process groups tells them apart."""

import pytest
from helpers import PATIENCE, Worker, on, run_python, until

from actix_mesh import store
from actix_mesh.actor import proc_mesh
from actix_mesh.errors import DeadlineError

torch = pytest.importorskip("torch")


@pytest.fixture(scope="module")
def workers():
    with proc_mesh(gpus=4, env={"GLOO_SOCKET_IFNAME": "lo"}).get(PATIENCE) as procs:
        store.initialize().get(PATIENCE)
        mesh = procs.spawn("ranks", Worker).get(PATIENCE)
        yield [mesh.slice(gpus=index) for index in range(4)]
        store.shutdown().get(PATIENCE)


def form_job(ranks, rendezvous):
    def join(self, rank):
        from torch.distributed.device_mesh import init_device_mesh

        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
        torch.distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
        self.mesh = init_device_mesh("cpu", (2,))

    for joining in [worker.run.call_one(join, rank) for rank, worker in enumerate(ranks)]:
        joining.get(PATIENCE)


def start_publisher(worker, feed, value, is_dtensor=False, **options):
    def start(self):
        from torch.distributed.tensor import DTensor, Shard

        rank, local = torch.distributed.get_rank(), torch.tensor([value])
        if is_dtensor:
            weight = DTensor.from_local(local, self.mesh, [Shard(0)])
        else:
            weight = store.Shard(local, (2,), (rank,))
            options.update(rank=rank, world_size=2)
        self.publisher = store.publisher(feed, {"w": weight}, **options).get()

    on(worker, start)


@pytest.mark.parametrize("is_dtensor", [True, False])
def test_a_restarted_job_never_publishes_with_a_rank_that_outlasted_the_crash(workers, tmp_path, is_dtensor):
    feed, old, new = f"policy-{is_dtensor}", workers[:2], workers[2:]
    form_job(old, tmp_path / "old")
    form_job(new, tmp_path / "new")
    weight = torch.zeros(2)
    subscriber = store.subscriber(feed, {"w": weight}, relay=False).get(PATIENCE)

    for rank in old:
        start_publisher(rank, feed, 1.0, is_dtensor)
    on(old[0], lambda self: self.publisher.close())

    start_publisher(new[0], feed, 2.0, is_dtensor)
    with pytest.raises(DeadlineError, match="of one job"):
        subscriber.pull(timeout=0.2).get()
    assert "the ranks are of 2 jobs" in run_python("-m", "actix_mesh", "status", store.address()).stdout

    start_publisher(new[1], feed, 2.0, is_dtensor)
    assert subscriber.pull().get(PATIENCE) == 0 and weight.tolist() == [2.0, 2.0]

    def is_refused(self):
        try:
            self.publisher.publish().get()
        except ValueError as error:
            return "another trainer has taken" in str(error)

    until(lambda: on(old[1], is_refused))
    subscriber.close()


def test_a_rank_that_forms_a_new_group_with_a_replacement_goes_on(workers, tmp_path):
    lost, survivor, replacement, _ = workers
    form_job([lost, survivor], tmp_path / "first")
    for rank in lost, survivor:
        start_publisher(rank, "replaced", 1.0)
    on(lost, lambda self: self.publisher.close())

    form_job([replacement, survivor], tmp_path / "second")
    start_publisher(replacement, "replaced", 2.0, first_version=1)
    on(survivor, lambda self: self.publisher.publish().get())

    weight = torch.zeros(2)
    subscriber = store.subscriber("replaced", {"w": weight}).get(PATIENCE)
    assert subscriber.pull().get(PATIENCE) == 1 and weight.tolist() == [2.0, 1.0]
    subscriber.close()


def test_ranks_of_two_groups_are_one_trainer_if_they_name_one_job(workers, tmp_path):
    form_job(workers[:2], tmp_path / "one")
    form_job(workers[2:], tmp_path / "other")
    start_publisher(workers[0], "named", 1.0, job="ours")
    start_publisher(workers[3], "named", 2.0, job="ours")

    weight = torch.zeros(2)
    subscriber = store.subscriber("named", {"w": weight}).get(PATIENCE)
    assert subscriber.pull().get(PATIENCE) == 0 and weight.tolist() == [1.0, 2.0]
    subscriber.close()

    with pytest.raises(ValueError, match="job is text"):
        store.publisher("named", {"w": weight}, job=7)
