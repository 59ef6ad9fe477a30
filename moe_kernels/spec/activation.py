"""What happens between an expert's two GEMMs."""

import math
from dataclasses import KW_ONLY, dataclass

from ..common.checks import check_choice
from .switches import switch

LAYER_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2", "swiglu_oai", "swiglu_step")
ACTIVATIONS = (*LAYER_ACTIVATIONS, "situ", "sigmoid", "tanh", "hardswish", "leaky_relu", "identity")
ALWAYS_GATED = ("swiglu_oai", "swiglu_step", "situ")
# The numbers that a name takes beside `limit`, and their defaults.
_NUMBERS: dict[str, dict[str, float | None]] = {
    "swiglu_oai": {"alpha": 1.702, "limit": 7.0},
    "swiglu_step": {"limit": 7.0},
    "situ": {"gate_cap": None, "up_cap": None},
    "leaky_relu": {"alpha": 0.01},
}
_WIDEST_CAP = 2.0**60  # kernels divide by a cap in float32


@dataclass(frozen=True)
class Activation:
    """`f(gate) * up`, or `f(x)` with `gated=False`.

    `limit` first caps the argument of `f` from above, and `up` on both sides. For `leaky_relu`, `alpha`
    is the slope below zero. Three are always gated:

    - `swiglu_oai` is `gate * sigmoid(alpha * gate) * (up + 1)`, by default with gpt-oss's alpha of 1.702
      and limit of 7.
    - `swiglu_step` is `silu` whose `limit`, by default 7, caps its result and not its argument.
    - `situ` is `cap(gate, gate_cap) * sigmoid(gate) * cap(up, up_cap)`, where `cap(x, c)` is
      `c * tanh(x / c)`. Without an `up_cap`, `up` stays as it is.
    """

    name: str = "silu"
    _: KW_ONLY
    gated: bool = True
    alpha: float | None = None
    limit: float | None = None
    gate_cap: float | None = None
    up_cap: float | None = None

    def __post_init__(self) -> None:
        check_choice("activation", self.name, ACTIVATIONS)
        object.__setattr__(self, "gated", switch("gated", self.gated))
        if self.name in ALWAYS_GATED and not self.gated:
            raise ValueError(f"gated: {self.name} needs a gate, got gated=False")
        if self.name == "situ" and self.gate_cap is None:
            raise ValueError("gate_cap: situ needs one, got None")
        if self.limit is not None and not self.limit > 0:
            raise ValueError(f"limit: expected a positive number, got {self.limit}")
        if self.alpha is not None and not -math.inf < self.alpha < math.inf:
            raise ValueError(f"alpha: expected a finite number, got {self.alpha}")
        for name, cap in (("gate_cap", self.gate_cap), ("up_cap", self.up_cap)):
            if cap is not None and not 1 / _WIDEST_CAP <= cap <= _WIDEST_CAP:
                raise ValueError(f"{name}: expected a number from 2^-60 to 2^60, got {cap}")
        taken = _NUMBERS.get(self.name, {})
        for name in ("alpha", "limit", "gate_cap", "up_cap"):
            if (value := getattr(self, name)) is not None and name != "limit" and name not in taken:
                raise ValueError(f"{name}: {self.name} takes none, got {value}")
            # Kernels are generated from these fields, so they hold plain numbers and nothing else.
            object.__setattr__(self, name, taken.get(name) if value is None else float(value))


SILU = Activation("silu")
IDENTITY = Activation("identity", gated=False)
_ELEMENTWISE = {None: IDENTITY} | {
    n: Activation(n, gated=False) for n in ACTIVATIONS if n not in ALWAYS_GATED
}


def as_activation(activation: Activation | str | None) -> Activation:
    """What a GEMM's argument means: a name is elementwise."""
    if isinstance(activation, Activation):
        return activation
    check_choice("activation", activation, _ELEMENTWISE)
    return _ELEMENTWISE[activation]
