"""The entry point that vLLM calls in each of its processes. The plug-in itself is `actix_mesh.vllm`.

This is a package of its own, so that a vLLM whose settings don't name us loads nothing of `actix_mesh`.
"""

import contextlib
import functools
from typing import Any

NAME = "actix_mesh"
"""Of the weight transfer backend, and of the load format."""
TESTED = "0.36.0"


def is_tested(version: str) -> bool:
    """What follows a `+` only names the build, as in `0.36.0+cpu`."""
    return version.partition("+")[0] == TESTED


@functools.cache
def register() -> None:
    import vllm

    if is_tested(vllm.__version__):
        _register_names()
        _watch_engine_cores()
        return

    # A use of either name then says that the version is untested. No other use of this vLLM may fail for our sake.
    with contextlib.suppress(Exception):
        _register_names()


def _register_names() -> None:
    from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

    class Loader(BaseModelLoader):  # type: ignore[misc]
        """Stands for the real one, since vLLM has no lazy way to register a loader."""

        def __new__(cls, load_config: Any) -> Any:
            from actix_mesh.vllm._worker import FeedLoader

            return FeedLoader(load_config)

    register_model_loader(NAME)(Loader)

    from vllm.distributed.weight_transfer import factory

    factory.WeightTransferEngineFactory.register_engine(NAME, "actix_mesh.vllm._worker", "TransferEngine")
    factory.WeightTransferTrainerFactory.register_engine(NAME, "actix_mesh.vllm", "TrainerEngine")


def _watch_engine_cores() -> None:
    """Only an engine's core can hold requests back and clear the prefix cache, and it takes no plug-ins."""
    from vllm.v1.engine.core import EngineCore

    # A core calls this once, when its workers have their weights.
    initialize = EngineCore._initialize_kv_caches

    @functools.wraps(initialize)
    def initialize_and_attach(core: Any, config: Any) -> Any:
        backend = config.weight_transfer_config and config.weight_transfer_config.backend
        if NAME in (backend, config.load_config.load_format):
            from actix_mesh.vllm._calls import attach

            attach(core)
        return initialize(core, config)

    EngineCore._initialize_kv_caches = initialize_and_attach
