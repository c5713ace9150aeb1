"""Metrics, as a real Prometheus scrapes them, and reports of progress."""

import io
import json
import logging
import os
import shutil
import subprocess
import threading
import time
import urllib.parse
import urllib.request
from contextlib import suppress

import numpy as np
import pytest
from helpers import PATIENCE, crc, noise, on, pid_of, suspended, until
from programs import Program, free_address

from actix_mesh import metrics, store
from actix_mesh.actor import proc_mesh

PROMETHEUS = os.environ.get("PROMETHEUS") or shutil.which("prometheus")
FEED = 'the "best" \\ policy,\n{é}'
SIZE = 3_000_017


def fetch(url):
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    request = urllib.request.Request(url, headers={"X-Prometheus-Scrape-Timeout-Seconds": str(PATIENCE)})
    with without_proxy.open(request, timeout=PATIENCE) as answer:
        return answer.read().decode()


class Prometheus:
    """A server that scrapes one target, and nothing else."""

    def __init__(self, stack, folder, target):
        job = {"job_name": "mesh", "scrape_interval": "1s", "static_configs": [{"targets": [target]}]}
        (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))

        self.address = free_address()
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={self.address}"]
        self.process = stack.enter_context(subprocess.Popen([PROMETHEUS, *flags], cwd=folder))
        stack.callback(self.process.kill)

    def values(self, query):
        """In ascending order. There are none while it starts."""
        assert self.process.poll() is None
        with suppress(OSError):
            answer = json.loads(fetch(f"http://{self.address}/api/v1/query?query={urllib.parse.quote(query)}"))
            return sorted(float(series["value"][1]) for series in answer["data"]["result"])
        return []

    def expect(self, query, expected):
        deadline = time.monotonic() + PATIENCE / 5
        while (values := self.values(query)) != expected:
            assert time.monotonic() < deadline, f"{query} is {values}, not {expected}"
            time.sleep(0.05)


def publish(self, name):
    self.weights = {"w": noise(SIZE)}
    self.publisher = store.publisher(name, self.weights).get(PATIENCE)


def step(self):
    self.weights["w"][:] = noise(SIZE)
    self.publisher.publish().get(PATIENCE)
    return crc(self.weights["w"])


def subscribe(self, name):
    self.weights = {"w": noise(SIZE)}
    self.subscriber = store.subscriber(name, self.weights).get(PATIENCE)


def pull(self):
    self.subscriber.pull().get(PATIENCE)
    return crc(self.weights["w"])


@pytest.mark.skipif(not PROMETHEUS, reason="it needs prometheus, on PATH or named by PROMETHEUS")
def test_prometheus_scrapes_a_running_sync_at_one_address(running, stack, spawn, tmp_path):
    server = stack.enter_context(metrics.serve("127.0.0.1:0"))
    prometheus = Prometheus(stack, tmp_path, server.address)

    starting = [proc_mesh(gpus=1, env={"ACTIX_RDMA_TRANSPORTS": allowed}) for allowed in ("shm,tcp", "shm", "tcp")]
    trainer, near, far = (spawn(stack.enter_context(mesh.get(PATIENCE))) for mesh in starting)
    on(trainer, publish, FEED)
    on(near, subscribe, FEED)
    on(far, subscribe, FEED)

    def sync(*generators):
        expected = on(trainer, step)
        assert [on(generator, pull) for generator in generators] == [expected] * len(generators)

    def of(worker, series):
        place = f'pid="{pid_of(worker)}", coordinates=~"hosts=0, gpus=[0-9]"'
        return f"actix_mesh_{series} and on(proc) actix_mesh_proc_info{{{place}}}"

    feed = f"{{feed={json.dumps(FEED, ensure_ascii=False)}}}"
    sync(near, far)
    prometheus.expect(f"actix_mesh_pull_bytes_total{feed}", [SIZE, SIZE])

    sync(near, far)
    sync(near)
    expected = {
        f"actix_mesh_pull_bytes_total{feed}": [2 * SIZE, 3 * SIZE],
        f"actix_mesh_pull_seconds_count{feed}": [2, 3],
        f"actix_mesh_pull_failures_total{feed}": [0, 0],
        f"actix_mesh_commit_bytes_total{feed}": [4 * SIZE],
        f"actix_mesh_served_pull_bytes_total{feed}": [5 * SIZE],
        f"actix_mesh_served_pull_seconds_count{feed}": [5],
        f"actix_mesh_publisher_version{feed} - on(feed) group_right actix_mesh_subscriber_version": [0, 1],
        f"histogram_quantile(0.5, actix_mesh_pull_seconds_bucket{feed}) > bool 0": [1, 1],
        of(near, 'transfer_bytes_total{op="read", transport="shm"}'): [3 * SIZE],
        of(near, 'transfer_seconds_count{op="read"} > bool 0'): [1],
        of(far, 'transfer_bytes_total{op="read", transport="tcp"}'): [2 * SIZE],
        of(trainer, 'served_bytes_total{op="read", transport="tcp"}'): [2 * SIZE],
    }
    for query, values in expected.items():
        prometheus.expect(query, values)

    # A proc that hangs costs a scrape only its own series, and comes to no harm.
    with suspended(pid_of(far)):
        prometheus.expect(f"actix_mesh_pull_bytes_total{feed}", [3 * SIZE])
        prometheus.expect("min(actix_mesh_proc_up)", [0])
    sync(far)
    assert f'pid="{pid_of(far)}"' in metrics.text().get(PATIENCE)
    assert f'pid="{pid_of(far)}"' not in fetch(f"http://{server.address}/metrics/process")


