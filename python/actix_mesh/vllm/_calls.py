"""Takes over users' calls of the one engine core whose settings name us.

vLLM passes the calls of an update straight to the workers, and goes on serving between them. It leaves pausing and the
prefix cache to the caller.
"""

import functools
from concurrent.futures import Future
from typing import Any

from actix_mesh_vllm import NAME

from ..errors import UpdateError
from ._core import Core
from ._receiver import Receiver
from ._settings import UpdateInfo, parse
from ._updates import Updates


def attach(vllm_core: Any) -> None:
    core = Core(vllm_core)
    vllm_core.collective_rpc = _WorkerCalls(vllm_core, core).collective_rpc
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


class _WorkerCalls:
    """An update is whole in `update_weights`, so a trainer's death leaves none open."""

    def __init__(self, vllm_core: Any, core: Core) -> None:
        self._forward = vllm_core.collective_rpc
        self._core = core
        self._updates = Updates(core)
        self._last_update: Future[Any] | None = None

        config = vllm_core.vllm_config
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
            return self._update(self._parse(arguments[0]))
        if self._is_backend and method == "finish_weight_update":
            return self._finish()
        if self._is_loader and method == "reload_weights" and not any(arguments[:2]):
            return self._update(UpdateInfo())

        answers = self._forward(method, timeout, args, kwargs)
        if method == "reload_weights":
            self._core.forget_version()
        return answers

    def _parse(self, update_info: Any) -> UpdateInfo:
        update = parse(UpdateInfo, update_info, "update_info")
        if self._core.is_one_of_several and update.version is None:
            raise ValueError("this server's data-parallel ranks could each find another latest version; name one")
        return update

    def _update(self, update: UpdateInfo) -> Any:
        outcome = self._last_update = self._updates.start(update, self._no_answers)

        # A core that has a loop answers when the future ends.
        return outcome.result() if outcome.done() else outcome

    def _finish(self) -> Any:
        """Its caller goes on to label the weights, so it must fail unless they are new."""
        update = self._last_update
        if update is None or not update.done() or update.exception():
            raise UpdateError("there is no update to finish, since no call of update_weights has succeeded")
        return self._no_answers
