"""What the weights of each of vLLM's methods mean, and to what their activations may be rounded."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.config.quantization import layer_target_spec_scope, user_activation_override
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from ...formats import nvfp4, traits
from ..serving import schemes
from ..serving.options import optional
from ..serving.policy import Unserved, check_obstacles
from ..serving.schemes import Scheme

_PRECISIONS = {torch.float8_e4m3fn: "fp8", torch.int8: "int8", torch.uint8: "fp4"}  # by a QuantKey's dtype
_SIZING = {"__init__", "maybe_roundup_sizes"}  # all that a subclass may define, and mean what its base does


def _precision(key: Any) -> str:
    return _PRECISIONS.get(key.dtype, "16bit") if key is not None and key.symmetric else "16bit"


def _compressed(format: str) -> Callable[[RoutedExperts, Any], Scheme]:
    """These methods keep nothing of the checkpoint's declaration."""

    def scheme(layer: RoutedExperts, _: Any) -> Scheme:
        look_up = optional(layer.quant_config, "get_scheme_dict")
        found = look_up and look_up(layer, f"{layer.layer_name}.0.{layer.ckpt_down_proj_name}")
        return Scheme(format, precision=schemes.declared(found and found.get("input_activations")))

    return scheme


def _nvfp4(_: RoutedExperts, method: Any) -> Scheme:
    if (group := (optional(method, "quant_config") or method).group_size) != nvfp4.GROUP:
        raise Unserved(f"nvfp4 in groups of {group}")
    if envs.VLLM_STRICT_QUANT_SCHEME and not method.use_a16:
        raise Unserved("fp4 activations, on which VLLM_STRICT_QUANT_SCHEME insists")
    if method.moe.qat_activation_key is not None:  # MiniMax M3 sets it in every format, for this one
        raise Unserved("activations rounded as in training")
    return Scheme("nvfp4")


def _mxfp4(_: RoutedExperts, method: Any) -> Scheme:
    return Scheme("mxfp4", precision=_precision(optional(method, "activation_key")))


def _gptq(layer: RoutedExperts, method: Any) -> Scheme:
    """This method creates biases whether or not the checkpoint has any."""
    scheme = schemes.gptq(method)
    return dataclasses.replace(scheme, spare=scheme.spare + ("bias",) * (not layer._loaded_expert_biases))


# By exact name: words of int32 do not tell their order, and a subclass may mean something else by them.
_SCHEMES: dict[str, Scheme | Callable[[RoutedExperts, Any], Scheme]] = {
    "UnquantizedFusedMoEMethod": Scheme("dense"),
    "Fp8MoEMethod": Scheme("fp8"),
    "ModelOptFp8MoEMethod": Scheme("fp8"),
    "CompressedTensorsW8A8Fp8MoEMethod": Scheme("fp8"),
    "ModelOptNvFp4FusedMoE": _nvfp4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": _nvfp4,
    "GptOssMxfp4MoEMethod": _mxfp4,
    "Mxfp4MoEMethod": _mxfp4,
    "CompressedTensorsW4A8Mxfp4MoEMethod": _mxfp4,
    "CompressedTensorsW4A4Mxfp4MoEMethod": _compressed("mxfp4"),
    "ModelOptMxFp8FusedMoE": Scheme("mxfp8", precision="fp8"),
    "CompressedTensorsW8A8Mxfp8MoEMethod": _compressed("mxfp8"),
    "CompressedTensorsW8A8Int8MoEMethod": _compressed("int8"),
    "CompressedTensorsWNA16MoEMethod": lambda _, method: schemes.compressed(method),
    "CompressedTensorsW4A8Fp8MoEMethod": lambda _, method: schemes.compressed(method),  # `w4afp8` too
    "AutoGPTQMoEMethod": _gptq,
    "AutoAWQMoEMethod": lambda _, method: schemes.awq(method),
    "MoeWNA16Method": lambda _, method: schemes.wna16(method),
    "Fp8PerTensorOnlineMoEMethod": schemes.online("fp8-tensor"),
    "Fp8PerBlockOnlineMoEMethod": schemes.online("fp8-block"),
    "Fp8PtpcOnlineMoEMethod": schemes.online("fp8-channel"),
    "Mxfp8OnlineMoEMethod": schemes.online("mxfp8", "fp8"),
    "Int8OnlineMoEMethod": schemes.online("int8-channel"),  # `int8_per_channel_weight_only`
}


def _name(kind: type) -> str:
    defined = {name for name, value in vars(kind).items() if hasattr(value, "__get__")}
    if kind.__name__ not in _SCHEMES and len(kind.__bases__) == 1 and defined <= _SIZING:
        return _name(kind.__bases__[0])
    return kind.__name__


def _users_precision(layer: RoutedExperts, config: VllmConfig) -> str | None:
    """From `--quantization-config`, for all MoE layers or for a pattern of names."""
    online, target = optional(layer.quant_config, "online_quantization_config"), None
    if online is not None and online.args.targets is not None:
        target = online._resolve_targets_quant_method_metadata(layer.layer_name, type(layer))
    with layer_target_spec_scope(target and target[3]):
        key, is_given = user_activation_override("moe", config)
    return _precision(key) if is_given else None


def scheme(layer: RoutedExperts, method: FusedMoEMethodBase, kind: type, config: VllmConfig) -> Scheme:
    """`kind` is the class that vLLM gave the method."""
    if (entry := _SCHEMES.get(_name(kind))) is None:
        raise Unserved(f"the weight format of {kind.__name__}")
    found = entry if isinstance(entry, Scheme) else entry(layer, method)
    precision = _users_precision(layer, config) or found.precision
    # A precision is a permission to us. Only the format's default is what our kernels always do.
    is_optional = precision not in (None, "16bit", traits(found.format).default_precision)
    check_obstacles(
        {
            f"{precision} activations, on which VLLM_STRICT_QUANT_SCHEME insists": is_optional
            and envs.VLLM_STRICT_QUANT_SCHEME,
            "a quantised checkpoint that is quantised again": optional(method, "requantization_source"),
            "quantisation while loading under VLLM_RELOAD_MODE=direct": "create_weights" in vars(method),
        }
    )
    return dataclasses.replace(found, precision=precision)
