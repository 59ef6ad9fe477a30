"""The quantisation scheme that a model's configuration declares for each module."""

import dataclasses
import re
from collections.abc import Callable

import torch

from ..formats import fp8, mxfp8
from . import compressed, gptq, targets
from .config import Config
from .files import ModelFiles
from .keys import check_unread
from .schemes import MXFP8, Declaration, Scheme, Unsupported, Verdict, block_of, excluded, integer_scheme
from .targets import Target

_MODELOPT = {
    "FP8": Scheme("fp8-tensor", static_input=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8-channel"),
    "FP8_PB_WO": Scheme("fp8-block", fp8.BLOCK, weight_only=True),
    "MXFP8": MXFP8,
    "NVFP4": Scheme("nvfp4"),
    "W4A16_NVFP4": Scheme("nvfp4"),
}
_MX_BLOCK = 1, mxfp8.GROUP
# Of routed experts in a model whose other weights and whose activations are fp8. The first key counts.
_EXPERT_DTYPE_KEYS = ("moe_quant_algo", "expert_dtype", "store_dtype", "routed_experts_quant_method")
_EXPERT_DTYPES = {
    **dict.fromkeys(("fp4", "mxfp4"), Scheme("mxfp4", precision="fp8")),
    **dict.fromkeys(("bf16", "bfloat16")),
    "nvfp4": Scheme("nvfp4"),
    "mxfp8": MXFP8,
}
_SIDE_FILES = ("quantize_config.json", "quant_config.json")  # of GPTQ and AWQ


def _beside_experts(config: Config, model: Config, *schemes: Scheme) -> Declaration:
    """All but the routed experts are in the first scheme, unless their tensors show another."""
    rules: list[tuple[Target, Verdict]] = []
    config.asked.add("moe_quant_format")  # the tensors' names say the same
    for key in _EXPERT_DTYPE_KEYS:
        for source in (model, config):
            if not re.match("fp8|float8|e4m3", name := source.get(key, str, "fp8").lower()):
                other = Unsupported(
                    f"{key} {name} is not supported; these are: fp8, {', '.join(_EXPERT_DTYPES)}"
                )
                rules.append((targets.routed, _EXPERT_DTYPES.get(name, other)))
    rules.append((targets.anything, schemes[0]))
    return Declaration(rules, ignored=excluded(config), alternatives=schemes[1:])


def _fp8(config: Config, model: Config) -> Declaration:
    if (scaling := config.get("activation_scheme", str, "dynamic").lower()) not in ("static", "dynamic"):
        config.warn(f"activation_scheme {scaling!r:.80} is unknown, so is taken as dynamic")
    block = block_of(config, "weight_block_size") if "weight_block_size" in config else None
    schemes = [Scheme("fp8-block" if block else "fp8-tensor", block, scaling == "static")]
    if block == _MX_BLOCK and scaling != "static" and config.get("scale_fmt", str, "ue8m0") == "ue8m0":
        schemes.insert(0, MXFP8)
    return _beside_experts(config, model, *schemes)


def _mxfp8(config: Config, model: Config) -> Declaration:
    return _beside_experts(config, model, MXFP8, Scheme("fp8-block", _MX_BLOCK))


def _mxfp4(config: Config, model: Config) -> Declaration:
    return Declaration([(targets.anything, Scheme("mxfp4"))], ignored=excluded(config))


def _w4afp8(config: Config, model: Config) -> Declaration:
    group = config.get("group_size", int, 128)
    routed = integer_scheme("w4afp8", 4, group, precision="fp8", scale_dtype=torch.float32)
    block = block_of(config, "weight_block_size") if "weight_block_size" in config else fp8.BLOCK
    rules: list[tuple[Target, Verdict]] = [
        (targets.routed, routed),
        (targets.anything, Scheme("fp8-block", block)),
    ]
    return Declaration(rules, ignored=excluded(config))


def _modelopt_entry(entry: Config) -> Verdict:
    if "weight_scale_encoding" in entry:
        return Unsupported("ModelOpt's weight_scale_encoding is not supported")
    if (algorithm := entry.get("quant_algo", str).upper()) not in _MODELOPT:
        return Unsupported(f"quant_algo {algorithm} is not supported; these are: {', '.join(_MODELOPT)}")
    group = _MODELOPT[algorithm].traits.group
    if group > 1 and (size := entry.get("group_size", int, group)) != group:
        return Unsupported(f"{algorithm} with group_size {size} is not supported")
    return _MODELOPT[algorithm]


def _modelopt(config: Config, model: Config) -> Declaration:
    if config.get("quant_algo", str).upper() != "MIXED_PRECISION" or "weight_scale_encoding" in config:
        return Declaration([(targets.anything, _modelopt_entry(config))], ignored=excluded(config))
    layers = config.section("quantized_layers")
    by_name = {name: _modelopt_entry(layers.section(name)) for name in layers.values}
    rules = [(targets.wildcards([name]), verdict) for name, verdict in by_name.items() if "*" in name]
    for name, verdict in list(by_name.items()):  # as in vLLM, any entry below the experts speaks for them
        if ".experts." in name:
            by_name.setdefault(f"{name.partition('.experts.')[0]}.experts", verdict)
    if routed := [verdict for name, verdict in by_name.items() if name.endswith(".experts")]:
        # The list may omit a shared expert that was quantised with them. Its tensors decide when it loads.
        rules.append((lambda module: not module.routed, routed[0] if isinstance(routed[0], Scheme) else None))
    return Declaration(rules, by_name, excluded(config))


_METHODS: dict[str, Callable[[Config, Config], Declaration]] = {
    "awq": gptq.awq,
    "compressed-tensors": compressed.compressed_tensors,
    "fp8": _fp8,
    "gptq": gptq.gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
    "mxfp8": _mxfp8,
    "w4afp8": _w4afp8,
}


def _side_file(files: ModelFiles) -> Config | None:
    """Other tools write files of these names too."""
    configs = (Config.read(path) for name in _SIDE_FILES if (path := files.find(name)))
    return next((config for config in configs if config.values.keys() & {"bits", "w_bit"}), None)


def _source(files: ModelFiles, model: Config) -> tuple[Config, str] | None:
    """The part of the configuration that holds the declaration, and its method."""
    declared = model.section("quantization_config")
    if not declared.values and (path := files.find("hf_quant_config.json")):
        declared = Config.read(path)
    elif not declared.values:
        if (beside := _side_file(files)) is None:
            return None
        return beside, beside.get("quant_method", str, "awq" if "zero_point" in beside else "gptq").lower()
    if "quantization" in declared:  # ModelOpt's own file, or a copy of it
        return declared.section("quantization"), "modelopt"
    method = declared.get("quant_method", str, "modelopt" if "quant_algo" in declared else "unnamed").lower()
    if method in ("gptq", "awq") and (beside := _side_file(files)):
        declared = gptq.merged(declared, beside)
    return declared, "modelopt" if method.startswith("modelopt") else method


def read_declaration(files: ModelFiles, model: Config) -> tuple[Declaration, Config]:
    """And the part of the configuration that holds it."""
    if (source := _source(files, model)) is None:
        return Declaration(), model
    declared, method = source
    if method not in _METHODS:
        raise declared.error(f"quant_method {method} is not supported; these are: {', '.join(_METHODS)}")
    declaration = _METHODS[method](declared, model)
    check_unread(declared, {})
    return dataclasses.replace(declaration, method=method), declared
