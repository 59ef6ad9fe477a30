"""The quantisation scheme that a model's configuration declares for each module."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from ..formats import VARIANTS, fp8, mxfp4, nvfp4
from . import targets
from .config import Config
from .files import ModelFiles
from .keys import check_unread
from .targets import Module, Target


@dataclass(frozen=True)
class Scheme:
    format: str  # as `ExpertWeights.quantize` names it
    block: tuple[int, int] | None = None  # of fp8-block
    static_input: bool = False
    weight_only: bool = False  # fp8 weights that were not meant for fp8 activations

    @property
    def granularity(self) -> str | None:
        return VARIANTS[self.format].variants[self.format].granularity


@dataclass(frozen=True)
class Unsupported:
    """Refused only where it reaches experts: attention or a draft head may be in any format."""

    reason: str


Verdict = Scheme | Unsupported | None  # None: not quantised
Schemes = tuple[Scheme | None, Scheme | None]  # of a layer's w13 and w2


def precision_of(schemes: Schemes) -> str | None:
    return "16bit" if any(scheme and scheme.weight_only for scheme in schemes) else None


@dataclass(frozen=True)
class Declaration:
    """A module's own entry counts first, then the first rule that matches it."""

    rules: list[tuple[Target, Verdict]] = field(default_factory=list)
    by_name: dict[str, Verdict] = field(default_factory=dict)
    ignored: Target | None = None

    def of(self, module: Module) -> Verdict:
        if self.ignored and self.ignored(module):
            return None
        for name in module.names:
            if name in self.by_name:
                return self.by_name[name]
        return next((verdict for matches, verdict in self.rules if matches(module)), None)

    @property
    def schemes(self) -> list[Scheme]:
        verdicts = dict.fromkeys([*self.by_name.values(), *(verdict for _, verdict in self.rules)])
        return [verdict for verdict in verdicts if isinstance(verdict, Scheme)]


