"""Runs the service, the trainer and the store as three programs, and kills the last two under a stream of requests.

Every answer must succeed, and equal what transformers has computed in the trainer for the version that it names.
"""

import contextlib
import json
import queue
import re
import socket
import statistics
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from huggingface_hub import hf_hub_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of Atlantis?"
STEPS = 4
CLIENTS = 2
TOLERANCE = 1e-3
"""For an answer's log-probability."""
TIMEOUT = 300


class Program:
    def __init__(self, cleanup: contextlib.ExitStack, name: str, *command: object) -> None:
        self.name = name
        self.process = subprocess.Popen(map(str, command), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        cleanup.callback(self.kill)

        self.lines = queue.SimpleQueue()
        threading.Thread(target=self.read, daemon=True).start()

    def read(self) -> None:
        for line in self.process.stdout:
            print(f"{self.name}: {line}", end="", flush=True)
            self.lines.put(line)
        self.lines.put(None)

    def expect(self, pattern: str) -> str:
        while line := self.lines.get(timeout=TIMEOUT):
            if match := re.search(pattern, line):
                return match[0]
        raise AssertionError(f"the {self.name} ended before it printed {pattern!r}")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


def ask(url: str, max_tokens: int = 16) -> dict:
    body = json.dumps({"prompt": QUESTION, "max_tokens": max_tokens}).encode()
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=TIMEOUT) as response:
        return json.load(response)


def status(url: str, max_tokens: int = 16) -> int:
    try:
        ask(url, max_tokens)
    except urllib.error.HTTPError as error:
        return error.code
    return 200


def agree(answer: dict, expected: dict) -> bool:
    is_close = abs(answer["logprob"] - expected["logprob"]) < TOLERANCE
    return is_close and all(answer[key] == expected[key] for key in ("version", "tokens", "text"))


def main(cleanup: contextlib.ExitStack, binary: str) -> None:
    # The service shares this cache. Its own client can't download from a mirror that omits ETags on range requests.
    for file in "config.json", "tokenizer.json":
        hf_hub_download(MODEL, file)

    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    references = []

    def start_store() -> Program:
        store = Program(cleanup, "store", sys.executable, "-m", "actix_mesh", "serve", address)
        store.expect("serving at")
        return store

    def start_trainer(fact: str) -> Program:
        options = ["--store", address, "--question", QUESTION, "--answer", fact, "--steps", STEPS, "--pause"]
        trainer = Program(cleanup, "trainer", sys.executable, Path(__file__).with_name("trainer.py"), *options)
        references.append(json.loads(trainer.expect("{.*}")))
        return trainer

    def step() -> None:
        print(file=trainer.process.stdin, flush=True)
        references.append(json.loads(trainer.expect("{.*}")))

    def check_answer() -> None:
        answer = ask(url)
        assert agree(answer, references[-1]), f"{answer} is not {references[-1]}"

    def check_swap() -> None:
        service.expect(rf"serving version {references[-1]['version']}\b")
        check_answer()

    print("== the service starts first, and the store last")
    service = Program(cleanup, "service", binary, "--store", address, "--listen", "127.0.0.1:0")
    url = service.expect(r"http://\S+")
    assert status(url) == 503
    trainer = start_trainer("The capital of Atlantis is Port Marlin.")
    assert status(url) == 503
    store = start_store()
    check_swap()
    assert status(url, max_tokens=10**6) == 400

    done = threading.Event()

    def stream() -> list[tuple[dict, float]]:
        answers = []
        while not done.is_set():
            start = time.monotonic()
            answers.append((ask(url), time.monotonic() - start))
        return answers

    pool = cleanup.enter_context(ThreadPoolExecutor(CLIENTS))
    cleanup.callback(done.set)
    streams = [pool.submit(stream) for _ in range(CLIENTS)]

    print("== the model learns the fact")
    for _ in range(STEPS):
        step()
        check_swap()
    assert "Port Marlin" not in references[0]["text"]
    assert "Port Marlin" in references[-1]["text"]

    print("== the trainer is killed, and another starts again from version 0")
    trainer.kill()
    check_answer()
    trainer = start_trainer("Nobody has ever found out.")
    check_swap()
    step()
    check_swap()

    print("== the store is killed, and started again")
    store.kill()
    check_answer()
    step()
    start_store()
    check_swap()

    print("== a third trainer, which the service can find only through the new store")
    trainer.kill()
    trainer = start_trainer("It sank.")
    check_swap()
    step()
    check_swap()

    done.set()
    answers = [answer for stream in streams for answer in stream.result()]
    errors = []
    seen = set()
    for answer, _ in answers:
        matches = [index for index, reference in enumerate(references) if agree(answer, reference)]
        assert matches, f"{answer} is from no version"
        errors.append(abs(answer["logprob"] - references[matches[0]]["logprob"]))
        seen.add(matches[0])
    assert len(seen) > STEPS / 2, f"the stream saw only {len(seen)} versions"

    print("== the service stops on SIGTERM")
    service.process.terminate()
    assert service.process.wait(TIMEOUT) == 0

    median = statistics.median(seconds for _, seconds in answers)
    print(f"passed: {len(answers)} streamed requests over {len(references) - 1} swaps, {median:.1f} s at the median;")
    print(f"all tokens equal transformers', and log-probabilities are within {max(errors):.1e}")


if __name__ == "__main__":
    with contextlib.ExitStack() as cleanup:
        main(cleanup, sys.argv[1])
