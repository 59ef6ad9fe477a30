"""A call: from what SGLang's dispatcher brings to what its combine takes."""

from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner.base import DispatchMoeRunnerCore, MoeRunnerConfig
from sglang.srt.layers.moe.token_dispatcher.base import CombineInput, DispatchOutput
from sglang.srt.layers.moe.token_dispatcher.deepep import DeepEPLLCombineInput, DeepEPNormalCombineInput
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput, StandardDispatchOutput
from sglang.srt.layers.moe.topk import TopKOutput, TopKOutputChecker

from . import known
from .all_to_all import LOCAL_IDS
from .method import BACKEND, Method


class Core(DispatchMoeRunnerCore):
    runner_backend = BACKEND

    def run_from_dispatch(
        self,
        dispatch_output: DispatchOutput,
        quant_info: Method,
        runner_config: MoeRunnerConfig,
        hooks: Any = None,
    ) -> CombineInput:
        layer, format = runner_config.layer, dispatch_output.format
        given = dict(zip(dispatch_output._fields, dispatch_output, strict=True), hooks=hooks)
        if unknown := (known.CALL if format.is_standard() else known.DISPATCHED).unknown(given, {}):
            raise _too_late(layer, ", ".join(unknown))
        if format.is_standard():
            return _standard(dispatch_output, quant_info, runner_config)
        return _after_all_to_all(dispatch_output, quant_info, layer)


def _after_all_to_all(given: Any, method: Method, layer: FusedMoE) -> CombineInput:
    """The routed scaling is in the weights already, or the model applies it: see `router_scales`."""
    x, scale, served = given.hidden_states, given.hidden_states_scale, method.served
    if given.format.is_deepep_ll():  # the ids and weights are those of our own tokens, for the combine
        y = served.batched(layer, x, given.masked_m, x_scale=scale, expected_rows=given.expected_m)
        return DeepEPLLCombineInput(y, given.topk_ids, given.topk_weights)
    if not given.format.is_deepep_normal():
        raise _too_late(layer, type(given).__name__)
    call = {"x_scale": scale, "expert_map": getattr(layer, LOCAL_IDS)}
    y = served.experts(layer, x, given.topk_weights, given.topk_ids, **call)
    return DeepEPNormalCombineInput(y, given.topk_ids, given.topk_weights)


def _standard(given: StandardDispatchOutput, method: Method, config: MoeRunnerConfig) -> StandardCombineInput:
    x, layer, served = given.hidden_states, config.layer, method.served
    weights, ids, expert_map = _choice(layer, given.topk_output)
    scale = config.routed_scaling_factor
    if scale is None or method.model_scales:
        scale = 1
    on_input = config.apply_router_weight_on_input

    if config.no_combine:  # every (token, expert) pair becomes a token, and nothing is scaled
        if not (on_input or config.no_combine_keep_router_weight):
            weights = torch.ones_like(weights)
        rows = x.repeat_interleave(ids.shape[1], 0)
        y = served.experts(layer, rows, weights.reshape(-1, 1), ids.reshape(-1, 1), expert_map=expert_map)
        return StandardCombineInput(y.unflatten(0, ids.shape))

    if scale != 1 and not on_input:  # the weights are far fewer than the outputs, and are not rounded
        weights, scale = weights.float() * scale, 1
    y = served.experts(layer, x, weights, ids, expert_map=expert_map)
    return StandardCombineInput(y if scale == 1 else y.mul_(scale))


def _choice(layer: FusedMoE, chosen: TopKOutput) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """The weights, the ids, and their map. The dispatcher has made only plain ones local."""
    if TopKOutputChecker.format_is_standard(chosen):
        return chosen.topk_weights, chosen.topk_ids, getattr(layer, LOCAL_IDS, None)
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