_MODELOPT = {
    "FP8": Scheme("fp8-tensor", static_input=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8-channel"),
    "FP8_PB_WO": Scheme("fp8-block", fp8.BLOCK, weight_only=True),
    "NVFP4": Scheme("nvfp4"),
    "W4A16_NVFP4": Scheme("nvfp4"),
}
_EXPERT_DTYPE_KEYS = ("expert_dtype", "store_dtype", "routed_experts_quant_method")
_EXPERT_DTYPES = {"fp4": Scheme("mxfp4"), "mxfp4": Scheme("mxfp4"), "bf16": None, "bfloat16": None}
_EXPERTS_CLASS = re.compile(r"[A-Z]\w*(Experts|MoE)")


def _block(config: Config, key: str) -> tuple[int, int]:
    block = config.get(key, list)
    if len(block) != 2 or not all(type(size) is int and 0 < size < 1 << 31 for size in block):
        raise config.error(f"{key}: expected two positive integers, got {block!r:.80}")
    return block[0], block[1]


def _excluded(config: Config) -> Target:
    keys = "modules_to_not_convert", "ignored_layers", "exclude_modules", "ignore"
    return targets.wildcards([pattern for key in keys for pattern in config.names(key)])


def _fp8(config: Config, model: Config) -> Declaration:
    if (scaling := config.get("activation_scheme", str, "dynamic").lower()) not in ("static", "dynamic"):
        config.warn(f"activation_scheme {scaling!r:.80} is unknown, so is taken as dynamic")
    block = _block(config, "weight_block_size") if "weight_block_size" in config else None
    scheme = Scheme("fp8-block" if block else "fp8-tensor", block, scaling == "static")
    rules: list[tuple[Target, Verdict]] = []
    for source in (model, config):
        for key in _EXPERT_DTYPE_KEYS:
            if not re.match("fp8|float8|e4m3", name := source.get(key, str, "fp8").lower()):
                other = Unsupported(f"{key} {name} is not supported; fp8, fp4 and mxfp4 are")
                rules.append((targets.routed, _EXPERT_DTYPES.get(name, other)))
    return Declaration([*rules, (targets.anything, scheme)], ignored=_excluded(config))


def _mxfp4(config: Config, model: Config) -> Declaration:
    return Declaration([(targets.anything, Scheme("mxfp4"))], ignored=_excluded(config))


def _modelopt_entry(entry: Config) -> Verdict:
    if "weight_scale_encoding" in entry:
        return Unsupported("ModelOpt's weight_scale_encoding is not supported")
    if (algorithm := entry.get("quant_algo", str).upper()) not in _MODELOPT:
        return Unsupported(f"quant_algo {algorithm} is not supported; these are: {', '.join(_MODELOPT)}")
    if algorithm.endswith("NVFP4") and (size := entry.get("group_size", int, nvfp4.GROUP)) != nvfp4.GROUP:
        return Unsupported(f"{algorithm} with group_size {size} is not supported")
    return _MODELOPT[algorithm]


def _modelopt(config: Config, model: Config) -> Declaration:
    if config.get("quant_algo", str).upper() != "MIXED_PRECISION" or "weight_scale_encoding" in config:
        return Declaration([(targets.anything, _modelopt_entry(config))], ignored=_excluded(config))
    layers = config.section("quantized_layers")
    by_name = {name: _modelopt_entry(layers.section(name)) for name in layers.values}
    rules = [(targets.wildcards([name]), verdict) for name, verdict in by_name.items() if "*" in name]
    for name, verdict in list(by_name.items()):  # as in vLLM, any entry below the experts speaks for them
        if ".experts." in name:
            by_name.setdefault(f"{name.partition('.experts.')[0]}.experts", verdict)
    if routed := [verdict for name, verdict in by_name.items() if name.endswith(".experts")]:
        # The list may omit a shared expert that was quantised with them. Its tensors decide when it loads.
        rules.append((lambda module: not module.routed, routed[0] if isinstance(routed[0], Scheme) else None))
    return Declaration(rules, by_name, _excluded(config))


def _compressed_group(group: Config, format: str) -> Verdict:
    weights, inputs = group.section("weights"), group.section("input_activations")
    if not weights.values:
        return None
    kind, bits = weights.get("type", str, "int").lower(), weights.get("num_bits", int, 8)
    size = weights.get("group_size", int, 0)
    strategy = weights.get("strategy", str, {0: "tensor", -1: "channel"}.get(size, "group")).lower()
    if kind == "float" and weights.get("symmetric", bool, True) and "sub_block_structure" not in weights:
        if bits == 4 and size in (nvfp4.GROUP, mxfp4.GROUP):
            return Scheme("nvfp4" if size == nvfp4.GROUP else "mxfp4")
        if bits == 8 and strategy in ("tensor", "channel", "block"):
            block = _block(weights, "block_structure") if strategy == "block" else None
            rounds = bool(inputs.values) and inputs.get("num_bits", int, 8) <= 8
            return Scheme(f"fp8-{strategy}", block, rounds and not inputs.values.get("dynamic"), not rounds)
    return Unsupported(
        f"compressed-tensors format {group.get('format', str, format)} is not supported "
        f"({kind}{bits} by {strategy}); symmetric fp8, nvfp4 and mxfp4 are"
    )


def _compressed_tensors(config: Config, model: Config) -> Declaration:
    """In the library's order: names, then expressions alphabetically, then classes."""
    if config.section("transform_config").values:
        raise config.error("compressed-tensors' transform_config (rotated weights) is not supported")
    groups, by_name = config.section("config_groups"), dict[str, Verdict]()
    for group in map(groups.section, groups.values):
        verdict = _compressed_group(group, config.get("format", str, "unnamed"))
        by_name |= dict.fromkeys(group.names("targets") or ["Linear"], verdict)
    regexes = sorted(name for name in by_name if name.startswith("re:"))
    rules = [(targets.name_or_regex(config, [name]), by_name[name]) for name in regexes]
    rules += [(targets.routed, by_name[name]) for name in by_name if _EXPERTS_CLASS.fullmatch(name)]
    rules += [(targets.anything, by_name["Linear"])] if "Linear" in by_name else []
    return Declaration(rules, by_name, targets.name_or_regex(config, config.names("ignore")))


_METHODS: dict[str, Callable[[Config, Config], Declaration]] = {
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}


def read_declaration(files: ModelFiles, model: Config) -> tuple[Declaration, Config]:
    """And the part of the configuration that holds it."""
    declared = model.section("quantization_config")
    if not declared.values:
        if (path := files.find("hf_quant_config.json")) is None:
            return Declaration(), declared
        declared = Config.read(path)
    if "quantization" in declared:  # ModelOpt's own file, or a copy of it
        declared, method = declared.section("quantization"), "modelopt"
    else:
        method = declared.get("quant_method", str, "modelopt" if "quant_algo" in declared else "unnamed")
    method = "modelopt" if method.startswith("modelopt") else method
    if method not in _METHODS:
        raise declared.error(f"quant_method {method} is not supported; these are: {', '.join(_METHODS)}")
    declaration = _METHODS[method](declared, model)
    check_unread(declared, {})
    return declaration, declared
