"""Separate programs on one host, which need no set-up."""

import os
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import programs
import pytest
from helpers import PATIENCE, Worker, noise, on, run_python, suspended, until
from programs import Program, free_address, status

from actix_mesh import store
from actix_mesh.actor import proc_mesh
from actix_mesh.errors import DeadlineError, MeshError


def serve(stack, address, env=None):
    return Program(stack, "-m", "actix_mesh", "serve", address, env=env)


@pytest.fixture
def address():
    """That of a store which is not up yet, and to which this process is attached."""
    address = free_address()
    store.connect(address).cancel()
    yield address
    store.shutdown().get()


def test_connect_waits_for_the_store_and_keys_that_died_with_it_fail_by_name(stack, address):
    with pytest.raises(DeadlineError, match=f"the store at {address}"):
        store.connect(address, timeout=0.2).get()

    connecting = store.connect(address)
    server = serve(stack, address)
    connecting.get(PATIENCE)
    store.put("greeting", b"hello").get(PATIENCE)
    assert store.address() == address and store.get("greeting").get(PATIENCE) == b"hello"

    server.kill()
    with pytest.raises(MeshError, match="greeting"):
        store.get("greeting", timeout=0.5).get()

    serve(stack, address)
    with pytest.raises(KeyError, match="greeting"):
        store.get("greeting").get(PATIENCE)


def test_the_variable_attaches_a_script_that_would_start_and_stop_its_own_store(stack, address):
    serve(stack, address)
    script = "from actix_mesh import store; store.initialize().get(); store.put('k', [1]).get(); store.shutdown().get()"
    run_python("-c", script, env={"ACTIX_MESH_STORE": f' "{address}" '})
    assert store.get("k").get(PATIENCE) == [1]


def test_another_program_attaches_to_a_process_that_called_initialize(running):
    value = noise(100_000)
    store.put("k", value).get(PATIENCE)

    script = f"from actix_mesh import store; store.connect({store.address()!r}).get()\n"
    run_python("-c", script + "store.put('copy', store.get('k').get()).get()")
    assert np.array_equal(store.get("copy").get(PATIENCE), value)


def test_procs_that_were_spawned_before_or_after_are_attached(stack):
    address = free_address()
    serve(stack, address)
    before = stack.enter_context(proc_mesh(gpus=1).get(PATIENCE))

    store.connect(address).get(PATIENCE)
    stack.callback(store.shutdown)
    store.put("k", 7).get(PATIENCE)

    for procs in before, stack.enter_context(proc_mesh(gpus=1).get(PATIENCE)):
        worker = procs.spawn("worker", Worker).get(PATIENCE)
        assert on(worker, lambda _: (store.address(), store.get("k").get(PATIENCE))) == (address, 7)


OWNER = """if True:
    import signal
    import numpy as np
    from actix_mesh import store
    from actix_mesh.rdma import RDMABuffer

    memory = np.arange(1000)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    store.put("old", old := RDMABuffer(memory)).get()
    print("up", flush=True)

    signal.sigwait([signal.SIGUSR1])
    store.exists("old").get()
    store.put("new", new := RDMABuffer(memory)).get()
    print("renewed", flush=True)
    signal.pause()
"""
READER = """if True:
    import os, signal, sys
    import numpy as np, pytest
    from actix_mesh import store
    from actix_mesh.errors import MeshError

    copy = np.zeros(1000, int)
    old = store.get("old").get()
    old.read_into(copy).get()

    os.kill(int(sys.argv[1]), signal.SIGSTOP)
    with pytest.raises(MeshError, match="silent for the liveness limit"):
        while True:
            old.read_into(copy).get()
    print("declared dead", flush=True)

    while not store.exists("new").get():
        pass
    with pytest.raises(MeshError):
        old.read_into(copy).get()
    store.get("new").get().read_into(copy := np.zeros(1000, int)).get()
    print(copy.sum(), flush=True)
"""


def test_a_proc_that_was_declared_dead_comes_back_and_its_old_handles_stay_dead(stack):
    address = free_address()
    env = {"ACTIX_MESH_LIVENESS": "1s", "ACTIX_MESH_STORE": address}
    serve(stack, address, env)
    owner = Program(stack, "-c", OWNER, env=env)

    def is_member():
        return owner.process.pid in [member["pid"] for member in status(address)["members"]]

    # Once it is listed, only the store's verdict takes it off the list.
    until(is_member)
    reader = Program(stack, "-c", READER, owner.process.pid, env=env)
    until(lambda: not is_member())
    owner.signal("SIGCONT")
    owner.signal("SIGUSR1")
    assert (owner.line(), reader.line()) == ("renewed\n", f"{sum(range(1000))}\n")


def test_a_new_generator_starts_from_a_peer_and_the_status_shows_it(stack, address):
    serve(stack, address)
    published = programs.weights_at(1)
    publisher = store.publisher("po\nlicy", published).get(PATIENCE)
    first = store.subscriber("po\nlicy", programs.weights_at(2)).get(PATIENCE)
    stack.callback(first.close)
    first.pull().get(PATIENCE)
    publisher.publish().get(PATIENCE)

    until(lambda: [one["lag"] for one in status(address)["feeds"][0]["subscribers"]] == [1])
    table = run_python("-m", "actix_mesh", "status", env={"ACTIX_MESH_STORE": address}).stdout
    assert 'feed "po\\nlicy": version 1, 1 of 1 ranks' in table and "loopback from trainer" in table

    publisher.close()
    with proc_mesh(gpus=1).get(PATIENCE) as procs:

        def start_late(self):
            weights = {name: np.zeros_like(tensor) for name, tensor in published.items()}
            self.subscriber = store.subscriber("po\nlicy", weights).get(PATIENCE)
            return self.subscriber.pull().get(PATIENCE), weights

        version, weights = on(procs.spawn("late", Worker).get(PATIENCE), start_late)
        assert version == 0 and all(np.array_equal(weights[name], published[name]) for name in published)
        until(lambda: "shm from peers" in run_python("-m", "actix_mesh", "status", address).stdout)


