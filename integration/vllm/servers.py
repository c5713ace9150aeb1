"""`vllm serve` and a served store, for the tests and the benchmark. Run them where there is only loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import requests

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE = 600

# vLLM would otherwise send usage reports, look for its host's address, and bind its threads to cores.
SETTINGS = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS": "50",  # On a busy machine, a worker needs more than 5 to exit.
    "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])),
}
os.environ.update(SETTINGS)  # So import this module before vLLM, which reads some as it is imported.

SMALL = ["--dtype=bfloat16", "--enforce-eager", "--max-model-len=256", "--gpu-memory-utilization=0.1"]
KV_CACHE_BYTES = 1 << 27


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition):
    """For what another program tells only when it is asked."""
    deadline = time.monotonic() + PATIENCE
    while not (outcome := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return outcome


class Program(contextlib.AbstractContextManager):
    """A process and its children, with one log."""

    def __init__(self, *arguments, env=None):
        self._log = tempfile.NamedTemporaryFile("a+", suffix=".log", errors="replace")
        self.process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=os.environ | (env or {}),
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def finish(self, patience=PATIENCE):
        assert self.process.wait(patience) == 0, self.log()
        return self.log()

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __exit__(self, failure, *_):
        self.kill()
        # A fixture isn't told of its test's failure, and pytest shows this only after one.
        if failure or "PYTEST_CURRENT_TEST" in os.environ:
            print(self.log()[-20_000:])
        self._log.close()


class Store(Program):
    def __init__(self):
        self.address = f"127.0.0.1:{free_port()}"
        super().__init__("-m", "actix_mesh", "serve", self.address)

    def last_pulls(self, name):
        return last_pulls(self.address, name)


def last_pulls(address, name):
    command = [sys.executable, "-m", "actix_mesh", "status", address, "--json"]
    feeds = json.loads(subprocess.check_output(command))["feeds"]
    subscribers = [subscriber for feed in feeds if feed["name"] == name for subscriber in feed["subscribers"]]
    return [subscriber["last_pull"] for subscriber in subscribers if subscriber["last_pull"]]


class Client:
    """A server's routes."""

    def __init__(self, url):
        self.url = url

    def try_post(self, route, **body):
        return requests.post(f"{self.url}/{route}", json=body, timeout=PATIENCE)

    def post(self, route, **body):
        response = self.try_post(route, **body)
        assert response.ok, response.text
        return response.json() if response.content else None

    def get(self, route):
        return requests.get(f"{self.url}/{route}", timeout=PATIENCE).json()

    def call_workers(self, method, *args):
        return self.post("collective_rpc", method=method, args=args)["results"]

    def begin_long_request(self):
        """Returns once it has its first token. Calling the result gives the last chunk's choice."""
        body = dict(model="policy", prompt=[1], max_tokens=250, ignore_eos=True, stream=True)
        body |= dict(return_token_ids=True, return_weight_versions=True)

        lines = filter(None, requests.post(f"{self.url}/v1/completions", json=body, stream=True).iter_lines())
        next(lines)
        return lambda: json.loads(list(lines)[-2].removeprefix(b"data: "))["choices"][0]

    def version(self):
        return self.get("weight_info")["weight_version"]


class Server(Program, Client):
    """It starts in the background, until `ready`."""

    def __init__(self, model, *options, backend="actix_mesh", port=None, env=None):
        self.port = port or free_port()
        Client.__init__(self, f"http://127.0.0.1:{self.port}")

        command = ["-m", "vllm.entrypoints.cli.main", "serve", model, "--host=127.0.0.1", f"--port={self.port}"]
        command += [*SMALL, f"--kv-cache-memory-bytes={KV_CACHE_BYTES}", "--served-model-name=policy"]
        command += ["--worker-extension-cls=probes.Probes", "--shutdown-timeout=60"]
        if backend:
            command += ["--weight-transfer-config", json.dumps({"backend": backend})]
        Program.__init__(self, *command, *options, env=env)

    def ready(self):
        def is_up():
            assert self.process.poll() is None, self.log()
            with contextlib.suppress(requests.ConnectionError):
                return requests.get(f"{self.url}/health", timeout=PATIENCE).ok

        wait_until(is_up)
        return self


def from_feed(address, name):
    """The options of a server that starts with no checkpoint."""
    return "--load-format=actix_mesh", "--model-loader-extra-config", json.dumps({"address": address, "name": name})
