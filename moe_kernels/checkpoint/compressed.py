"""What a configuration of compressed-tensors declares."""

import re

from ..formats import mxfp4, mxfp8, nvfp4
from . import targets
from .config import Config
from .schemes import Declaration, Scheme, Unsupported, Verdict, block_of, integer_scheme

_EXPERTS_CLASS = re.compile(r"[A-Z]\w*(Experts|MoE)")
_INTEGER_FORMATS = re.compile(r"(pack|int|float|naive)-quantized|mixed-precision|dense|unnamed")


def _precision(inputs: Config, allowed: str) -> str | None:
    """`allowed`, if that rounds no more than the model was meant to."""
    if not inputs.values or inputs.get("num_bits", int, 8) > 8:
        return None
    kind = inputs.get("type", str, "int").lower()
    # Our int8 has one scale for a token and no zero point.
    plain = inputs.get("symmetric", bool, True) and inputs.get("group_size", int, 0) <= 0
    return allowed if {"fp8": kind == "float", "int8": kind == "int" and plain}[allowed] else None


def _floats(weights: Config, inputs: Config, bits: int, size: int, strategy: str) -> Scheme | None:
    if not weights.get("symmetric", bool, True) or "sub_block_structure" in weights:
        return None
    if (bits, size) == (4, nvfp4.GROUP):
        return Scheme("nvfp4")
    if (bits, size) in ((4, mxfp4.GROUP), (8, mxfp8.GROUP)):
        return Scheme(f"mxfp{bits}", precision=_precision(inputs, "fp8"))
    if bits == 8 and strategy in ("tensor", "channel", "block"):
        block = block_of(weights, "block_structure") if strategy == "block" else None
        rounds = bool(inputs.values) and inputs.get("num_bits", int, 8) <= 8
        return Scheme(f"fp8-{strategy}", block, rounds and not inputs.values.get("dynamic"), not rounds)
    return None


def _group(group: Config, format: str) -> Verdict:
    weights, inputs = group.section("weights"), group.section("input_activations")
    if not weights.values:
        return None
    kind, bits = weights.get("type", str, "int").lower(), weights.get("num_bits", int, 8)
    size, format = weights.get("group_size", int, 0), group.get("format", str, format)
    strategy = weights.get("strategy", str, {0: "tensor", -1: "channel"}.get(size, "group")).lower()
    groups = {"tensor": None, "channel": -1, "group": size}
    if kind == "float" and (scheme := _floats(weights, inputs, bits, size, strategy)):
        return scheme
    if kind == "int" and strategy in groups and _INTEGER_FORMATS.fullmatch(format):
        return integer_scheme(
            *("compressed-tensors", bits, groups[strategy]),
            zero_points=not weights.get("symmetric", bool, True),
            precision=_precision(inputs, "fp8" if bits == 4 else "int8"),
            ordered=str(weights.values.get("actorder")).lower() not in ("none", "false", "weight", "static"),
        )
    return Unsupported(
        f"compressed-tensors format {format} is not supported ({kind}{bits} by {strategy}); "
        "int4, int8 and symmetric fp8, mxfp8, nvfp4 and mxfp4 are"
    )


def compressed_tensors(config: Config, model: Config) -> Declaration:
    """In the library's order: names, then expressions alphabetically, then classes."""
    if config.section("transform_config").values:
        raise config.error("compressed-tensors' transform_config (rotated weights) is not supported")
    groups, by_name = config.section("config_groups"), dict[str, Verdict]()
    for group in map(groups.section, groups.values):
        verdict = _group(group, config.get("format", str, "unnamed"))
        by_name |= dict.fromkeys(group.names("targets") or ["Linear"], verdict)
    regexes = sorted(name for name in by_name if name.startswith("re:"))
    rules = [(targets.name_or_regex(config, [name]), by_name[name]) for name in regexes]
    rules += [(targets.routed, by_name[name]) for name in by_name if _EXPERTS_CLASS.fullmatch(name)]
    rules += [(targets.anything, by_name["Linear"])] if "Linear" in by_name else []
    return Declaration(rules, by_name, targets.name_or_regex(config, config.names("ignore")))
