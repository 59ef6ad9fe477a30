"""How a projection is quantised, in the same words for every quantiser."""

import math
from dataclasses import dataclass, field

import torch

from .. import formats
from ..formats.base import Format
from .config import Config
from .targets import Module, Target, wildcards


@dataclass(frozen=True)
class Scheme:
    format: str  # as `ExpertWeights.quantize` names it, or in that manner: int4-g64, int8-tensor
    block: tuple[int, int] | None = None  # of fp8-block; a group of integers is one row high
    static_input: bool = False
    weight_only: bool = False  # meant for 16-bit activations, whatever the format's default
    precision: str | None = None  # of activations, if it was meant for a lower one than the default
    # Of integers alone:
    storage: str | None = None  # their convention, from `integers.py`
    zero_points: bool = False
    ordered: bool = False  # its groups may follow the activations' order, which only a g_idx tells
    scale_dtype: torch.dtype | None = None  # that the quantiser writes, if not the model's

    @property
    def traits(self) -> Format:
        return formats.traits(self.format.partition("-")[0])

    @property
    def granularity(self) -> str | None:
        if self.block is not None:
            return "block"
        return self.format.partition("-")[2] or self.traits.variants[self.format].granularity

    def group(self, k: int) -> int:
        """The columns under one scale once integers are loaded. A short last group makes them all finer."""
        return math.gcd(self.block[1], k) if self.block and self.block[1] < k else k


@dataclass(frozen=True)
class Unsupported:
    """Refused only where it reaches experts: attention or a draft head may be in any format."""

    reason: str


Verdict = Scheme | Unsupported | None  # None: not quantised
Schemes = tuple[Scheme | None, Scheme | None]  # of a layer's w13 and w2
MXFP8 = Scheme("mxfp8", precision="fp8")


def integer_scheme(
    storage: str,
    bits: int,
    group: int | None,
    *,
    zero_points: bool = False,
    precision: str | None = None,
    ordered: bool = False,
    scale_dtype: torch.dtype | None = None,
) -> Scheme | Unsupported:
    """A `group` of -1 is a whole row, and None is the whole matrix."""
    if bits not in (4, 8):
        return Unsupported(f"{bits}-bit integers are not supported; 4 and 8 bits are")
    if bits == 8 and zero_points:
        return Unsupported("asymmetric int8 weights are not supported; symmetric ones are")
    if group is not None and group != -1 and (group < 1 or group % 2):
        return Unsupported(f"group_size {group} is not supported; -1 and even sizes are")
    name = {None: "tensor", -1: "channel"}.get(group, f"g{group}")
    block = (1, group) if group and group > 0 else None
    return Scheme(
        *(f"int{bits}-{name}", block),
        weight_only=precision is None,
        precision=precision,
        storage=storage,
        zero_points=zero_points,
        ordered=ordered and block is not None,
        scale_dtype=scale_dtype,
    )


def precision_of(schemes: Schemes) -> str | None:
    """One serves both projections, so where they disagree neither's input is rounded."""
    present = [scheme for scheme in schemes if scheme]
    if any(scheme.weight_only for scheme in present):
        return "16bit"
    if not any(scheme.precision for scheme in present):
        return None
    asked = {scheme.precision or scheme.traits.default_precision for scheme in present}
    return asked.pop() if len(asked) == 1 else "16bit"


@dataclass(frozen=True)
class Declaration:
    """A module's own entry counts first, then the first rule that matches it."""

    rules: list[tuple[Target, Verdict]] = field(default_factory=list)
    by_name: dict[str, Verdict] = field(default_factory=dict)
    ignored: Target | None = None
    alternatives: tuple[Scheme, ...] = ()  # that the same words may mean: the tensors tell
    method: str | None = None  # the `quant_method`

    def of(self, module: Module) -> Verdict:
        if self.ignored and self.ignored(module):
            return None
        for name in module.names:
            if name in self.by_name:
                return self.by_name[name]
        return next((verdict for matches, verdict in self.rules if matches(module)), None)

    @property
    def schemes(self) -> list[Scheme]:
        verdicts = [*self.by_name.values(), *(verdict for _, verdict in self.rules), *self.alternatives]
        return [verdict for verdict in dict.fromkeys(verdicts) if isinstance(verdict, Scheme)]


def block_of(config: Config, key: str) -> tuple[int, int]:
    block = config.get(key, list)
    if len(block) != 2 or not all(type(size) is int and 0 < size < 1 << 31 for size in block):
        raise config.error(f"{key}: expected two positive integers, got {block!r:.80}")
    return block[0], block[1]


def excluded(config: Config) -> Target:
    keys = "modules_to_not_convert", "ignored_layers", "exclude_modules", "ignore"
    return wildcards([pattern for key in keys for pattern in config.names(key)])
