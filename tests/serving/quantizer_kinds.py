"""Integer, mxfp8 and W4A8 checkpoints as their quantisers write them, and 16-bit ones to quantise online.

Words are packed by compressed-tensors, and by the installed framework's own functions for GPTQ and AWQ.
"""

import dataclasses
import importlib
import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import oracle
import torch

from moe_kernels import ExpertWeights


class Kind(NamedTuple):
    format: str  # as `oracle.random_weights` names it
    config: dict  # the `quantization_config` of config.json
    pack: Callable[[ExpertWeights, int, dict], dict]  # one expert's tensors, by suffix
    precision: str = "16bit"  # that it declares


def _fields(weights, expert):
    """Unsigned codes `[N, K]`, zero points and scales `[N, K/G]`, and their bits."""
    data, scale = weights.data[expert], weights.scale[expert].reshape(weights.shape[1], -1)
    if weights.format == "int8":
        return data.int() + 128, torch.full_like(scale, 128).int(), scale, 8
    zero = torch.full_like(scale, 8) if weights.zero_point is None else weights.zero_point[expert]
    return torch.stack([data & 15, data >> 4], 2).flatten(1).int(), zero.int(), scale, 4


def _packers():
    if importlib.util.find_spec("vllm"):
        return importlib.import_module("vllm.model_executor.layers.quantization.utils.quant_utils")
    return importlib.import_module("sglang.srt.layers.quantization.utils")


def _pack_quantized(weights, expert, _):
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    codes, zero, scale, bits = _fields(weights, expert)
    tensors = {"weight_scale": scale.bfloat16(), "weight_shape": torch.tensor(codes.shape)}
    tensors["weight_packed"] = pack_to_int32((codes - 2 ** (bits - 1)).char(), bits)
    if weights.zero_point is not None:
        tensors["weight_zero_point"] = pack_to_int32((zero - 8).char(), bits, packed_dim=0)
    return tensors


def _gptq(weights, expert, config):
    codes, zero, scale, bits = _fields(weights, expert)
    (n, k), groups = codes.shape, scale.shape[1]
    stored_zero = zero - int(config["checkpoint_format"] == "gptq") & 2**bits - 1
    return {
        "qweight": _packers().pack_rows(codes.T, bits, k, n),
        "qzeros": _packers().pack_cols(stored_zero.T, bits, groups, n),
        "scales": scale.T.half(),
        "g_idx": (torch.arange(k) * groups // k).int(),
    }


def _awq_words(fields):
    if hasattr(_packers(), "awq_pack"):
        return _packers().awq_pack(fields.contiguous(), 4, *fields.shape)
    # SGLang has no packer for AWQ, but its moe_wna16 loader unpacks these words.
    shuffled = fields.reshape(-1, 4, 2).mT.reshape(fields.shape)
    return _packers().pack_cols(shuffled, 4, *fields.shape)


def _awq(weights, expert, _):
    codes, zero, scale, _ = _fields(weights, expert)
    return {"qweight": _awq_words(codes.T), "qzeros": _awq_words(zero.T), "scales": scale.T.half()}


def _w4afp8(weights, expert, _):
    codes, _, scale, _ = _fields(weights, expert)
    pairs = ((codes[:, 1::2] - 8) * 16 + (codes[:, 0::2] - 8) % 16).char()
    return {"weight": pairs, "weight_scale_inv": scale.float(), "input_scale": torch.tensor([0.0625])}


def _as_we_hold_them(data="weight"):
    def pack(weights, expert, _):
        return {
            data: weights.data[expert],
            "weight_scale": weights.scale[expert].reshape(weights.shape[1], -1),
        }

    return pack


def _deepseek_v4(weights, expert, _):
    scale = weights.scale[expert].view(torch.float8_e8m0fnu)
    return {"weight": weights.data[expert].view(torch.int8), "weight_scale": scale}


def _unquantized(weights, expert, _):
    return {"weight": oracle.matrix(weights, expert).bfloat16()}


def _arguments(type, bits, group=None, **others):
    strategy = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    return {"type": type, "num_bits": bits, "symmetric": True, "dynamic": False} | strategy | others


def compressed(format, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"0": group},
        "ignore": [],
    }


def packed(bits, group=None, inputs=None, **others):
    return compressed("pack-quantized", _arguments("int", bits, group, **others), inputs)


def per_token(type, **others):
    return _arguments(type, 8, strategy="token", dynamic=True, **others)


def w8a8(**others):
    return compressed("int-quantized", _arguments("int", 8), per_token("int", **others))


def gptq(bits=4, group=128, **others):
    defaults = {"desc_act": False, "sym": True, "checkpoint_format": "gptq"}
    return {"quant_method": "gptq", "bits": bits, "group_size": group} | defaults | others


