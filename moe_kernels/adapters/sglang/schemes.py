"""What a layer's weights mean in SGLang, and to what their activations may be rounded.

The tensors tell the format wherever they can. Packed integers and quantisation while loading are told by the
settings, which are there before the weights are.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from sglang.srt.runtime_context import get_exec, get_model

from ...formats import traits
from ..serving import packings, schemes, speed, storage
from ..serving.hooks import stock_class
from ..serving.options import optional
from ..serving.policy import Unserved, check_obstacles
from ..serving.schemes import Scheme

_USERS_PRECISIONS = {"fp8": "fp8", "bf16": "16bit"}  # --flashinfer-mxfp4-moe-precision
# These bring, or write to, parameters as SGLang's own processing leaves them.
_PROCESSED_LOADS = ("sharded_state", "presharded", "flash_rl", "ipc_cache")


def _fp8(_: Any, settings: Any) -> Scheme | None:
    if settings.is_checkpoint_fp8_serialized or settings.is_fp4_experts:
        return None
    return schemes.online("mxfp8" if settings.use_mxfp8 else "fp8-tensor", "fp8")


def _compressed(owner: Any, _: Any) -> Scheme | None:
    if not optional(owner, "packed_factor"):
        return None
    return schemes.compressed(owner) if optional(owner, "input_quant") else schemes.transposed(owner)


def _w4afp8(_: Any, settings: Any) -> Scheme:
    return Scheme("int4", packings.SIGNED_NIBBLES, "fp8", grouping=settings, container=storage.SIGNED_BYTES)


# By the name of the checkpoint's quantisation. Under others, such as Quark's, tensors that look the same may
# hold rotated or reordered values. Each is given the layer's scheme, or else its method, and the settings.
_PLANS: dict[str, Callable[[Any, Any], Scheme | None]] = {
    **dict.fromkeys(("mxfp4", "w8a8_int8", "modelopt_fp8", "modelopt_fp4"), schemes.unplanned),
    **dict.fromkeys(("minimax_m3_nvfp4", "inkling_nvfp4"), schemes.unplanned),
    "fp8": _fp8,
    "mxfp8": _fp8,
    "compressed_tensors": _compressed,
    "w4afp8": _w4afp8,
    "gptq_marlin": lambda _, settings: schemes.gptq(settings),
    "awq_marlin": lambda _, settings: schemes.awq(settings),
    "moe_wna16": lambda _, settings: schemes.wna16(settings),
}


def plan(layer: FusedMoE, method: FusedMoEMethodBase) -> Scheme | None:
    """From the settings alone. None if the tensors are to tell."""
    owner, settings = layer.scheme or method, schemes.settings(layer, method)
    if not isinstance(method, FusedMoEMethodBase):  # a wrapper, which lays the weights out for its own kernel
        raise Unserved(f"the weight layout of {type(method).__name__}")
    for each in (method, owner):
        schemes.check_origin(stock_class(each), "sglang.srt.layers.quantization.")
    if isinstance(method, UnquantizedFusedMoEMethod):
        return Scheme("dense")
    if (name := settings.get_name()) not in _PLANS:
        raise Unserved(f"{name} weights in {type(owner).__name__}")
    return _PLANS[name](owner, settings)


def _mxfp4(layer: FusedMoE, settings: Any) -> Scheme:
    look_up = optional(settings, "_get_moe_scheme_dict")  # of compressed-tensors
    declared = schemes.declared(look_up and look_up(layer, layer.layer_name).get("input_activations"))
    if optional(settings, "is_dsv4_fp4_experts"):  # alone among FP4 experts in an fp8 checkpoint
        declared = "fp8"
    precision = _USERS_PRECISIONS.get(get_exec().moe.flashinfer_mxfp4_moe_precision, declared)
    is_signed = any(parameter.dtype == torch.int8 for parameter in layer.parameters(recurse=False))
    return Scheme("mxfp4", packings.SIGNED_BYTES if is_signed else {}, precision)


# For each format that the tensors tell.
_SCHEMES: dict[str, Callable[[FusedMoE, Any], Scheme]] = {
    "fp8": lambda *_: Scheme("fp8"),
    "nvfp4": lambda *_: Scheme("nvfp4"),
    "int8": lambda *_: Scheme("int8", precision="int8"),
    "mxfp8": lambda *_: Scheme("mxfp8", precision="fp8"),
    "mxfp4": _mxfp4,
}


def scheme(layer: FusedMoE, method: FusedMoEMethodBase) -> Scheme:
    """Of a layer whose weights are created, and not yet processed."""
    planned, settings = plan(layer, method), schemes.settings(layer, method)
    format = schemes.held_format(layer, planned)
    found = planned or _SCHEMES[format](layer, settings)
    is_repacked = traits(format).repacking and speed.request() in ("auto", "cutlass")
    is_rewritten = is_repacked or found.packing or found.variant or optional(method, "use_mxfp8")
    load_format, is_serialized = (
        get_model().load_format,
        optional(settings, f"is_checkpoint_{format}_serialized"),
    )
    check_obstacles(
        {
            f"quantisation to {format} by SGLang's loader": not planned and is_serialized is False,
            "nvfp4 with AWQ's input scales": not planned and optional(settings, "is_awq"),
            f"{format} weights under --load-format {load_format}": is_rewritten
            and load_format in _PROCESSED_LOADS,
        }
    )
    return found
