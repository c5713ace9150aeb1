"""A worker's model, through vLLM's API for reloading weights."""

from typing import Any

import torch
from vllm.distributed.weight_transfer import ParamMeta
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import StackedColumnParallelLinear
from vllm.model_executor.model_loader import DefaultModelLoader, reload
from vllm.model_executor.model_loader.reload import direct, layerwise, lifecycle
from vllm.model_executor.models.utils import _get_tied_embedding_params

from ._fit import Reference, misfit, with_head_tied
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
        self.is_intact = True
        """The last `begin` has changed nothing, so `abandon` is enough to serve again."""
        self._written: set[str] = set()
        """The parameters that the last plan writes in place."""

        # vLLM would do this only after the load, and a plan needs it.
        if is_cold and direct.direct_reload_enabled():
            direct.record_checkpoint_layout(module)
        self.can_plan = _can_plan(module)

        # Otherwise an engine may well leave out a head or a tower, or keep some parameters for good.
        is_plain = config.runner_type == "generate" and not config.is_multimodal_model
        self._needs_all = is_plain and not config.sleep_preserve_parameter_names
        self._reference = Reference.of(config.hf_config, self._needs_all)

    def fitted(self, catalog: list[Published]) -> list[Published]:
        """The names that vLLM is to load. It raises if they are plainly another model's."""
        self._reference.check(catalog)

        # vLLM also ties a checkpoint's equal head and embedding, and then leaves the setting off.
        in_text_config = getattr(self._config.hf_text_config, "tie_word_embeddings", False)
        is_tied = getattr(self._config.hf_config, "tie_word_embeddings", in_text_config)
        is_tied = is_tied or _get_tied_embedding_params(self._module)
        return with_head_tied(catalog) if is_tied else catalog

    def memory(self) -> list[int]:
        """A plan holds for as long as this stays the same."""
        return [tensor.untyped_storage().data_ptr() for tensor in self._tensors()] if self.can_plan else []

    def _tensors(self) -> list[Any]:
        """Those that a checkpoint fills, as against those that vLLM derives."""
        return [tensor for _, tensor in direct.loadable_tensors(self._module) if hasattr(tensor, "_ckpt")]

    def begin(self) -> None:
        """Gives the parameters a checkpoint's layout."""
        if not direct.reloads_directly(self._module):
            self.is_intact = False
            if not self._is_cold:
                self._drop_unfinished_layers()
                reload.start_reload(self._module)
            self._pop_missing_shards()
            return

        def layouts() -> list[tuple[Any, ...]]:
            return [(each.shape, each.stride(), each.dtype, each.storage_offset()) for each in tensors]

        tensors = self._tensors()
        before = layouts()
        try:
            reload.start_reload(self._module)
        finally:
            is_zeroed = any(getattr(tensor, "fill_on_reload", False) for tensor in tensors)
            has_begun = direct.direct_reload_active(self._module)
            self.is_intact = not has_begun or (layouts() == before and not is_zeroed)

    def _drop_unfinished_layers(self) -> None:
        """vLLM keeps the tensors that a layer has failed on, and would load them again in every later update."""
        for layer in self._module.modules():
            info = layerwise.get_layerwise_info(layer)
            if info.can_load() and info.kernel_tensors is not None:
                layerwise._place_kernel_tensors(layer, info)
                info.reset()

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
                raise misfit(f"nothing fills {missing[:8]}")
            self._check_complete(written)
        self._written = written
        return landing

    def _trace(self, catalog: list[Published]) -> Any:
        metadata = [ParamMeta(tensor.plain_name, tensor.dtype, tensor.shape) for tensor in catalog]
        try:
            return reload.plan_loads(self._module, metadata)
        except RuntimeError as error:
            if error.__cause__ is not None:
                raise _refusal(error.__cause__) from error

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
                self._check_required(loaded)
            elif self._is_cold or direct.reloads_directly(self._module):
                # No checkpoint has shown what is needed. This is the stricter of vLLM's two checks.
                DefaultModelLoader.track_weights_loading(None, self._module, set(loaded), quantized=True)
            elif self._needs_all:
                self._check_layers_complete(loaded)
        except (RuntimeError, ValueError) as error:
            raise _refusal(error) from error

    def _check_layers_complete(self, loaded: set[str]) -> None:
        """Where vLLM reloads layer by layer, it checks nothing. A head may be tied, and so not be loaded."""
        names = {name.replace(".base_layer.", ".") for name, _ in self._module.named_parameters()}
        names -= {name.replace(".base_layer.", ".") for name in loaded}

        missing = sorted(name for name in names if name.endswith(".weight") and "lm_head" not in name)
        if missing := missing + self._pop_missing_shards():
            raise ValueError(f"nothing fills {missing[:8]}")

    def _check_required(self, loaded: set[str]) -> None:
        """vLLM's own check at an update's end, which reads and removes its record of what was loaded."""
        self._module._loaded_params = loaded
        try:
            direct._check_update_complete(self._module, self._config)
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


def _refusal(cause: BaseException) -> ValueError:
    # vLLM goes on to list the whole model.
    reason, _, _ = (str(cause) or repr(cause)).partition(" The available parameters")
    return misfit(
        "publish what its checkpoint has, under the same names. The publisher's rename= changes a name, or leaves a "
        f"tensor out. vLLM says: {reason[:1000]}"
    )
