"""An engine's core, which schedules its requests and calls its workers.

vLLM passes the calls of an update straight to the workers, and goes on serving between them. It leaves pausing and the
prefix cache to the caller. So `attach` takes those calls over, on the one core object whose settings name us.
"""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
from vllm.v1.engine import EngineCoreRequestType

from actix_mesh_vllm import NAME

from ..errors import UpdateError
from . import _worker
from ._receiver import Receiver, Report
from ._settings import InFlight, UpdateInfo, parse
from ._updates import Updates

_CALLBACK = object()
"""The type of an input of our own, whose content is a function to call between two steps."""


class Core:
    """What updates need of the core. All calls come from its own thread."""

    def __init__(self, core: Any) -> None:
        self._core = core
        self._pause = core.pause_scheduler
        self._resume = core.resume_scheduler
        self._handle = getattr(core, "_handle_client_request", None)

        self.has_loop = self._handle is not None
        """Without one, it is in its caller's process, and does nothing between that one's calls."""
        self.is_joint = hasattr(core, "dp_group")
        """It is one of the data-parallel cores of a model with experts, which step and pause together."""

        self._held_inputs: list[tuple[Any, Any]] | None = None
        self._is_paused_by_us = False
        self._is_paused_by_user = False
        self._is_mixed = False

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

    def call_later(self, seconds: float, function: Callable[[], None]) -> None:
        timer = threading.Timer(seconds, self._core.input_queue.put_nowait, [(_CALLBACK, function)])
        timer.daemon = True
        timer.start()

    def are_weights_asleep(self) -> bool:
        return "weights" in self._core.model_executor.sleeping_tags

    def has_running_requests(self) -> bool:
        """Those that a user's pause has frozen don't count."""
        return bool(self._core.scheduler.has_unfinished_requests())

    def hold_new_requests(self) -> None:
        """vLLM's own pause would also hold those that were preempted, which then end under other weights."""
        self._held_inputs = []

    def pause(self, in_flight: InFlight) -> Future[None] | None:
        """The future, if there is one, ends with the steps that are under way."""
        is_idle = self._core.is_scheduler_paused() and not (self.has_loop and self._core.has_work())
        self._is_paused_by_us = True
        if is_idle and in_flight != "abort":
            return None

        pausing: Future[None] | None = self._pause("abort" if in_flight == "abort" else "keep", clear_cache=False)
        return pausing

    def clear_caches(self) -> None:
        """Requests that are kept compute theirs again. The cache of processed images doesn't depend on the weights."""
        self._core._reset_caches(reset_mm_cache=False)
        self._core._set_kv_cache_reclaimable(True)

    def set_version(self, version: int | None) -> None:
        """`None` says that the weights are mixed."""
        self._is_mixed = version is None
        self._core.set_weight_version("mixed" if version is None else str(version))

    def go_on(self) -> None:
        """Serves again, unless a user has paused it or the weights are mixed."""
        if self._is_mixed:
            self._core.reject_new_requests = True
        elif self._is_paused_by_us:
            self._is_paused_by_us = False
            if not self._is_paused_by_user:
                self._resume()

        inputs, self._held_inputs = self._held_inputs or [], None
        for kind, content in inputs:
            self.on_input(kind, content)

    def on_input(self, kind: Any, content: Any) -> None:
        assert self._handle is not None
        if kind is _CALLBACK:
            content()
            return

        if self._held_inputs is not None:
            # Further input to a request that has begun is no new request.
            if kind == EngineCoreRequestType.ADD and not self._core.scheduler.has_request(content[0].request_id):
                self._held_inputs.append((kind, content))
                return

            # It may be for a request that is held.
            if kind == EngineCoreRequestType.ABORT:
                self._held_inputs.append((kind, content))

        self._handle(kind, content)

    def on_pause(self, *args: Any, **kwargs: Any) -> Any:
        pausing = self._pause(*args, **kwargs)
        self._is_paused_by_user = True
        return pausing

    def on_resume(self) -> None:
        self._is_paused_by_user = False
        if self._is_mixed:
            raise UpdateError("an update has left the weights mixed; the engine resumes when another has succeeded")
        if not self._is_paused_by_us:
            self._resume()


class _Calls:
    """Users' calls of the workers. An update is whole in `update_weights`, so a trainer's death leaves none open."""

    def __init__(self, core: Any, updates: Updates) -> None:
        self._forward = core.collective_rpc
        self._updates = updates
        self._last_update: Future[Any] | None = None

        config = core.vllm_config
        self._no_answers = [None] * config.parallel_config.world_size
        self._is_backend = NAME == getattr(config.weight_transfer_config, "backend", None)
        self._is_loader = NAME == config.load_config.load_format

    def collective_rpc(self, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None) -> Any:
        arguments = [*args, *(kwargs or {}).values()]

        if self._is_backend and method == "start_weight_update":
            self._last_update = None
            return self._no_answers
        if self._is_backend and method == "update_weights" and len(arguments) == 1:
            self._last_update = None
            return self._update(parse(UpdateInfo, arguments[0], "update_info"))
        if self._is_backend and method == "finish_weight_update":
            return self._finish()
        if self._is_loader and method == "reload_weights" and not any(arguments[:2]):
            return self._update(UpdateInfo())

        return self._forward(method, timeout, args, kwargs)

    def _update(self, update: UpdateInfo) -> Any:
        self._last_update = self._updates.start(update, self._no_answers)

        # A core that has a loop answers when the future ends.
        return self._last_update.result() if self._last_update.done() else self._last_update

    def _finish(self) -> Any:
        """Its caller goes on to label the weights, so it must fail unless they are new."""
        update = self._last_update
        if update is None or not update.done() or update.exception():
            raise UpdateError("there is no update to finish, since no call of update_weights has succeeded")
        return self._no_answers


def attach(vllm_core: Any) -> None:
    core = Core(vllm_core)
    vllm_core.collective_rpc = _Calls(vllm_core, Updates(core)).collective_rpc
    vllm_core.pause_scheduler = core.on_pause
    vllm_core.resume_scheduler = core.on_resume
    if core.has_loop:
        vllm_core._handle_client_request = core.on_input

    sleep = vllm_core.model_executor.sleep

    @functools.wraps(sleep)
    def release_and_sleep(*args: Any, **kwargs: Any) -> Any:
        core.ask(Receiver.release, "the engine has gone to sleep")
        return sleep(*args, **kwargs)

    vllm_core.model_executor.sleep = release_and_sleep

    if loaded := core.ask(getattr, "version")[0]:
        core.set_version(loaded[0])
