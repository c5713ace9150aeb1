"""The engines that a trainer updates. Each is called on a thread of its own, so that none waits for another."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import Any

from ..errors import UpdateError

_logger = logging.getLogger("actix_mesh.vllm")

_ANSWER_TIME = 30.0
"""Seconds that an engine has to answer a call that makes it wait for nothing."""


class Replicas:
    """An engine that fails an update is *dead* if it also fails the call that only names its feed."""

    def __init__(self, init_info: dict[str, Any], is_in_process: Callable[[Any], bool]) -> None:
        self.current: list[Any] = []
        """Those that have taken the last update."""
        self._live: list[Any] = []
        self._dropped: list[tuple[Any, Future[None] | None]] = []
        """Each with the last try to reach it."""
        self._init_info = init_info
        self._is_in_process = is_in_process

    def add(self, clients: list[Any]) -> None:
        """Raises unless all of them answer. Those that do are added."""
        for client in clients:
            if not hasattr(client, "update_weights"):
                raise TypeError(f"an engine is given by a client such as HTTPVLLMWeightSyncClient(url), not {client!r}")

        errors = []
        for client, error in self._call_all(clients, self._introduce, _ANSWER_TIME):
            if error is None:
                self.remove(client)
                self._live.append(client)
            else:
                errors.append(f"{_name_of(client)} has not taken the feed: {_explain(error)}")

        if errors:
            raise UpdateError("; ".join(errors))

    def remove(self, client: Any) -> None:
        self._live = [other for other in self._live if _name_of(other) != _name_of(client)]
        self.current = [other for other in self.current if _name_of(other) != _name_of(client)]
        self._dropped = [entry for entry in self._dropped if _name_of(entry[0]) != _name_of(client)]

    def look_for_dropped(self) -> None:
        """It waits for none. One that has answered by the time of an update takes part again."""
        for index, (client, last_try) in enumerate(self._dropped):
            if last_try is None or (last_try.done() and last_try.exception()):
                self._dropped[index] = client, _in_thread(self._introduce, client)

    def _take_back_dropped(self) -> None:
        for client, last_try in list(self._dropped):
            if last_try is not None and last_try.done() and not last_try.exception():
                _logger.info("%s is back", _name_of(client))
                self.remove(client)
                self._live.append(client)

    def update(self, update_info: dict[str, Any]) -> None:
        """Drops the dead. If one that lives has failed, it raises once all the others have the version."""
        self._take_back_dropped()

        # An engine may have been restarted since the last update, or been given another feed.
        update_info = update_info | {"feed": self._init_info}

        def update(client: Any) -> None:
            client.start_weight_update()
            client.update_weights(update_info)
            client.finish_weight_update()

        outcomes = self._call_all(self._live, update, update_info["timeout"] + _ANSWER_TIME)
        self.current = [client for client, error in outcomes if error is None]

        failures = self._drop_dead([(client, error) for client, error in outcomes if error is not None])
        if failures:
            causes = "; ".join(f"{_name_of(client)}: {_explain(error)}" for client, error in failures)
            raise UpdateError(f"version {update_info['version']} has not reached {causes}")

    def _drop_dead(self, failures: list[tuple[Any, BaseException]]) -> list[tuple[Any, BaseException]]:
        """Gives the failures of those that are left."""
        answers = self._call_all([client for client, _ in failures], self._introduce, _ANSWER_TIME)

        left = []
        for (client, error), (_, silence) in zip(failures, answers, strict=True):
            if silence is None:
                left.append((client, error))
                continue

            _logger.warning("%s is dropped until it answers again: %s", _name_of(client), _explain(error))
            self.remove(client)
            self._dropped.append((client, None))
        return left

    def _introduce(self, client: Any) -> None:
        client.init_weight_transfer_engine(dict(self._init_info))

    def _call_all(
        self, clients: list[Any], call: Callable[[Any], None], timeout: float
    ) -> list[tuple[Any, BaseException | None]]:
        deadline = time.monotonic() + timeout

        # An engine in this process may depend on the calling thread's current GPU.
        calls = [Future() if self._is_in_process(client) else _in_thread(call, client) for client in clients]
        for client, outcome in zip(clients, calls, strict=True):
            if self._is_in_process(client):
                _run(call, client, outcome)

        futures.wait(calls, max(0, deadline - time.monotonic()))
        silence = TimeoutError(f"it has not answered within {timeout:g}s")
        errors = [outcome.exception() if outcome.done() else silence for outcome in calls]
        return list(zip(clients, errors, strict=True))


def _in_thread(call: Callable[[Any], None], client: Any) -> Future[None]:
    """A pool's threads would keep the trainer from exiting while a call hangs."""
    outcome: Future[None] = Future()
    threading.Thread(target=_run, args=(call, client, outcome), name="actix-mesh-vllm", daemon=True).start()
    return outcome


def _run(call: Callable[[Any], None], client: Any, outcome: Future[None]) -> None:
    try:
        call(client)
        outcome.set_result(None)
    except Exception as error:
        outcome.set_exception(error)


def _name_of(client: Any) -> str:
    """Two clients of one URL are the same engine."""
    url = getattr(client, "base_url", None)
    return f"the engine at {url}" if url else f"the engine of {type(client).__name__} {id(client):#x}"


def _explain(error: BaseException) -> str:
    """An HTTP error's own text has only the status."""
    response: Any = getattr(error, "response", None)
    if getattr(response, "status_code", None) == 404:
        return f"{error}; start vLLM with VLLM_SERVER_DEV_MODE=1, and give its URL without /v1"

    with contextlib.suppress(AttributeError, ValueError, LookupError, TypeError):
        return str(response.json()["error"]["message"])
    return str(error)
