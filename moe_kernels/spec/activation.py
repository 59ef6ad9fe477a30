"""What happens between an expert's two GEMMs."""

import math
from dataclasses import KW_ONLY, dataclass

from ..common.checks import check_choice
from .switches import switch

LAYER_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2", "swiglu_oai")
ACTIVATIONS = (*LAYER_ACTIVATIONS, "sigmoid", "tanh", "hardswish", "leaky_relu", "identity")
_DEFAULT_ALPHA = {"swiglu_oai": 1.702, "leaky_relu": 0.01}


@dataclass(frozen=True)
class Activation:
    """`f(gate) * up`, or `f(x)` with `gated=False`.

    `limit` first caps the argument of `f` from above, and `up` on both sides. `swiglu_oai` is
    `gate * sigmoid(alpha * gate) * (up + 1)`, by default with gpt-oss's alpha of 1.702 and limit
    of 7. For `leaky_relu`, `alpha` is the slope below zero.
    """

    name: str = "silu"
    _: KW_ONLY
    gated: bool = True
    alpha: float | None = None
    limit: float | None = None

    def __post_init__(self) -> None:
        check_choice("activation", self.name, ACTIVATIONS)
        object.__setattr__(self, "gated", switch("gated", self.gated))
        if self.alpha is None:
            object.__setattr__(self, "alpha", _DEFAULT_ALPHA.get(self.name))
        elif self.name not in _DEFAULT_ALPHA:
            raise ValueError(f"alpha: {self.name} takes none, got {self.alpha}")
        if self.name == "swiglu_oai":
            if not self.gated:
                raise ValueError("gated: swiglu_oai needs a gate, got gated=False")
            if self.limit is None:
                object.__setattr__(self, "limit", 7.0)
        if self.limit is not None and not self.limit > 0:
            raise ValueError(f"limit: expected a positive number, got {self.limit}")
        if self.alpha is not None and not -math.inf < self.alpha < math.inf:
            raise ValueError(f"alpha: expected a finite number, got {self.alpha}")
        # Kernels are generated from these fields, so they hold plain numbers and nothing else.
        object.__setattr__(self, "alpha", None if self.alpha is None else float(self.alpha))
        object.__setattr__(self, "limit", None if self.limit is None else float(self.limit))


SILU = Activation("silu")
IDENTITY = Activation("identity", gated=False)
_ELEMENTWISE = {None: IDENTITY} | {n: Activation(n, gated=False) for n in ACTIVATIONS if n != "swiglu_oai"}


def as_activation(activation: Activation | str | None) -> Activation:
    """What a GEMM's argument means: a name is elementwise."""
    if isinstance(activation, Activation):
        return activation
    check_choice("activation", activation, _ELEMENTWISE)
    return _ELEMENTWISE[activation]
