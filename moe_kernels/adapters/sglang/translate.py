"""SGLang's description of a layer in our terms. Whatever has no translation raises `Unserved`."""

from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner.base import MoeRunnerConfig
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.runtime_context import get_device
from torch import nn

from ...formats import nvfp4
from ...spec.activation import Activation
from ..serving.experts import check_limits
from ..serving.options import optional
from ..serving.parameters import Parameters
from ..serving.policy import Unserved
from . import known

# Exact names of methods and compressed-tensors schemes: a subclass may mean something else.
_FORMATS = {
    "UnquantizedFusedMoEMethod": "dense",
    "Fp8MoEMethod": "fp8",
    "ModelOptFp8MoEMethod": "fp8",
    "CompressedTensorsW8A8Fp8MoE": "fp8",
    "ModelOptNvFp4FusedMoEMethod": "nvfp4",
    "CompressedTensorsW4A4Nvfp4MoE": "nvfp4",
    "CompressedTensorsW4A16Nvfp4MoE": "nvfp4",
    "Mxfp4MoEMethod": "mxfp4",
    "CompressedTensorsW4A16Mxfp4MoE": "mxfp4",
}
_SCALING_OFF_CUDA = ("deepseek_v2", "glm4_moe", "glm4_moe_lite", "minicpm5")  # modules of sglang.srt.models


def check_layer(layer: FusedMoE) -> None:
    config = layer.moe_runner_config
    if type(layer) is not FusedMoE:
        raise Unserved(f"the layer class {type(layer).__name__}")
    if config.no_combine_rows:
        raise Unserved("an output of uncombined rows")
    known.CONFIG.check_fields(config)
    check_limits(config.params_dtype, config.num_local_experts, config.top_k or 1)
    activation(config)


def weight_format(layer: FusedMoE, method: FusedMoEMethodBase) -> str:
    name, config = type(layer.scheme or method).__name__, optional(method, "quant_config")
    if name not in _FORMATS:
        raise Unserved(f"the weight format of {name}")
    if optional(method, "use_mxfp8") or optional(method, "is_fp4_expert"):
        raise Unserved("mxfp8 or fp4 experts in an fp8 checkpoint")
    if name.startswith(("Fp8", "ModelOpt")):
        if not getattr(config, f"is_checkpoint_{_FORMATS[name]}_serialized"):
            raise Unserved("weights that are quantised while loading")
        if optional(config, "is_awq"):
            raise Unserved("nvfp4 with AWQ's input scales")
        if (group := optional(config, "group_size")) not in (None, nvfp4.GROUP):
            raise Unserved(f"nvfp4 in groups of {group}")
    return _FORMATS[name]


def parameters(layer: FusedMoE) -> tuple[Parameters, Parameters]:
    """Valid once the method has created its weights. Tensor parallelism may refine each grid of scales."""
    config, format = layer.moe_runner_config, weight_format(layer, layer.quant_method)
    owner = layer.scheme or layer.quant_method
    up = optional(owner, "weight_block_size")
    down = optional(owner, "w2_weight_block_size") or up
    interleaved = config.gate_up_interleaved and config.gemm1_alpha is not None
    if type(owner).__name__ == "ModelOptNvFp4FusedMoEMethod":  # for the others, Inkling reorders as it loads
        interleaved = interleaved or bool(optional(layer, "inference_moe_w13_interleaved"))
    w13 = Parameters(layer, "w13", format=format, block=up and tuple(up), interleaved=interleaved)
    return w13, Parameters(layer, "w2", format=format, block=down and tuple(down))


def activation(config: MoeRunnerConfig) -> Activation:
    name, gated = config.activation, config.is_gated
    alpha, clamp = config.gemm1_alpha, config.gemm1_clamp_limit
    if (name, gated) == ("silu", True):
        if alpha is not None and clamp and config.gemm1_beta in (None, 1):
            return Activation("swiglu_oai", alpha=alpha, limit=clamp)
        if alpha is None and clamp is None:  # a clamp without alpha comes after the SiLU, and ours before
            return Activation("silu", limit=config.swiglu_limit)
    plain = alpha is None and clamp is None and config.swiglu_limit is None
    if plain and name in (("gelu", "gelu_tanh") if gated else ("silu", "gelu", "relu2")):
        return Activation(name, gated=gated)
    raise Unserved(
        f"the {'gated' if gated else 'ungated'} activation {name} with alpha {alpha} and clamp {clamp}"
    )


def scales_by_itself(block: nn.Module) -> bool:
    """Off CUDA, some models apply the routed scaling that they have also asked of the runner."""
    modules = {kind.__module__.removeprefix("sglang.srt.models.") for kind in type(block).__mro__}
    return get_device().device != "cuda" and not modules.isdisjoint(_SCALING_OFF_CUDA)
