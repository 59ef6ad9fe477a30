"""What a layer's weights mean in vLLM, and to what their activations may be rounded.

The tensors tell the format wherever they can. Packed integers and quantisation while loading are told by the
settings, which are there before the weights are.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.config.quantization import layer_target_spec_scope, user_activation_override
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.quantization.online.base import _ONLINE_MOE_METHODS
from vllm.model_executor.layers.quantization.online.moe_base import OnlineMoEMethodBase
from vllm.model_executor.layers.quantization.utils import quant_utils as keys

from ...formats import traits
from ..serving import schemes
from ..serving.hooks import stock_class
from ..serving.options import optional
from ..serving.policy import Unserved, check_obstacles
from ..serving.schemes import Scheme

_PRECISIONS = {torch.float8_e4m3fn: "fp8", torch.int8: "int8", torch.uint8: "fp4"}  # by a QuantKey's dtype
_ONLINE = {
    keys.kFp8StaticTensorSym: schemes.online("fp8-tensor"),
    keys.kFp8Static128BlockSym: schemes.online("fp8-block"),
    keys.kFp8StaticChannelSym: schemes.online("fp8-channel"),
    keys.kMxfp8Static: schemes.online("mxfp8", "fp8"),
    keys.kInt8StaticChannelSym: schemes.online("int8-channel"),  # `int8_per_channel_weight_only`
}


def _compressed(_: RoutedExperts, method: Any) -> Scheme | None:
    return schemes.compressed(method) if optional(method, "packed_factor") else None


def _gptq(layer: RoutedExperts, method: Any) -> Scheme:
    """This method creates biases whether or not the checkpoint has any."""
    scheme = schemes.gptq(method.quant_config)
    return dataclasses.replace(scheme, spare=scheme.spare + ("bias",) * (not layer._loaded_expert_biases))


# By the name of the checkpoint's quantisation. Under others, such as Quark's, tensors that look the same may
# hold rotated or reordered values.
_PLANS: dict[str, Callable[[RoutedExperts, Any], Scheme | None]] = {
    **dict.fromkeys(("fp8", "deepseek_v4_fp8", "mxfp4", "gpt_oss_mxfp4"), schemes.unplanned),
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed"), schemes.unplanned),
    "compressed-tensors": _compressed,
    "w4afp8": _compressed,  # converted as it loads
    "auto_gptq": _gptq,
    "auto_awq": lambda _, method: schemes.awq(method.quant_config),
    "moe_wna16": lambda _, method: schemes.wna16(method.quant_config),
}


def plan(layer: RoutedExperts, method: FusedMoEMethodBase) -> Scheme | None:
    """From the settings alone. None if the tensors are to tell."""
    schemes.check_origin(kind := stock_class(method), "vllm.model_executor.layers.")
    check_obstacles(
        {
            "a quantised checkpoint that is quantised again": optional(method, "requantization_source"),
            "quantisation while loading under VLLM_RELOAD_MODE=direct": "create_weights" in vars(method),
        }
    )
    if isinstance(method, UnquantizedFusedMoEMethod):
        return Scheme("dense")
    if isinstance(method, OnlineMoEMethodBase):
        key = next((key for key, registered in _ONLINE_MOE_METHODS.items() if registered is kind), None)
        if key not in _ONLINE:
            raise Unserved(f"quantisation while loading by {kind.__name__}")
        return _ONLINE[key]
    name = schemes.settings(layer, method).get_name()
    if name not in _PLANS:
        raise Unserved(f"{name} weights in {kind.__name__}")
    return _PLANS[name](layer, method)


def _precision(key: Any) -> str:
    return _PRECISIONS.get(key.dtype, "16bit") if key is not None and key.symmetric else "16bit"


def _declared(layer: RoutedExperts, otherwise: str) -> str:
    """Most methods for compressed-tensors keep nothing of the checkpoint's declaration."""
    if (look_up := optional(layer.quant_config, "get_scheme_dict")) is None:
        return otherwise
    found = look_up(layer, f"{layer.layer_name}.0.{layer.ckpt_down_proj_name}")
    return schemes.declared(found and found.get("input_activations"))


def _for_nvfp4(_: RoutedExperts, method: Any) -> None:
    if envs.VLLM_STRICT_QUANT_SCHEME and not method.use_a16:
        raise Unserved("fp4 activations, on which VLLM_STRICT_QUANT_SCHEME insists")


# The precision of the activations, for each format that the tensors tell.
_DECLARED: dict[str, Callable[[RoutedExperts, Any], str | None]] = {
    "fp8": lambda *_: None,
    "nvfp4": _for_nvfp4,
    "int8": lambda layer, _: _declared(layer, "16bit"),
    "mxfp8": lambda layer, _: _declared(layer, "fp8"),
    "mxfp4": lambda layer, method: _declared(layer, _precision(optional(method, "activation_key"))),
}


def _users_precision(layer: RoutedExperts, config: VllmConfig) -> str | None:
    """From `--quantization-config`, for all MoE layers or for a pattern of names."""
    online, target = optional(layer.quant_config, "online_quantization_config"), None
    if online is not None and online.args.targets is not None:
        target = online._resolve_targets_quant_method_metadata(layer.layer_name, type(layer))
    with layer_target_spec_scope(target and target[3]):
        key, is_given = user_activation_override("moe", config)
    return _precision(key) if is_given else None


def scheme(layer: RoutedExperts, method: FusedMoEMethodBase, config: VllmConfig) -> Scheme:
    """Of a layer whose weights are created, and not yet processed."""
    planned = plan(layer, method)
    format = schemes.held_format(layer, planned)
    found = planned or Scheme(format, precision=_DECLARED[format](layer, method))
    precision = _users_precision(layer, config) or found.precision
    # A precision is a permission to us. Only the format's default is what our kernels always do.
    is_optional = precision not in (None, "16bit", traits(format).default_precision)
    if is_optional and envs.VLLM_STRICT_QUANT_SCHEME:
        raise Unserved(f"{precision} activations, on which VLLM_STRICT_QUANT_SCHEME insists")
    return dataclasses.replace(found, precision=precision)
