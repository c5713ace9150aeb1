"""Deaths, replacements and restarts, plain functions on procs, and errors that name the rank."""

import asyncio
import gc
import os
import pickle
import queue
import signal
import weakref

import pytest
from helpers import PATIENCE, Worker, crc, is_gone, noise, on, pid_of, run_python, until, write_script

from actix_mesh import _deaths
from actix_mesh.actor import Actor, ActorMesh, current_rank, endpoint, proc_mesh, this_proc
from actix_mesh.errors import ActorError, DeadlineError, DeliveryError, MeshError, SpawnError


class Keeper(Actor):
    """Its constructor waits while `hold` exists, and fails while `refuse` does."""

    def __init__(self, data, folder=None):
        self.data = data
        if folder:
            (folder / f"building-{os.getpid()}").touch()
            until(lambda: not (folder / "hold").exists())
            assert not (folder / "refuse").exists(), "told to refuse"

    @endpoint
    def describe(self):
        return current_rank().rank, crc(self.data), os.environ.get("SHARD")

    @endpoint
    def pid(self):
        return os.getpid()


def kill(actors, rank):
    pid = actors.slice(gpus=rank).pid.call_one().get(PATIENCE)
    os.kill(pid, signal.SIGKILL)
    return pid


@pytest.fixture
def three():
    with proc_mesh(gpus=3, env=lambda point: {"SHARD": f"s{point.rank}"}).get(PATIENCE) as procs:
        yield procs


def test_a_death_is_told_with_its_rank_and_cause_and_a_stop_is_not(three):
    data = noise(1000)
    keepers = three.spawn("keeper", Keeper, data).get(PATIENCE)
    told = queue.SimpleQueue()
    keepers.on_death(told.put)
    three.on_death(lambda _: 1 / 0)
    three.on_death(told.put).cancel()
    of_the_tail = three.slice(gpus=slice(1, 3)).next_death()
    assert three.deaths() == []

    # A stop is no death, even if another process asks for it.
    helper = three.slice(gpus=1).spawn("helper", Worker).get(PATIENCE)
    on(helper, lambda _, procs: procs.stop().get(), three.slice(gpus=0))

    kill(keepers, 2)
    death = told.get(timeout=PATIENCE)
    assert (death.actor, death.rank, dict(death.point), death.signal) == ("keeper", 2, {"hosts": 0, "gpus": 2}, 9)
    assert str(death) == "actor 'keeper' at hosts=0, gpus=2 (rank 2) has died: its process was killed by signal 9"
    assert of_the_tail.get(PATIENCE).rank == 1
    assert three.next_death().get(PATIENCE).proc == death.proc

    helper.run.broadcast(lambda _: os._exit(0))
    death = told.get(timeout=PATIENCE)
    assert (death.rank, death.exit_status, death.signal) == (1, 0, None)
    assert [death.rank for death in three.deaths()] == [1, 2]
    assert told.empty()


