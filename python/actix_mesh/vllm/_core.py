"""An engine's core, which schedules its requests and calls its workers, as updates need it."""

import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorBase_V1
from vllm.logger import init_logger
from vllm.v1.engine import CheckpointState, EngineCoreOutput, EngineCoreOutputs, EngineCoreRequestType, FinishReason
from vllm.v1.request import RequestStatus

from ..errors import UpdateError
from . import _worker
from ._receiver import Report

logger = init_logger("vllm.actix_mesh")

_CALLBACK = object()
"""The type of an input of our own, whose content is a function to call between two steps."""
_PAUSES = {"pause_generation", "pause_scheduler", "resume_scheduler", "sleep", "wake_up", "checkpoint_prepare"}
"""Users' calls that pause or resume the core."""
_UPDATES = ("update_weights", "reload_weights")
_CONNECTORS_WITH_NO_CACHE = {"NixlBaseConnector", "MooncakeBaseConnector", "MoRIIOConnector"}
"""These only hand a request's KV cache from one engine to another."""
_MIXED = "an update has left the weights mixed; the engine serves again when another has succeeded"


class Core:
    """All calls come from the core's own thread. Those that start with `on_` stand in for vLLM's own methods."""

    def __init__(self, core: Any) -> None:
        self._core = core
        self._pause = core.pause_scheduler
        self._resume = core.resume_scheduler
        self._handle = getattr(core, "_handle_client_request", None)

        self.has_loop = self._handle is not None
        """Without one, it is in its caller's process, and does nothing between that one's calls."""
        self.is_joint = hasattr(core, "dp_group")
        """It is one of the data-parallel cores of a model with experts, which step and pause together."""
        self.is_one_of_several = getattr(core, "has_coordinator", False) and not self.is_joint
        """It is one of a server's data-parallel cores that know nothing of each other."""

        self._held_inputs: list[tuple[Any, Any]] = []
        self._holds_requests = False
        self._holds_pauses = False
        self._is_paused_by_us = False
        self._is_paused_by_user = False
        self._is_mixed = False
        self._own_step: Any = None
        """A core with no loop has another in its place while the weights are mixed."""

    # The workers.

    def ask(self, method: Callable[..., Any], *args: Any) -> list[Any]:
        answers: list[Any] = self._core.model_executor.collective_rpc(_worker.call, args=(method, *args))
        return answers

    def ask_jointly(self, method: Callable[..., Any], *args: Any) -> list[Any]:
        """With the workers of the cores that it is joint with. All must be paused."""
        return self._gathered(self.ask(method, *args))

    def write_jointly(self) -> list[Report]:
        return self._gathered(self._core.model_executor.collective_rpc(_worker.write))

    def _gathered(self, answers: list[Any]) -> list[Any]:
        if not self.is_joint:
            return answers

        by_core: list[Any] = [None] * self._core.dp_size
        torch.distributed.all_gather_object(by_core, answers, group=self._core.dp_group)
        return [answer for of_core in by_core for answer in of_core]

    # The steps of an update.

    def can_call_later(self) -> bool:
        """The restore of a process checkpoint reloads the weights, and doesn't wait for a future."""
        return self.has_loop and self._core._checkpoint_state != CheckpointState.RESTORING

    def call_later(self, seconds: float, function: Callable[[], None]) -> None:
        timer = threading.Timer(seconds, self._core.input_queue.put_nowait, [(_CALLBACK, function)])
        timer.daemon = True
        timer.start()

    def check_can_update(self) -> None:
        if "weights" in self._core.model_executor.sleeping_tags:
            raise UpdateError("the weights are asleep; wake them up first, with the tag 'weights'")
        if not self._core._checkpoint_state.is_restored:
            raise UpdateError("the engine is in a process checkpoint; restore it first")
        _check_can_clear(self._core.scheduler.get_kv_connector())

    def has_running_requests(self) -> bool:
        """Those that a user's pause has frozen don't count, and those that await more input do."""
        scheduler = self._core.scheduler
        is_awaiting_input = scheduler.num_waiting_for_streaming_input and not self._is_paused_by_user
        return bool(scheduler.has_unfinished_requests() or is_awaiting_input)

    def hold_pauses(self) -> None:
        """Users' pauses and resumes then take effect after the update."""
        self._holds_pauses = True

    def has_held_update(self) -> bool:
        return any(_is_update(kind, content) for kind, content in self._held_inputs)

    def hold_requests(self) -> None:
        """vLLM's own pause would also hold those that were preempted, which then end under other weights."""
        self._holds_requests = True

    def pause(self) -> Future[None] | None:
        """The future, if there is one, ends with the steps that are under way."""
        is_idle = self._core.is_scheduler_paused() and not (self.has_loop and self._core.has_work())
        self._is_paused_by_us = True

        pausing: Future[None] | None = None if is_idle else self._pause("keep", clear_cache=False)
        return pausing

    def abort_requests(self) -> None:
        aborted = self._core.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
        if self.has_loop:
            self._core._send_abort_outputs(aborted)

    def clear_caches(self) -> None:
        """Requests that are kept compute theirs again. The cache of processed images doesn't depend on the weights."""
        self._core._reset_caches(reset_mm_cache=False)
        self._core._set_kv_cache_reclaimable(True)

    def set_version(self, version: int | None) -> None:
        """`None` says that the weights are mixed."""
        was_mixed = self._is_mixed
        self._is_mixed = version is None
        self._core.set_weight_version("mixed" if version is None else str(version))

        if not self.has_loop and self._is_mixed and not was_mixed:
            self._own_step = self._core.step_fn
            self._core.step_fn = self._fail_requests
        elif not self.has_loop and was_mixed and not self._is_mixed:
            self._core.step_fn = self._own_step

    def forget_version(self) -> None:
        """The weights have been replaced by other means than a feed."""
        if not self._is_mixed:
            self._core.set_weight_version("default")

    def _fail_requests(self) -> tuple[dict[int, Any], bool]:
        """Its caller would otherwise step for ever. An exception would leave the requests open there."""
        outputs: dict[int, Any] = defaultdict(EngineCoreOutputs)
        for request in self._core.scheduler.finish_requests(None, RequestStatus.FINISHED_ERROR):
            logger.error("Request %s has failed, since %s", request.request_id, _MIXED)
            failure = EngineCoreOutput(request.request_id, [], finish_reason=FinishReason.ERROR)
            outputs[request.client_index].outputs.append(failure)
        return outputs, False

    def go_on(self) -> None:
        """Serves again, unless a user has paused it or the weights are mixed."""
        try:
            if self._is_paused_by_us and not self._is_mixed:
                self._is_paused_by_us = False
                if not self._is_paused_by_user:
                    self._resume()
        finally:
            self._holds_requests = False
            self._take_held_inputs()

    def release_pauses(self) -> None:
        self._holds_pauses = False
        self._take_held_inputs()

    def _take_held_inputs(self) -> None:
        inputs, self._held_inputs = self._held_inputs, []
        for kind, content in inputs:
            self.on_input(kind, content)

    # vLLM's own methods.

    def on_input(self, kind: Any, content: Any) -> None:
        assert self._handle is not None
        if kind is _CALLBACK:
            content()
            return

        if self._must_hold(kind, content):
            self._held_inputs.append((kind, content))
            return

        # It may be for a request that is held.
        if kind == EngineCoreRequestType.ABORT and self._holds_requests:
            self._held_inputs.append((kind, content))

        if kind == EngineCoreRequestType.ADD and self._is_mixed:
            was_rejecting, self._core.reject_new_requests = self._core.reject_new_requests, True
            self._handle(kind, content)
            self._core.reject_new_requests = was_rejecting
        else:
            self._handle(kind, content)

    def _must_hold(self, kind: Any, content: Any) -> bool:
        if kind == EngineCoreRequestType.ADD:
            # Further input to a request that has begun is no new request.
            return self._holds_requests and not self._core.scheduler.has_request(content[0].request_id)
        if kind != EngineCoreRequestType.UTILITY or not self._holds_pauses:
            return False

        # An update must not overtake a pause, or joint cores would take the two in different orders.
        if _is_update(kind, content):
            return any(held == EngineCoreRequestType.UTILITY for held, _ in self._held_inputs)

        _, _, method, _ = content
        return method in _PAUSES

    def on_pause(self, mode: str = "abort", *args: Any, **kwargs: Any) -> Any:
        # It is paused already, and joint cores would run the mixed model to agree on that.
        if self._is_mixed and mode in ("abort", "keep", "wait"):
            if mode == "abort":
                self.abort_requests()
            self._is_paused_by_user = True
            return None

        pausing = self._pause(mode, *args, **kwargs)
        self._is_paused_by_user = True
        return pausing

    def on_resume(self) -> None:
        self._is_paused_by_user = False
        if self._is_mixed:
            raise UpdateError(_MIXED)
        self._resume()


def _is_update(kind: Any, content: Any) -> bool:
    if kind != EngineCoreRequestType.UTILITY:
        return False

    _, _, method, arguments = content
    return method == "collective_rpc" and arguments[0] in _UPDATES


def _check_can_clear(connector: Any) -> None:
    """vLLM takes a connector that has no way to clear its cache for one that has cleared it."""
    for child in getattr(connector, "_connectors", ()):
        _check_can_clear(child)

    kind = type(connector)
    has_no_cache = connector is None or any(base.__name__ in _CONNECTORS_WITH_NO_CACHE for base in kind.__mro__)
    if not has_no_cache and kind.reset_cache is KVConnectorBase_V1.reset_cache:
        raise UpdateError(
            f"the KV connector {kind.__name__} can't clear its cache, and would serve what old weights have computed; "
            "use one that has reset_cache(), or none"
        )
