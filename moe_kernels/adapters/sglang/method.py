"""What we replace in a layer's quantisation method. Creating and loading the weights stay SGLang's."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner.base import DispatchMoeRunnerCore, MoeRunnerConfig
from sglang.srt.layers.moe.moe_runner.runner import MoeRunner
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput, StandardDispatchOutput
from sglang.srt.layers.moe.topk import TopKOutputChecker
from sglang.srt.layers.moe.utils import RegisteredMoeRunnerBackend
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.runtime_context import get_exec

from moe_kernels_plugins import SGLANG_BACKEND

from ..serving.experts import ServedExperts
from . import translate

LOADING = ("process_weights_after_loading", "restore_weights_before_loading")
OVERRIDES = ("create_moe_runner", "get_moe_runner_backend", *LOADING, "apply")
_BACKEND = RegisteredMoeRunnerBackend(SGLANG_BACKEND)


class Method(FusedMoEMethodBase):
    load_up_proj_weight_first = False
    when_prepared: Callable[[], None] | None = None

    def create_moe_runner(self, layer: FusedMoE, moe_runner_config: MoeRunnerConfig) -> None:
        config = self.moe_runner_config = moe_runner_config
        self.load_up_proj_weight_first = False  # a compressed-tensors scheme may have set it
        self.runner = MoeRunner(_BACKEND, config)
        self.routed_scale = 1.0 if config.routed_scaling_factor is None else config.routed_scaling_factor
        self.served = ServedExperts(
            *translate.parameters(layer),
            name=layer.layer_name or f"MoE layer {layer.layer_id}",
            dtype=config.params_dtype,
            activation=translate.activation(config),
            weight_input=config.apply_router_weight_on_input,
            batch_invariant=get_exec().deterministic.enable_deterministic_inference,
        )

    def get_moe_runner_backend(self, layer: FusedMoE) -> RegisteredMoeRunnerBackend:
        return _BACKEND

    def process_weights_after_loading(self, layer: FusedMoE) -> None:
        config = self.moe_runner_config
        self.served.prepare(layer, 1 if config.no_combine else config.top_k or 1)
        if self.when_prepared is not None:
            self.when_prepared()
            self.when_prepared = None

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
        x, chosen, layer = dispatch_output.hidden_states, dispatch_output.topk_output, runner_config.layer
        served, scale, expert_map = quant_info.served, quant_info.routed_scale, None
        if TopKOutputChecker.format_is_bypassed(chosen):
            chosen = chosen.to_standard()
            layer.dispatcher.prebuild()  # it has had no ids to make local
            expert_map = layer.dispatcher.local_expert_mapping
        weights, ids = chosen.topk_weights, chosen.topk_ids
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
