"""What the weights of each of SGLang's methods mean, and to what their activations may be rounded."""

from collections.abc import Callable
from typing import Any

from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.runtime_context import get_exec, get_model

from ...formats import nvfp4
from ..serving import packings, schemes
from ..serving.options import optional
from ..serving.policy import Unserved, check_obstacles
from ..serving.schemes import Scheme

_USERS_PRECISIONS = {"fp8": "fp8", "bf16": "16bit"}  # --flashinfer-mxfp4-moe-precision
# These bring, or write to, parameters as SGLang's own processing leaves them.
_PROCESSED_LOADS = ("sharded_state", "presharded", "flash_rl", "ipc_cache")


def _mxfp4_precision(declared: str) -> str:
    return _USERS_PRECISIONS.get(get_exec().moe.flashinfer_mxfp4_moe_precision, declared)


def _mxfp4(layer: FusedMoE, _: Any) -> Scheme:
    look_up = optional(layer.quant_config, "_get_moe_scheme_dict")  # of compressed-tensors
    inputs = look_up and look_up(layer, layer.layer_name).get("input_activations")
    return Scheme("mxfp4", precision=_mxfp4_precision(schemes.declared(inputs)))


def _fp8(_: FusedMoE, method: Any) -> Scheme:
    config = method.quant_config
    if method.is_fp4_expert:  # of such models, only DeepSeek V4 was trained for fp8 activations
        precision = _mxfp4_precision("fp8" if config.is_dsv4_fp4_experts else "16bit")
        return Scheme("mxfp4", packings.SIGNED_BYTES, precision)
    if not config.is_checkpoint_fp8_serialized:
        return schemes.online("mxfp8" if method.use_mxfp8 else "fp8-tensor", "fp8")
    return Scheme("mxfp8" if method.use_mxfp8 else "fp8", precision="fp8")


def _modelopt(format: str) -> Callable[[FusedMoE, Any], Scheme]:
    def scheme(_: FusedMoE, method: Any) -> Scheme:
        config, group = method.quant_config, optional(method.quant_config, "group_size")
        is_serialized = getattr(config, f"is_checkpoint_{format}_serialized")
        check_obstacles(
            {
                "weights that ModelOpt's method quantises while loading": not is_serialized,
                "nvfp4 with AWQ's input scales": optional(config, "is_awq"),
                f"nvfp4 in groups of {group}": group not in (None, nvfp4.GROUP),
            }
        )
        return Scheme(format)

    return scheme


def _w4afp8(_: FusedMoE, method: Any) -> Scheme:
    return Scheme("int4", packings.SIGNED_NIBBLES, "fp8", grouping=method.quant_config)


# By the exact name of the layer's scheme, or else of its method: words of int32 do not tell their order,
# and a subclass may mean something else by them.
_SCHEMES: dict[str, Scheme | Callable[[FusedMoE, Any], Scheme]] = {
    "UnquantizedFusedMoEMethod": Scheme("dense"),
    "Fp8MoEMethod": _fp8,
    "ModelOptFp8MoEMethod": _modelopt("fp8"),
    "CompressedTensorsW8A8Fp8MoE": Scheme("fp8"),
    "ModelOptNvFp4FusedMoEMethod": _modelopt("nvfp4"),
    "CompressedTensorsW4A4Nvfp4MoE": Scheme("nvfp4"),
    "CompressedTensorsW4A16Nvfp4MoE": Scheme("nvfp4"),
    "Mxfp4MoEMethod": _mxfp4,
    "CompressedTensorsW4A16Mxfp4MoE": _mxfp4,
    "W8A8Int8MoEMethod": Scheme("int8", precision="int8"),
    "CompressedTensorsWNA16MoE": lambda _, scheme: schemes.transposed(scheme),
    "CompressedTensorsWNA16TritonMoE": lambda _, scheme: schemes.transposed(scheme),
    "CompressedTensorsW4AFP8MoE": lambda _, scheme: schemes.compressed(scheme),
    "W4AFp8MoEMethod": _w4afp8,
    "GPTQMarlinMoEMethod": lambda _, method: schemes.gptq(method),  # until it creates its weights
    "GPTQMarlinMoEScheme": lambda _, scheme: schemes.gptq(scheme),
    "AWQMoEScheme": lambda _, scheme: schemes.awq(scheme),
    "MoeWNA16Method": lambda _, method: schemes.wna16(method),
}


def scheme(layer: FusedMoE, method: FusedMoEMethodBase) -> Scheme:
    owner = layer.scheme or method
    if (entry := _SCHEMES.get(type(owner).__name__)) is None:
        raise Unserved(f"the weight format of {type(owner).__name__}")
    found = entry if isinstance(entry, Scheme) else entry(layer, owner)
    is_rewritten = found.packing or found.variant or optional(method, "use_mxfp8")
    if is_rewritten and (load_format := get_model().load_format) in _PROCESSED_LOADS:
        raise Unserved(f"{found.format} weights under --load-format {load_format}")
    return found
