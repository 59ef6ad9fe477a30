"""SGLang's settings of an activation in our terms. Does not import SGLang."""

from ...spec.activation import Activation
from ..serving.policy import Unserved, probing

_GATE_CAP = 4.0  # of situ, if the model gives none


def activation(
    name: str,
    *,
    gated: bool = True,
    alpha: float | None = None,
    beta: float | None = None,
    clamp: float | None = None,
    limit: float | None = None,
) -> Activation:
    """`alpha`, `beta` and `clamp` are SGLang's `gemm1_*`, and `limit` is its `swiglu_limit`."""
    with probing(f"the activation {name}"):
        if (name, gated) == ("silu", True):
            if alpha is not None and clamp and beta in (None, 1):
                return Activation("swiglu_oai", alpha=alpha, limit=clamp)
            if alpha is None and clamp is None:
                return Activation("silu", limit=limit)
            if alpha is None and limit is None:
                return Activation("swiglu_step", limit=clamp)
        if (name, gated) == ("situ", True) and beta is None and limit is None:
            return Activation("situ", gate_cap=_GATE_CAP if alpha is None else alpha, up_cap=clamp)
        plain = alpha is None and clamp is None and limit is None
        if plain and name in (("gelu", "gelu_tanh") if gated else ("silu", "gelu", "relu2")):
            return Activation(name, gated=gated)
    raise Unserved(
        f"the {'gated' if gated else 'ungated'} activation {name} with alpha {alpha} and clamp {clamp}"
    )