def wna16(config):
    """As under `--quantization moe_wna16`."""
    return config | {"override": "moe_wna16"}


def _online(name):
    return {"quant_method": "online", "name": name}


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "GEMM"}
_MX = {bits: _arguments("float", bits, 32, scale_dtype="torch.uint8") for bits in (4, 8)}
_MX_INPUTS = _MX[8] | {"dynamic": True}
_MODELOPT_MXFP8 = {"quant_method": "modelopt_mxfp8", "quant_algo": "MXFP8", "ignore": []}
FP8_BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_GPTQ_V2 = gptq(sym=False, checkpoint_format="gptq_v2")

IN_BOTH = {
    "ct-int4-g32": Kind("int4-g32", packed(4, 32), _pack_quantized),
    "ct-int4-g128": Kind("int4-g128", packed(4, 128, actorder="weight"), _pack_quantized),
    "ct-int4-row": Kind("int4-row", packed(4), _pack_quantized),
    "ct-int8-g128": Kind("int8-g128", packed(8, 128), _pack_quantized),
    "ct-w8a8": Kind("int8-channel", w8a8(), _as_we_hold_them(), "int8"),
    "ct-w4a8": Kind("int4-g128", packed(4, 128, per_token("float")), _pack_quantized, "fp8"),
    "w4afp8": Kind("int4-g128", {"quant_method": "w4afp8"}, _w4afp8, "fp8"),
    "gptq-int4": Kind("int4-g128", gptq(), _gptq),
    "gptq-int8-row-v2": Kind("int8-row", gptq(8, -1, checkpoint_format="gptq_v2"), _gptq),
    "awq": Kind("int4-g128-zp", AWQ, _awq),
    "wna16-awq": Kind("int4-g128-zp", wna16(AWQ), _awq),
    "wna16-gptq-v1": Kind("int4-g128-zp", wna16(gptq(sym=False)), _gptq),
    "wna16-gptq-v2": Kind("int4-g128-zp", wna16(_GPTQ_V2), _gptq),
    "wna16-gptq-int8": Kind("int8-g128", wna16(gptq(8)), _gptq),
    "modelopt-mxfp8": Kind("mxfp8", _MODELOPT_MXFP8, _as_we_hold_them(), "fp8"),
    "ct-mxfp4-fp8": Kind(
        "mxfp4",
        compressed("mxfp4-pack-quantized", _MX[4], _MX_INPUTS),
        _as_we_hold_them("weight_packed"),
        "fp8",
    ),
    "deepseek-v4": Kind("mxfp4", FP8_BLOCKS, _deepseek_v4, "fp8"),
    "online-fp8": Kind("fp8-tensor", _online("fp8_per_tensor"), _unquantized, "fp8"),
    "online-mxfp8": Kind("mxfp8", _online("mxfp8"), _unquantized, "fp8"),
}
KINDS = IN_BOTH | {  # SGLang does not load these
    "ct-int4-zp": Kind("int4-g128-zp", packed(4, 128, symmetric=False), _pack_quantized),
    "ct-mxfp8": Kind("mxfp8", compressed("mxfp8-quantized", _MX[8], _MX_INPUTS), _as_we_hold_them(), "fp8"),
    "online-fp8-block": Kind("fp8-block", _online("fp8_per_block"), _unquantized, "fp8"),
    "online-fp8-channel": Kind("fp8-channel", _online("fp8_per_channel"), _unquantized, "fp8"),
    "online-int8": Kind("int8-channel", _online("int8_per_channel_weight_only"), _unquantized),
}
# Each needs kernels of its own.
ON_HOPPER = ["ct-int4-g32", "awq", "ct-w8a8", "w4afp8", "modelopt-mxfp8", "ct-mxfp4-fp8", "online-fp8"]


def is_online(kind):
    return kind.startswith("online-")


def random_weights(kind, *shape, seed):
    """Scales are bf16, as in the layer. Online kinds survive rounding in any shard of 64 columns."""
    format = KINDS[kind].format
    if is_online(kind):
        rows = oracle.random_weights("int8-channel" if "int8" in format else "fp8-channel", *shape, seed=seed)
        rows.data[..., ::64] = 127 if "int8" in format else 448
        scale = rows.scale.log2().round().exp2()
        return dataclasses.replace(rows, scale=scale.maximum(scale.max() / 4))
    weights = oracle.random_weights(format, *shape, seed=seed)
    if not weights.scale.is_floating_point():
        return weights
    return dataclasses.replace(weights, scale=weights.scale.bfloat16().to(weights.scale.dtype))