def test_a_replacement_has_the_ranks_environment_and_actors_in_every_slice(three):
    data = noise(100_000)
    keepers = three.spawn("keeper", Keeper, data).get(PATIENCE)
    tail = three.slice(gpus=slice(1, 3)).spawn("tail", Keeper, data).get(PATIENCE)
    earlier_slice = keepers.slice(gpus=2).describe
    copy = pickle.loads(pickle.dumps(keepers))

    stopped_elsewhere = three.spawn("elsewhere", Worker).get(PATIENCE)
    pickle.loads(pickle.dumps(stopped_elsewhere)).stop().get(PATIENCE)
    stopped_while_dead = three.spawn("late", Worker).get(PATIENCE)

    kill(keepers, 2)
    death = keepers.next_death().get(PATIENCE)
    stopped_while_dead.stop().get(PATIENCE)
    with pytest.raises(DeliveryError, match=r'describe\(\) of actor "keeper" at hosts=0, gpus=2 \(rank 2\)') as caught:
        earlier_slice.call_one().get(PATIENCE)
    again = pickle.loads(pickle.dumps(caught.value))
    assert (again.actor, again.rank, again.undelivered) == ("keeper", 2, True)

    # The second finds that its work is done.
    for replaced in [keepers.replace(death), three.replace(death)]:
        replaced.get(PATIENCE)
    pid = keepers.pid.call().get(PATIENCE).item(gpus=2)
    keepers.replace(death).get(PATIENCE)
    assert three.run(os.getpid).get(PATIENCE).item(gpus=2) == pid

    assert keepers.describe.call().get(PATIENCE).values() == [(rank, crc(data), f"s{rank}") for rank in range(3)]
    assert earlier_slice.call_one().get(PATIENCE) == (2, crc(data), "s2")
    assert tail.describe.call().get(PATIENCE).item(gpus=1) == (1, crc(data), "s2")
    assert three.deaths() == []
    for gone in (stopped_elsewhere, stopped_while_dead):
        with pytest.raises(DeliveryError, match="no actor has that name"):
            pid_of(gone.slice(gpus=2))

    with pytest.raises(DeliveryError, match="rank 2"):
        copy.describe.call().get(PATIENCE)
    with pytest.raises(SpawnError, match="only the process that spawned these procs"):
        copy.replace(2)
    with pytest.raises(SpawnError, match="this mesh is a copy"):
        copy.recovered().get(PATIENCE)
    with pytest.raises(ValueError, match="another mesh has told of this"):
        tail.replace(death)
    with pytest.raises(IndexError, match="no rank 3"):
        three.replace(3)

    # A proc that still runs is stopped first, which is no death.
    next_death = three.next_death()
    tail.replace(1).get(PATIENCE)
    assert is_gone(pid) and not next_death.done()
    assert earlier_slice.call_one().get(PATIENCE) == (2, crc(data), "s2")


def test_a_replacement_is_set_up_before_its_actors_are_built():
    class Reader(Actor):
        def __init__(self):
            self.seen = [os.environ.get(name) for name in ("RANK", "MASTER_PORT", "SEED", "ONCE")]

        @endpoint
        def read(self):
            return self.seen

    with proc_mesh(gpus=2).get(PATIENCE) as procs:
        procs.set_torchrun_env().get(PATIENCE)
        procs.set_up(lambda seed: os.environ.update(SEED=f"{seed + current_rank().rank}"), 40).get(PATIENCE)
        procs.run(lambda: os.environ.update(ONCE="1")).get(PATIENCE)
        readers = procs.spawn("reader", Reader).get(PATIENCE)

        procs.replace(1).get(PATIENCE)
        first, second = readers.read.call().get(PATIENCE).values()
        assert (first, second) == (["0", first[1], "40", "1"], ["1", first[1], "41", None]) and first[1]

        with pytest.raises(TypeError, match=r"use read.call\("):
            readers.read()


def test_the_loss_of_a_host_uses_up_no_restart():
    with proc_mesh(hosts=2).get(PATIENCE) as hosts:
        procs = hosts.slice(hosts=0).spawn_procs().get(PATIENCE)
        procs.restart_on_death(1)

        os.kill(procs.run(os.getppid).get(PATIENCE).item(), signal.SIGKILL)
        death = procs.next_death().get(PATIENCE)
        with pytest.raises(SpawnError, match="its host is gone too"):
            procs.recovered().get(PATIENCE)
        procs.replace(death, on=hosts.slice(hosts=1)).get(PATIENCE)

        next_death = procs.next_death()
        os.kill(procs.run(os.getpid).get(PATIENCE).item(), signal.SIGKILL)
        next_death.get(PATIENCE)
        procs.recovered().get(PATIENCE)
        procs.stop().get(PATIENCE)


