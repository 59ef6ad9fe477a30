"""What we replace in a layer's quantisation method. Creating and loading the weights stay SGLang's."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner.base import DispatchMoeRunnerCore, MoeRunnerConfig
from sglang.srt.layers.moe.moe_runner.runner import MoeRunner
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput, StandardDispatchOutput
from sglang.srt.layers.moe.topk import TopKOutput, TopKOutputChecker
from sglang.srt.layers.moe.utils import RegisteredMoeRunnerBackend
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.runtime_context import get_exec

from moe_kernels_plugins import SGLANG_BACKEND

from ..serving.experts import ServedExperts
from ..serving.groups import refined
from ..serving.options import attributes, optional
from ..serving.policy import Unserved
from . import known, schemes, translate
from .fallback import LOADING, hand_back

OVERRIDES = ("create_moe_runner", "get_moe_runner_backend", *LOADING, "apply")
_BACKEND = RegisteredMoeRunnerBackend(SGLANG_BACKEND)


class Method(FusedMoEMethodBase):
    load_up_proj_weight_first = False
    when_prepared: Callable[[], None] | None = None
    model_scales = False  # applies the routed scaling that it has also asked of the runner

    def create_weights(self, layer: FusedMoE, **sizes: Any) -> None:
        planned = schemes.plan(layer, self)
        if optional(self, "is_fp4_expert"):  # as SGLang's FP4 runners ask for them
            sizes["fp4_scale_dtype"] = torch.float8_e8m0fnu
        with refined(planned, translate.group_repeats(planned, layer), sizes) as arguments:
            super().create_weights(layer=layer, **arguments)

    def create_moe_runner(self, layer: FusedMoE, moe_runner_config: MoeRunnerConfig) -> None:
        config = self.moe_runner_config = moe_runner_config
        self.load_up_proj_weight_first = False  # a compressed-tensors scheme may have set it
        self.runner = MoeRunner(_BACKEND, config)
        self.served = self._translate(layer)

    def note_construction(self, layer: FusedMoE) -> None:
        self._born_with = list(attributes(layer)), [*attributes(self), "_born_with", *vars(Method)]

    def judge_again(self, layer: FusedMoE) -> None:
        """Models change a finished layer: GigaChat its activation, Inkling its rows' order."""
        for owner, names in zip((layer, self), self._born_with, strict=True):
            known.ADDITIONS.check_additions(owner, names)
        translate.check_layer(layer)
        self.served = self._translate(layer)

    def _translate(self, layer: FusedMoE) -> ServedExperts:
        config, scheme = layer.moe_runner_config, schemes.scheme(layer, self)
        translate.check_scheme(scheme, layer)
        served = ServedExperts(
            *translate.parameters(layer, scheme),
            name=layer.layer_name or f"MoE layer {layer.layer_id}",
            dtype=config.params_dtype,
            activation=translate.activation(config),
            activation_precision=scheme.precision,
            weight_input=config.apply_router_weight_on_input,
            batch_invariant=get_exec().deterministic.enable_deterministic_inference,
        )
        served.check_names(layer, harmless=("blockscale_swizzled",))  # room for another kernel's layout
        return served

    def get_moe_runner_backend(self, layer: FusedMoE) -> RegisteredMoeRunnerBackend:
        return _BACKEND

    def process_weights_after_loading(self, layer: FusedMoE) -> None:
        config = self.moe_runner_config
        announce, self.when_prepared = self.when_prepared, None
        try:
            if not self.served.backend:
                self.judge_again(layer)
                self.served.check_values(layer)
        except Unserved as reason:
            hand_back(layer, reason)
            layer.quant_method.process_weights_after_loading(layer)
        else:
            self.served.prepare(layer, 1 if config.no_combine else config.top_k or 1)
        if announce is not None:
            announce()

    def restore_weights_before_loading(self, layer: FusedMoE) -> None:
        self.served.restore(layer)

    def apply(self, layer: FusedMoE, dispatch_output: StandardDispatchOutput) -> StandardCombineInput:
        return self.runner.run(dispatch_output, self)


class Core(DispatchMoeRunnerCore):
    runner_backend = _BACKEND

    def run_from_dispatch(
        self,
        dispatch_output: StandardDispatchOutput,
        quant_info: Method,
        runner_config: MoeRunnerConfig,
        hooks: Any = None,
    ) -> StandardCombineInput:
        x, layer, served = dispatch_output.hidden_states, runner_config.layer, quant_info.served
        given = dict(zip(dispatch_output._fields, dispatch_output, strict=True), hooks=hooks)
        if unknown := known.CALL.unknown(given, {}):
            raise _too_late(layer, ", ".join(unknown))
        weights, ids, expert_map = _choice(layer, dispatch_output.topk_output)
        scale = runner_config.routed_scaling_factor
        if scale is None or quant_info.model_scales:
            scale = 1
        on_input = runner_config.apply_router_weight_on_input

        if runner_config.no_combine:  # every (token, expert) pair becomes a token, and nothing is scaled
            if not (on_input or runner_config.no_combine_keep_router_weight):
                weights = torch.ones_like(weights)
            rows = x.repeat_interleave(ids.shape[1], 0)
            y = served.experts(layer, rows, weights.reshape(-1, 1), ids.reshape(-1, 1), expert_map=expert_map)
            return StandardCombineInput(y.unflatten(0, ids.shape))

        if scale != 1 and not on_input:  # the weights are far fewer than the outputs, and are not rounded
            weights, scale = weights.float() * scale, 1
        y = served.experts(layer, x, weights, ids, expert_map=expert_map)
        return StandardCombineInput(y if scale == 1 else y.mul_(scale))


def _choice(layer: FusedMoE, chosen: TopKOutput) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """The weights, the ids, and the map that makes those local unless the dispatcher has done so."""
    if TopKOutputChecker.format_is_standard(chosen):
        return chosen.topk_weights, chosen.topk_ids, None
    if TopKOutputChecker.format_is_bypassed(chosen):
        chosen = chosen.to_standard()
        weights, ids = chosen.topk_weights, chosen.topk_ids
    elif TopKOutputChecker.format_is_packed(chosen):  # the id, above the bits of a bfloat16 weight
        weights, ids = (chosen.packed_topk_ids << 16).view(torch.float32), chosen.packed_topk_ids >> 16
    else:
        raise _too_late(layer, type(chosen).__name__)
    layer.dispatcher.prebuild()
    return weights, ids, layer.dispatcher.local_expert_mapping


def _too_late(layer: FusedMoE, what: str) -> RuntimeError:
    """The weights are in our layout by now, so the layer cannot go back to SGLang."""
    return RuntimeError(
        f"moe_kernels cannot apply {what} in {layer.layer_name}. Choose another --moe-runner-backend."
    )
