"""Leaving a layer to vLLM."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from ..serving.policy import Unserved, leave

REASON = "_moe_kernels_unserved"


def decline(layer: RoutedExperts, name: str, reason: Unserved) -> None:
    """From now on the layer gets vLLM's own method."""
    vars(layer)[REASON] = leave(name, str(reason))


def hand_back(layer: RoutedExperts, reason: Unserved, sizes: dict[str, Any]) -> None:
    """For a layer that is loaded but not processed. `sizes` are those that its weights were created with."""
    decline(layer, layer.layer_name, reason)
    moe, loaded = layer.moe_config, dict(layer._parameters)
    widths = moe.hidden_dim, moe.intermediate_size_per_partition
    method = layer._get_quant_method(layer.layer_name, layer.quant_config, moe)
    with torch.device("meta"):  # a method learns its sizes here
        method.create_weights(layer=layer, **sizes)
    wanted, layer._parameters = layer._parameters, loaded
    fits = method.maybe_roundup_sizes(*widths, moe.in_dtype, moe.moe_parallel_config) == widths
    if not fits or _outline(wanted) != _outline(loaded):
        raise Unserved(
            f"moe_kernels cannot serve {layer.layer_name} ({reason}), and learned of it after the weights "
            "were loaded in other shapes than vLLM's kernel needs. Start without MOE_KERNELS."
        )
    layer._replace_quant_method(method)


def _outline(parameters: dict[str, Any]) -> dict[str, Any]:
    return {name: (p.shape, p.dtype) for name, p in parameters.items() if p is not None}