def test_restarts_go_on_up_to_their_limit_and_failed_attempts_count(tmp_path):
    with proc_mesh(gpus=2).get(PATIENCE) as procs:
        keepers = procs.spawn("keeper", Keeper, b"", tmp_path).get(PATIENCE)
        told = queue.SimpleQueue()
        procs.on_death(told.put)
        keepers.restart_on_death(4)

        for _ in range(2):
            pid = kill(keepers, 1)
            assert told.get(timeout=PATIENCE).rank == 1
            keepers.recovered().get(PATIENCE)
            assert pid not in keepers.pid.call().get(PATIENCE).values()

        (tmp_path / "refuse").touch()
        kill(keepers, 1)
        assert told.get(timeout=PATIENCE).rank == 1
        with pytest.raises(SpawnError, match=r"\(rank 1\) is gone.* no restart left.* told to refuse") as caught:
            keepers.recovered().get(PATIENCE)
        assert "told to refuse" in caught.value.__cause__.message

        pids = [int(path.name.partition("-")[2]) for path in tmp_path.glob("building-*")]
        assert len(pids) == 2 + 4 and sum(not is_gone(pid) for pid in pids) == 1
        assert told.empty()

        (tmp_path / "refuse").unlink()
        procs.replace(1).get(PATIENCE)
        keepers.recovered().get(PATIENCE)


def test_a_stop_during_a_replacement_leaves_nothing(tmp_path):
    procs = proc_mesh(gpus=1).get(PATIENCE)
    keepers = procs.spawn("keeper", Keeper, b"", tmp_path).get(PATIENCE)

    def building():
        return {int(path.name.partition("-")[2]) for path in tmp_path.glob("building-*")}

    def begin_replacement():
        before = building()
        (tmp_path / "hold").touch()
        replaced = procs.replace(0)
        until(lambda: building() != before)
        return replaced

    replaced = begin_replacement()
    ActorMesh.stop(keepers).get(PATIENCE)
    (tmp_path / "hold").unlink()
    replaced.get(PATIENCE)
    procs.spawn("keeper", Keeper, b"", tmp_path).get(PATIENCE)

    replaced = begin_replacement()
    stopped = procs.stop()
    (tmp_path / "hold").unlink()
    stopped.get(PATIENCE)
    assert all(map(is_gone, building()))
    with pytest.raises((SpawnError, DeliveryError)):
        replaced.get(PATIENCE)
    with pytest.raises(SpawnError, match="has been stopped"):
        procs.replace(0).get(PATIENCE)


def test_waiting_for_a_death_can_be_given_up_and_holds_nothing(procs):
    copy = pickle.loads(pickle.dumps(procs))

    async def wait():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(copy.next_death(), 0.01)

    asyncio.run(wait())
    with pytest.raises(TypeError, match="await next_death"):
        copy.on_death(wait)

    roster = weakref.ref(copy._roster)
    copy = None
    gc.collect()
    assert roster() is None


def test_the_end_of_a_script_restarts_nothing(tmp_path):
    source = """
        from actix_mesh.actor import proc_mesh

        procs = proc_mesh(gpus=2).get()
        procs.on_death(print)
        procs.restart_on_death()
    """
    ended = run_python(write_script(tmp_path, source))
    assert ended.stdout + ended.stderr == ""


def test_a_plain_function_runs_on_every_proc(procs):
    async def scaled(factor):
        await asyncio.sleep(0)
        return factor * current_rank().rank

    def fail_on_last(function):
        assert current_rank().rank != len(procs) - 1, function

    data = noise(1000)
    sums = procs.run(crc, data)
    expected = crc(data)
    data[:] = 0
    assert sums.get(PATIENCE).values() == [expected] * len(procs)
    assert procs.run(scaled, factor=3).get(PATIENCE).values() == [3 * rank for rank in range(len(procs))]
    assert this_proc().run(os.getpid).get(PATIENCE).item() == os.getpid()

    with pytest.raises(
        ActorError, match="'fail_on_last#.* at hosts=0, gpus=1 .rank 1. raised AssertionError: why"
    ) as caught:
        procs.run(fail_on_last, function="why").get(PATIENCE)
    assert caught.value.actor.startswith("fail_on_last") and caught.value.rank == 1
    with pytest.raises(TypeError, match="run takes a function"):
        procs.run("ls")


