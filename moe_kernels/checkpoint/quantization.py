"""The quantisation schemes that a model's configuration declares."""

from dataclasses import dataclass

from ..formats import VARIANTS, fp8, mxfp4, nvfp4
from .config import Config
from .files import ModelFiles


@dataclass(frozen=True)
class Scheme:
    format: str  # as `ExpertWeights.quantize` names it
    block: tuple[int, int] | None = None  # of fp8-block
    static_input: bool = False
    weight_only: bool = False  # fp8 weights that were not meant for fp8 activations

    @property
    def granularity(self) -> str | None:
        return VARIANTS[self.format].variants[self.format].granularity


_MODELOPT = {
    "FP8": Scheme("fp8-tensor", static_input=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8-channel"),
    "FP8_PB_WO": Scheme("fp8-block", fp8.BLOCK, weight_only=True),
    "NVFP4": Scheme("nvfp4"),
    "W4A16_NVFP4": Scheme("nvfp4"),
}


def _block(config: Config, key: str) -> tuple[int, int]:
    block = config.get(key, list)
    if len(block) != 2 or not all(type(size) is int and size > 0 for size in block):
        raise config.error(f"{key}: expected two positive integers, got {block!r:.80}")
    return block[0], block[1]


def _fp8(config: Config) -> list[Scheme]:
    static = config.get("activation_scheme", str, "dynamic") == "static"
    if "weight_block_size" in config:
        return [Scheme("fp8-block", _block(config, "weight_block_size"), static)]
    return [Scheme("fp8-tensor", static_input=static)]


def _modelopt(config: Config) -> list[Scheme]:
    if "weight_scale_encoding" in config:
        raise config.error("ModelOpt's weight_scale_encoding is not supported")
    algorithms = [config.get("quant_algo", str).upper()]
    if algorithms == ["MIXED_PRECISION"]:
        layers = config.section("quantized_layers")
        experts = [name for name in layers.values if "experts" in name] or layers.values
        algorithms = [layers.section(name).get("quant_algo", str).upper() for name in experts]
    if unknown := [algorithm for algorithm in algorithms if algorithm not in _MODELOPT]:
        raise config.error(f"quant_algo {unknown[0]} is not supported; these are: {', '.join(_MODELOPT)}")
    return [_MODELOPT[algorithm] for algorithm in algorithms]


def _compressed_group(group: Config) -> Scheme | None:
    weights, inputs = group.section("weights"), group.section("input_activations")
    if weights.get("type", str, "int") != "float" or not weights.get("symmetric", bool, True):
        return None
    bits, strategy = weights.get("num_bits", int), weights.get("strategy", str, "tensor")
    if bits == 4:
        format = {nvfp4.GROUP: "nvfp4", mxfp4.GROUP: "mxfp4"}.get(weights.get("group_size", int, 0))
        return None if format is None else Scheme(format)
    if bits != 8 or strategy not in ("tensor", "channel", "block"):
        return None
    block = _block(weights, "block_structure") if strategy == "block" else None
    static = bool(inputs.values) and not inputs.values.get("dynamic")
    return Scheme(f"fp8-{strategy}", block, static, weight_only=not inputs.values)


def _compressed_tensors(config: Config) -> list[Scheme]:
    if "transform_config" in config and config.section("transform_config").values:
        raise config.error("compressed-tensors' transform_config (rotated weights) is not supported")
    groups = config.section("config_groups")
    ordered = sorted(groups.values, key=lambda name: "experts" not in str(groups.values[name]))
    schemes = [scheme for name in ordered if (scheme := _compressed_group(groups.section(name)))]
    if groups.values and not schemes:
        raise config.error(
            f"compressed-tensors format {config.get('format', str, 'unnamed')} is not supported; "
            "symmetric fp8, nvfp4 and mxfp4 are"
        )
    return schemes


_METHODS = {
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "modelopt": _modelopt,
    "mxfp4": lambda config: [Scheme("mxfp4")],
}


def declared_schemes(files: ModelFiles, config: Config) -> tuple[Scheme, ...]:
    """The likeliest for the routed experts comes first. Any projection may also be left unquantised."""
    declared = config.section("quantization_config")
    if not declared.values:
        if (path := files.find("hf_quant_config.json")) is None:
            return ()
        declared = Config.read(path)
    if "quantization" in declared:  # ModelOpt's own file, or a copy of it
        declared, method = declared.section("quantization"), "modelopt"
    else:
        method = declared.get("quant_method", str, "modelopt" if "quant_algo" in declared else "unnamed")
    method = "modelopt" if method.startswith("modelopt") else method
    if method not in _METHODS:
        raise declared.error(f"quant_method {method} is not supported; these are: {', '.join(_METHODS)}")
    return tuple(dict.fromkeys(_METHODS[method](declared)))
