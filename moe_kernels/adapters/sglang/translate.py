"""SGLang's description of a layer in our terms. Whatever has no translation raises `Unserved`."""

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner.base import MoeRunnerConfig
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.runtime_context import get_device, get_exec, get_lora, get_parallel, get_server_args
from torch import nn

from moe_kernels_plugins import SGLANG_BACKEND

from ...formats import nvfp4
from ...spec.activation import Activation
from ..serving.experts import check_limits
from ..serving.parameters import Parameters
from ..serving.policy import Unserved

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


def check_server() -> None:
    moe, lora, device = get_exec().moe, get_lora(), get_device().device
    overruled = get_server_args().moe_runner_backend == SGLANG_BACKEND != moe.moe_runner_backend
    obstacles = {
        f"SGLang replaced the runner with {moe.moe_runner_backend}": overruled,
        f"the {device} device": device not in ("cuda", "cpu"),
        "ROCm": torch.version.hip is not None,
        "LoRA": lora.enable_lora or lora.lora_paths,
        f"the {moe.moe_a2a_backend} dispatcher": moe.moe_a2a_backend != "none",
        "KTransformers": moe.kt_weight_path is not None,
        "paged experts": moe.enable_paged_experts,
        "--dwdp-size": get_parallel().dwdp_size > 1,
    }
    for obstacle, present in obstacles.items():
        if present:
            raise Unserved(obstacle)


def check_layer(layer: FusedMoE) -> None:
    config = layer.moe_runner_config
    if type(layer) is not FusedMoE:
        raise Unserved(f"the layer class {type(layer).__name__}")
    if config.no_combine_rows:
        raise Unserved("an output of uncombined rows")
    check_limits(config.params_dtype, config.num_local_experts, config.top_k or 1)
    activation(config)


def weight_format(layer: FusedMoE, method: FusedMoEMethodBase) -> str:
    name, config = type(layer.scheme or method).__name__, getattr(method, "quant_config", None)
    if name not in _FORMATS:
        raise Unserved(f"the weight format of {name}")
    if getattr(method, "use_mxfp8", False) or getattr(method, "is_fp4_expert", False):
        raise Unserved("mxfp8 or fp4 experts in an fp8 checkpoint")
    if name.startswith(("Fp8", "ModelOpt")):
        if not getattr(config, f"is_checkpoint_{_FORMATS[name]}_serialized"):
            raise Unserved("weights that are quantised while loading")
        if getattr(config, "is_awq", False):
            raise Unserved("nvfp4 with AWQ's input scales")
        if (group := getattr(config, "group_size", nvfp4.GROUP)) != nvfp4.GROUP:
            raise Unserved(f"nvfp4 in groups of {group}")
    return _FORMATS[name]


def parameters(layer: FusedMoE) -> tuple[Parameters, Parameters]:
    """Valid once the method has created its weights. Tensor parallelism may refine each grid of scales."""
    config, format = layer.moe_runner_config, weight_format(layer, layer.quant_method)
    owner = layer.scheme or layer.quant_method
    up = getattr(owner, "weight_block_size", None)
    down = getattr(owner, "w2_weight_block_size", None) or up
    interleaved = config.gate_up_interleaved and config.gemm1_alpha is not None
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