def test_a_pull_whose_trainer_dies_before_the_read_can_be_paused_and_ends_with_the_next(stack, address):
    serve(stack, address)
    start_trainer = partial(Program, stack, programs.__file__, "trainer", env={"ACTIX_MESH_STORE": address})
    trainer = start_trainer()
    weights = programs.weights_at(0)
    subscriber = store.subscriber("policy", weights).get(PATIENCE)
    stack.callback(subscriber.close)
    subscriber.pull().get(PATIENCE)

    with subscriber.hold():
        pulling = subscriber.pull()
        until(lambda: subscriber._gate._state.name == "DRAINING")
        trainer.kill()

    until(lambda: subscriber._gate.is_mixed and not subscriber._queue._current.is_writing)
    with pytest.raises(DeadlineError):
        pulling.get(0.1)

    start_trainer()
    pulling.get(PATIENCE)
    expected = programs.weights_at(int(weights["stamp"][0]))
    assert all(np.array_equal(weights[name], expected[name]) for name in expected)


def test_a_trainer_that_was_replaced_while_it_was_silent_stays_out(stack, address):
    serve(stack, address)
    old = Program(stack, programs.__file__, "trainer", env={"ACTIX_MESH_STORE": address})
    old.line()

    with suspended(old.process.pid):
        store.publisher("policy", programs.weights_at(1)).get(PATIENCE).close()
    assert old.process.wait(PATIENCE) == 1


def test_a_rank_that_counts_from_zero_again_never_joins_the_last_trainers_other_rank(stack, address):
    serve(stack, address)

    def start(rank, value):
        weights = {f"layer{rank}": np.full(10, value)}
        publisher = store.publisher("policy", weights, rank=rank, world_size=2).get(PATIENCE)
        stack.callback(publisher.close)
        publisher.publish().get(PATIENCE)
        return publisher

    old = [start(rank, 1) for rank in range(2)]
    until(lambda: status(address)["feeds"][0]["version"] == 1)
    old[0].close()
    start(0, 2)

    weights = {f"layer{rank}": np.zeros(10, int) for rank in range(2)}
    subscriber = store.subscriber("policy", weights).get(PATIENCE)
    stack.callback(subscriber.close)
    with pytest.raises(DeadlineError, match="rank 1 of 2"):
        subscriber.pull(timeout=0.2).get()

    start(1, 2)
    assert subscriber.pull().get(PATIENCE) == 1 and {*weights["layer0"], *weights["layer1"]} == {2}


def test_programs_end_in_silence_while_a_generator_waits(stack, address):
    serve(stack, address)
    env = {"ACTIX_MESH_STORE": address, "ACTIX_MESH_STOP_TIMEOUT": "1h"}
    start = "import numpy as np, time; from actix_mesh import store; weights = {'w': np.ones(4)}\n"
    subscriber = store.subscriber("policy", {"w": np.zeros(4)}).get(PATIENCE)
    stack.callback(subscriber.close)

    subscriber.fetch(1)
    trainer = "kept = store.publisher('policy', weights).get(); time.sleep(0.5)"
    assert run_python("-c", start + trainer, env=env).stderr == ""

    generator = "kept = store.subscriber('other', weights).get(); fetch = kept.fetch_next(); time.sleep(0.1)"
    assert run_python("-c", start + generator, env=env).stderr == ""


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_the_server_stops_cleanly(stack, name):
    server = serve(stack, free_address())
    server.signal(name)
    assert server.process.wait(PATIENCE) == 0


def test_mistakes_get_one_line_that_names_the_cure(stack):
    address = free_address()

    def refusal(*arguments, status=1, env=None):
        return run_python("-m", "actix_mesh", *arguments, status=status, env=env).stderr

    assert "is a store being served there?" in refusal("status", address)
    assert "a host and a port" in refusal("serve", "7000", status=2)
    assert "ACTIX_MESH_SECRET" in refusal("serve", "0.0.0.0:0")

    server = serve(stack, address)
    assert "end the program that has that port" in refusal("serve", address)
    assert "the secrets differ" in refusal("status", address, env={"ACTIX_MESH_SECRET": "another"})
    with suspended(server.process.pid):
        assert "didn't answer" in refusal("status", address, "--timeout", "200ms")

    with pytest.raises(ValueError, match="a host and a port"):
        store.connect("node1")
    with pytest.raises(TypeError, match="node1:7000"):
        store.connect(("node1", 7000))
    script = "from actix_mesh import store; store.address()"
    assert "store.connect()" in run_python("-c", script, status=1).stderr


@pytest.mark.skipif("RUST_PROGRAMS" not in os.environ, reason="needs the Rust programs, which python/test builds")
def test_feeds_keys_bytes_and_handles_cross_between_python_and_rust(stack):
    built = Path(os.environ["RUST_PROGRAMS"])
    env = {"ACTIX_MESH_STORE": free_address()}

    def start(*command):
        process = stack.enter_context(subprocess.Popen(command, env=os.environ | env))
        stack.callback(process.kill)
        return process

    rust = start(built / "examples/with_python")
    start(built / "actix-mesh-store", "serve", env["ACTIX_MESH_STORE"])
    run_python(Path(__file__).parents[2] / "examples/python/with_rust.py", env=env)
    assert rust.wait(PATIENCE) == 0
