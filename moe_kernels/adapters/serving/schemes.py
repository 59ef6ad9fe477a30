"""What a layer's weights mean, from the quantisation settings that both frameworks keep under like names."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ...formats import VARIANTS, traits
from . import packings, storage
from .options import optional
from .policy import Unserved, check_obstacles

ACTIVATION_ORDER = "groups in the order of activations"
UNLOADED_ZERO_POINTS = "zero points, which SGLang does not load as compressed-tensors packs them"
_INTEGER_FORMATS = {4: "int4", 8: "int8"}
_DECLARED_PRECISIONS = {("float", 8): "fp8", ("float", 4): "fp4", ("int", 8): "int8"}
_GPTQ_VERSIONS = {"gptq": 1, "gptq_v2": 2}
_COLUMN_ORDER = ("g_idx", "weight_g_idx", "g_idx_sort_indices")  # SGLang makes room for it in any case
_SELF_DESCRIBING = ("fp8", "mxfp8", "mxfp4", "nvfp4", "int8")
_SIZING = {"__init__", "maybe_roundup_sizes"}  # all that a subclass may define, and mean what its base does


@dataclass(frozen=True)
class Scheme:
    """All that the tensors do not say. Their shapes give the size of a group."""

    format: str
    packing: packings.Packing = field(default_factory=dict)
    precision: str | None = None  # declared for the activations; None is the format's default
    variant: str | None = None  # to quantise to, if the weights are loaded unquantised
    spare: tuple[str, ...] = ()  # suffixes of parameters that say nothing in this scheme
    grouping: Any = None  # whose `group_size` the method reads as it creates the weights
    group_axis: int = -1  # of the checkpoint's scales and zero points
    container: str | None = None  # what `storage.recognise` must find, if not the format

    @property
    def has_block_grid(self) -> bool:
        """Whether the method's `weight_block_size`, if it has one, describes the checkpoint's scales."""
        return self.variant is None and "block" in traits(self.format).options

    def check_interleaved(self) -> None:
        if self.format in _INTEGER_FORMATS.values():  # some kernels read such a layer's rows as two halves
            raise Unserved(f"{self.format} weights under an activation that alternates gate and up rows")


def online(variant: str, precision: str | None = None) -> Scheme:
    return Scheme(VARIANTS[variant].name, precision=precision, variant=variant, container="dense")


def settings(layer: nn.Module, method: Any) -> Any:
    """The quantisation's configuration. A checkpoint of mixed formats gives each method its own."""
    return optional(method, "quant_config") or layer.quant_config


def unplanned(*_: object) -> None:
    """The plan of a quantisation whose tensors tell their format."""


def held_format(layer: nn.Module, planned: Scheme | None) -> str:
    """`planned` is what the settings said before the weights existed, if the tensors would not say it."""
    found = storage.recognise(dict(layer.named_parameters(recurse=False)))
    if planned is not None and found != (planned.container or planned.format):
        raise Unserved(f"{planned.format} weights held as {found}")
    if planned is None and found not in _SELF_DESCRIBING:
        raise Unserved(f"{found} weights under settings that we do not know")
    return found if planned is None else planned.format


def check_origin(kind: type, package: str) -> None:
    """A model may derive a method of its own from those in `package`, and compute something else with it."""
    for each in kind.__mro__:
        if each.__module__.startswith(package):
            return
        defined = {name for name, value in vars(each).items() if hasattr(value, "__get__")}
        if changed := sorted(defined - _SIZING):
            raise Unserved(f"{each.__name__}, with its own {', '.join(changed)}")


def declared(inputs: Any) -> str:
    """From compressed-tensors' `input_activations`. Our int8 has one scale for a token and no zero point."""
    if inputs is None or not inputs.symmetric or (inputs.type == "int" and (inputs.group_size or 0) > 0):
        return "16bit"
    return _DECLARED_PRECISIONS.get((inputs.type, inputs.num_bits), "16bit")


