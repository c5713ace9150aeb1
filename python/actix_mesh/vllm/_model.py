"""A worker's model, through vLLM's API for reloading weights."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.distributed.weight_transfer import ParamMeta
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import StackedColumnParallelLinear
from vllm.model_executor.model_loader import DefaultModelLoader, reload
from vllm.model_executor.model_loader.reload import direct, lifecycle

from ._landing import Landing, Published

logger = init_logger("vllm.actix_mesh")


class Model:
    """An update goes from `begin` to `finish`, and the model must not run in between."""

    def __init__(self, module: Any, config: Any, device: Any, *, is_cold: bool) -> None:
        self._module = module
        self._config = config
        self._device = device
        self._is_cold = is_cold
        """It is being loaded for the first time, and vLLM has yet to process its weights."""
        self._written: set[str] = set()
        """The parameters that the last plan writes in place."""

        # vLLM would do this only after the load, and a plan needs it.
        if is_cold and direct.direct_reload_enabled():
            direct.record_checkpoint_layout(module)
        self.can_plan = _can_plan(module)

    def memory(self) -> list[int]:
        """A plan holds for as long as this stays the same."""
        return [tensor.untyped_storage().data_ptr() for tensor in self._tensors()] if self.can_plan else []

    def _tensors(self) -> list[Any]:
        """Those that a checkpoint fills, as against those that vLLM derives."""
        return [tensor for _, tensor in direct.loadable_tensors(self._module) if hasattr(tensor, "_ckpt")]

    def begin(self) -> bool:
        """Gives the parameters a checkpoint's layout. True if that has changed nothing, so that `abandon` will do."""
        if not direct.reloads_directly(self._module):
            if not self._is_cold:
                reload.start_reload(self._module)
            return False

        def layouts() -> list[tuple[Any, ...]]:
            return [(each.shape, each.stride(), each.dtype, each.storage_offset()) for each in tensors]

        tensors = self._tensors()
        before = layouts()
        reload.start_reload(self._module)
        return layouts() == before and not any(getattr(tensor, "fill_on_reload", False) for tensor in tensors)

    def abandon(self) -> None:
        """Ends an update without processing the weights again, for which vLLM has no call."""
        lifecycle._weight_update_active = False
        vars(self._module).pop("_direct_reload_begun", None)
        vars(self._module).pop("_loaded_params", None)

    def plan(self, catalog: list[Published]) -> Landing:
        """Traces the model's own `load_weights`. If it can plan at all, call this after `begin`."""
        self._pop_missing_shards()
        plan = self._trace(catalog) if self.can_plan else None
        if plan is None:
            self._written = set()
            return Landing(catalog, lambda _: None)

        writes = (write for entry in plan.entries.values() for write in entry.writes or ())
        written = {f"{write.module}.{write.tensor}".lstrip(".") for write in writes}
        landing = Landing(catalog, plan.get_dest)

        # Otherwise only `load_weights` can tell which parameters it fills.
        if not landing.wholes:
            if missing := self._pop_missing_shards():
                raise _misfit(f"nothing fills {missing[:8]}")
            self._check_complete(written)
        self._written = written
        return landing

    def _trace(self, catalog: list[Published]) -> Any:
        metadata = [ParamMeta(tensor.plain_name, tensor.dtype, tensor.shape) for tensor in catalog]
        try:
            return reload.plan_loads(self._module, metadata)
        except RuntimeError as error:
            cause = error.__cause__
            if isinstance(cause, ValueError | KeyError | AssertionError):
                raise _misfit(cause) from error

            logger.warning("Each worker reads the whole model, since vLLM has no plan for it: %s", error)
            return None

    def _pop_missing_shards(self) -> list[str]:
        """The parts of fused parameters that the loads since the last call have left out."""
        layers = [pair for pair in self._module.named_modules() if isinstance(pair[1], StackedColumnParallelLinear)]
        return [f"{name}.{shard}" for name, layer in layers for shard in layer.pop_missing_shards()]

    def _check_complete(self, loaded: set[str]) -> None:
        """Raises if a parameter would keep the values that it has."""
        try:
            if getattr(self._module, "_required_params", None):
                self._as_if_loaded(loaded, lambda: direct._check_update_complete(self._module, self._config))
            elif self._is_cold or direct.reloads_directly(self._module):
                # No checkpoint has shown what is needed. This is the stricter of vLLM's two checks.
                DefaultModelLoader.track_weights_loading(None, self._module, set(loaded), quantized=True)
        except (RuntimeError, ValueError) as error:
            raise _misfit(error) from error

    def _as_if_loaded(self, loaded: set[str], check: Callable[[], None]) -> None:
        self._module._loaded_params = loaded
        try:
            check()
        finally:
            self._module._loaded_params = set()

    def synchronize(self) -> None:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def finish(self, landing: Landing) -> None:
        """Makes the model compute with what has landed."""
        landing.copy_staged()

        loaded = self._module.load_weights(landing.wholes) if landing.wholes else set()
        if landing.wholes and loaded is not None:
            self._check_complete(self._written | loaded)
        for name in self._written | (loaded or set()):
            direct.mark_loaded(self._module, name)

        if not self._is_cold:
            reload.finish_reload(self._module, self._config, self._device)
            self._repack_experts()
        elif direct.reloads_directly(self._module):
            # What a first load fills, every update must fill.
            self._module._required_params = self._module._loaded_params
            self.abandon()

        self._is_cold = False
        self.synchronize()

    def _repack_experts(self) -> None:
        """vLLM packs a CPU model's experts for its kernel only at the first load, and then computes nonsense."""
        if self._device.type != "cpu":
            return

        from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

        for layer in self._module.modules():
            kernel = getattr(getattr(layer, "quant_method", None), "moe_kernel", None)
            if kernel is not None and isinstance(kernel.fused_experts, CPUUnquantizedExperts):
                kernel.fused_experts.process_weights_after_loading(layer)


def _can_plan(module: Any) -> bool:
    try:
        reload.check_plannable(module)
    except RuntimeError:
        return False
    return True


def _misfit(cause: object) -> ValueError:
    # vLLM goes on to list the whole model.
    reason, _, _ = str(cause).partition(" The available parameters")
    return ValueError(
        "the feed's tensors don't fit this engine's model. Publish all that its checkpoint has, under the same names, "
        f"with rename= if need be. vLLM says: {reason[:1000]}"
    )