ATTACHED = """
import numpy, sys, time
from actix_mesh import store
from actix_mesh.actor import proc_mesh

store.connect(sys.argv[1]).get()
store.put("key", numpy.ones(1234, "u1")).get()
with proc_mesh(gpus=1).get():
    print("up", flush=True)
    time.sleep(3600)
"""


def test_a_served_store_covers_the_programs_that_attach_and_their_procs(stack):
    address = free_address()
    served = Program(stack, "-m", "actix_mesh", "serve", address, "--metrics", "127.0.0.1:0")
    url = served.line().split()[-1]
    Program(stack, "-c", ATTACHED, address)

    lines = fetch(url).splitlines()
    assert [line[-1] for line in lines if line.startswith("actix_mesh_proc_up")] == ["1"] * 3
    assert f'actix_mesh_served_put_bytes_total{{proc="{address}"}} 1234' in lines
    assert sum(int(line.split()[1]) for line in lines if line.startswith("actix_mesh_put_bytes_total")) == 1234


def test_an_address_that_will_not_do_is_refused():
    with metrics.serve("127.0.0.1:0") as server, pytest.raises(OSError, match="choose another port"):
        metrics.serve(server.address)
    metrics.serve(server.address).close()

    with pytest.raises(ValueError, match="a host and a port"):
        metrics.serve("9400")
    with pytest.raises(TypeError, match="is a str"):
        metrics.serve(9400)


def has_no_reporter():
    return all(thread.name != "actix-mesh-progress" for thread in threading.enumerate())


@pytest.fixture
def long_calls(running, stack, tmp_path):
    """Each takes `progress`, and comes with the bytes that it moves."""
    weights = {"w": noise(20 << 20)}
    own = {"w": np.zeros_like(weights["w"])}
    path = tmp_path / "model.safetensors"
    store.save(weights, path).get(PATIENCE)
    store.put_state_dict(weights, "model").get(PATIENCE)

    publisher = store.publisher("reported", weights).get(PATIENCE)
    subscriber = store.subscriber("reported", own).get(PATIENCE)
    stack.callback(publisher.close)
    stack.callback(subscriber.close)

    def fetch_next(progress):
        publisher.publish().get(PATIENCE)
        return subscriber.fetch_next(progress=progress)

    size = weights["w"].nbytes
    yield [
        (lambda progress: subscriber.pull(progress=progress), size),
        (fetch_next, size),
        (lambda progress: store.save(weights, path, progress=progress), size),
        (lambda progress: store.load(path, progress=progress), path.stat().st_size),
        (lambda progress: store.get_state_dict("model", progress=progress), size),
        (lambda progress: store.get_state_dict("model", own, progress=progress), size),
    ]
    assert crc(own["w"]) == crc(weights["w"])


def test_a_long_call_fills_a_tqdm_bar(long_calls):
    tqdm = pytest.importorskip("tqdm").tqdm
    for call, size in long_calls:
        with tqdm(file=io.StringIO()) as bar:
            call(bar).get(PATIENCE)
            until(has_no_reporter)

        # A state dict in the store has a few bytes that tell its nesting.
        assert bar.n == bar.total and size <= bar.total < size + 100


def test_a_function_that_hangs_or_raises_harms_no_call(long_calls, caplog, tmp_path):
    released = threading.Event()
    for call, _ in long_calls:
        call(lambda done, total: released.wait()).get(PATIENCE)
        call(lambda done, total: 1 / 0).get(PATIENCE)
        with pytest.raises(TypeError, match="progress is a function"):
            call(True)

    with pytest.raises(store.StoreError):
        store.load(tmp_path / "missing", progress=print).get(PATIENCE)

    released.set()
    until(has_no_reporter)
    warnings = [record for record in caplog.records if "progress raised" in record.message]
    assert [(one.levelno, one.exc_info[0]) for one in warnings] == [(logging.WARNING, ZeroDivisionError)] * 6