def _integer_format(bits: int, has_zero_points: bool) -> str:
    if bits not in _INTEGER_FORMATS:
        raise Unserved(f"integer weights of {bits} bits")
    if has_zero_points and "zero_point" not in traits(_INTEGER_FORMATS[bits]).options:
        raise Unserved(f"{_INTEGER_FORMATS[bits]} weights with zero points")
    return _INTEGER_FORMATS[bits]


def compressed(method: Any) -> Scheme:
    """Of a method or scheme for compressed-tensors' `pack-quantized`."""
    weights = method.weight_quant
    check_obstacles(
        {
            f"packed weights of type {weights.type}": weights.type != "int",
            ACTIVATION_ORDER: weights.actorder not in (None, "weight", "static"),
        }
    )
    format = _integer_format(weights.num_bits, not weights.symmetric)
    packing, precision = packings.compressed(weights.num_bits), declared(method.input_quant)
    return Scheme(format, packing, precision, grouping=method, container=storage.WORDS)


def transposed(scheme: Any) -> Scheme:
    """Of SGLang's scheme for `pack-quantized` weights beside 16-bit activations."""
    check_obstacles(
        {
            ACTIVATION_ORDER: scheme.actorder not in (None, "static"),
            UNLOADED_ZERO_POINTS: not scheme.sym,
        }
    )
    format, packing = _integer_format(scheme.num_bits, False), packings.gptq(scheme.num_bits)
    return Scheme(format, packing, spare=_COLUMN_ORDER, grouping=scheme, container=storage.TRANSPOSED_WORDS)


def _gptq_version(config: Any) -> int:
    """Neither framework looks at it."""
    settings = config.full_config
    desc_act = settings.get("desc_act") or optional(config, "desc_act")
    if desc_act and config.group_size != -1:
        raise Unserved(f"{ACTIVATION_ORDER} (desc_act)")
    if (name := settings.get("checkpoint_format") or settings.get("format") or "gptq") not in _GPTQ_VERSIONS:
        raise Unserved(f"GPTQ's checkpoint format {name}")
    return _GPTQ_VERSIONS[name]


def _check_awq(config: Any, has_zero_points: bool) -> None:
    version = str(config.full_config.get("version") or "gemm").lower()
    check_obstacles({f"AWQ's version {version}": version != "gemm", "symmetric AWQ": not has_zero_points})


def _by_columns(format: str, packing: packings.Packing, config: Any, spare: tuple[str, ...] = ()) -> Scheme:
    """GPTQ and AWQ store K before N."""
    return Scheme(
        format, packing, spare=spare, grouping=config, group_axis=-2, container=storage.TRANSPOSED_WORDS
    )


def gptq(config: Any) -> Scheme:
    """Symmetric, where the two versions differ only in zero points that nobody reads."""
    _gptq_version(config)
    check_obstacles({"asymmetric GPTQ outside moe_wna16": not config.is_sym})
    format, spare = _integer_format(config.weight_bits, False), ("qzeros", *_COLUMN_ORDER)
    return _by_columns(format, packings.gptq(config.weight_bits), config, spare)


def awq(config: Any) -> Scheme:
    _check_awq(config, config.zero_point)
    return _by_columns(_integer_format(config.weight_bits, True), packings.AWQ, config)


def wna16(config: Any) -> Scheme:
    """GPTQ or AWQ through `moe_wna16`, which divides the groups that a shard would cut."""
    version = None
    if config.linear_quant_method == "gptq":
        version = _gptq_version(config)
    else:
        _check_awq(config, config.has_zp)
    format, spare = _integer_format(config.weight_bits, config.has_zp), () if config.has_zp else ("qzeros",)
    packing = packings.wna16(config.weight_bits, version)
    return Scheme(format, packing, spare=spare + _COLUMN_ORDER, container=storage.BYTES)