def test_timeouts_name_the_ranks_that_have_not_answered(three, tmp_path):
    def hold_rank_1(*_):
        until(lambda: current_rank().rank != 1 or (tmp_path / "go").exists())

    class Slow(Actor):
        __init__ = hold_rank_1

    def comes_to_name(future, text):
        def does():
            with pytest.raises(DeadlineError) as caught:
                future.get(0)
            return f"{text} at hosts=0, gpus=1 (rank 1); the operation goes on" in str(caught.value)

        until(does)
        return future

    workers = three.spawn("worker", Worker).get(PATIENCE)
    futures = [
        comes_to_name(workers.run.call(hold_rank_1), 'from run() of actor "worker"'),
        comes_to_name(list(workers.run.stream(hold_rank_1))[-1], 'from run() of actor "worker"'),
        comes_to_name(workers.slice(gpus=1).run.call_one(hold_rank_1), 'from run() of actor "worker"'),
        comes_to_name(three.spawn("slow", Slow), 'from __init__() of actor "slow"'),
        comes_to_name(three.run(hold_rank_1), '"'),
    ]
    (tmp_path / "go").touch()
    for future in futures:
        future.get(PATIENCE)


def test_a_spawn_fails_if_a_rank_is_replaced_before_it_is_done(tmp_path):
    class Late(Actor):
        def __init__(self):
            until(lambda: current_rank().rank == 0 or (tmp_path / "go").exists())

    def only_rank_1_is_missing():
        with pytest.raises(DeadlineError) as caught:
            spawned.get(0)
        return "rank 0" not in str(caught.value)

    with proc_mesh(gpus=2).get(PATIENCE) as procs:
        spawned = procs.spawn("late", Late)
        until(only_rank_1_is_missing)
        procs.replace(0).get(PATIENCE)
        (tmp_path / "go").touch()

        with pytest.raises(MeshError, match=r"\(rank 0\).* replaced"):
            spawned.get(PATIENCE)
        assert not any(recipes.names() for recipes in procs._roster.recipes)
        procs.spawn("late", Late).get(PATIENCE)


def test_deaths_are_told_despite_finalizers_and_ctrl_c(tmp_path):
    source = """
        import gc, os, queue, sys, threading
        from actix_mesh import _deaths
        from actix_mesh.actor import proc_mesh

        procs = proc_mesh(gpus=2).get()
        pids = procs.run(os.getpid).get().values()
        told = queue.SimpleQueue()

        def interrupt(frame, event, function):
            if event == "c_return" and function.__name__ == "watch":
                raise KeyboardInterrupt

        sys.setprofile(interrupt)
        try:
            procs.next_death()
        except KeyboardInterrupt:
            print("interrupted")
        procs.on_death(told.put)

        # A collection may come at any point, such as in a new thread that has yet to say that it runs.
        gc.disable()
        cycle = [procs.next_death()]
        cycle.append(cycle)
        del cycle
        say = threading.Event.set
        threading.Event.set = lambda event: (gc.collect(), say(event))

        for pid in pids:
            os.kill(pid, 9)
            print(told.get(timeout=30).rank)
    """
    assert run_python(write_script(tmp_path, source)).stdout.split() == ["interrupted", "0", "1"]


def test_a_slice_looks_at_and_watches_only_its_own_procs(procs, monkeypatch):
    copy = pickle.loads(pickle.dumps(procs))
    asked = set()
    monkeypatch.setattr(_deaths, "end_of", asked.add)
    monkeypatch.setattr(_deaths, "watch", lambda proc, _: asked.add(proc))

    copy.slice(gpus=1).next_death()
    assert asked == {copy._roster.ids[1]}
