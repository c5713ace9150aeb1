"""What vLLM creates in each worker: the weight transfer engine and the model loader. Both use the model's receiver."""

import time
from collections.abc import Callable
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed import get_world_group
from vllm.distributed.weight_transfer import WeightTransferEngine
from vllm.model_executor.model_loader import BaseModelLoader

from ..errors import UpdateError
from . import _agreement
from ._model import Model
from ._receiver import Receiver, Report
from ._settings import InitInfo, LoaderInfo, parse

_RECEIVER = "_actix_mesh_receiver"
_POLL_PAUSE = 0.02


def _receiver_of(module: Any) -> Receiver:
    receiver: Receiver = getattr(module, _RECEIVER)
    return receiver


def _start_receiver(module: Any, config: Any, *, is_cold: bool) -> Receiver:
    parallel = config.parallel_config
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        raise ValueError(
            "under external_launcher each worker is an engine of its own, and actix_mesh can't keep them on one "
            "version; use the executor 'mp', or vLLM's backend 'inproc'"
        )

    name = f"worker {get_world_group().rank % parallel.world_size}"
    if parallel.data_parallel_size > 1 or parallel.data_parallel_index > 0:
        name += f" of data-parallel rank {parallel.data_parallel_index}"

    device = torch.device(config.load_config.device or config.device_config.device)
    receiver = Receiver(Model(module, config.model_config, device, is_cold=is_cold), name)
    setattr(module, _RECEIVER, receiver)
    return receiver


def call(worker: Any, method: Callable[..., Any], *args: Any) -> Any:
    """The engine's core has each worker run this, to reach its receiver."""
    return method(_receiver_of(worker.get_model()), *args)


def write(worker: Any) -> Report:
    """The same for the write, which goes through the worker's own calls, since they do more around it."""

    def update() -> None:
        if not isinstance(worker.weight_transfer_engine, TransferEngine):
            worker.reload_weights()
            return

        worker.start_weight_update()
        worker.update_weights({})
        worker.finish_weight_update()

    report = _receiver_of(worker.get_model()).report_write(update)
    if not report.is_mixed:
        worker._incomplete_weight_updates.discard(False)
    return report


class TransferEngine(WeightTransferEngine):  # type: ignore[misc]
    """The core takes users' calls of the update's three steps, and makes its own once the workers are prepared."""

    supports_draft_weight_update = False

    def __init__(self, config: Any, vllm_config: Any, device: Any, model: Any) -> None:
        super().__init__(config, vllm_config, device, model)
        self._receiver = getattr(model, _RECEIVER, None) or _start_receiver(model, vllm_config, is_cold=False)

    def parse_init_info(self, init_dict: dict[str, Any]) -> InitInfo:
        return parse(InitInfo, init_dict, "init_info")

    def parse_update_info(self, update_dict: dict[str, Any]) -> None:
        pass

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        self._receiver.attach(init_info)

    def start_weight_update(self) -> None:
        pass

    def receive_weights(self, update_info: None) -> None:
        self._receiver.write()

    def finish_weight_update(self) -> None:
        pass

    def shutdown(self) -> None:
        self._receiver.detach()


class FeedLoader(BaseModelLoader):  # type: ignore[misc]
    """At the start there is no core yet, so the workers agree on a version among themselves."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(load_config)
        info = parse(LoaderInfo, load_config.model_loader_extra_config, "--model-loader-extra-config")
        self._feed, self._update = info.split()

    def download_model(self, model_config: Any) -> None:
        pass

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        speculative = vllm_config.speculative_config
        if speculative is not None and model_config is not speculative.target_model_config:
            raise ValueError("the feed has no draft model; give that a draft_load_config in --speculative-config")

        model = super().load_model(vllm_config, model_config, prefix)
        _receiver_of(model).drop_plan_if_moved()
        return model

    def load_weights(self, model: Any, model_config: Any) -> None:
        receiver = _start_receiver(model, get_current_vllm_config(), is_cold=True)
        receiver.attach(self._feed)

        def ask(method: Callable[..., Any], *args: Any) -> list[Any]:
            world = get_world_group()
            answers: list[Any] = [None] * world.world_size
            torch.distributed.all_gather_object(answers, method(receiver, *args), group=world.cpu_group)
            return answers

        try:
            for _ in _agreement.settle(ask, self._update, ask(Receiver.prepare, self._update)):
                time.sleep(_POLL_PAUSE)
            _agreement.check_written(ask(Receiver.report_write, receiver.write))
        except UpdateError as error:
            raise UpdateError(f"the engine can't start from the feed: {_agreement.without_state(error)}") from None
        receiver.end()

    def reload_model(self, vllm_config: Any, model_config: Any, model: Any, **_: Any) -> None:
        _receiver_of(model).write()
