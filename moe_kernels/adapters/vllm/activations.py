"""vLLM's settings of an activation in our terms. Does not import vLLM."""

from ...spec.activation import Activation
from ..serving.policy import Unserved, probing

INTERLEAVING = "swigluoai"  # under it, gate and up rows alternate in every format
_GATED = ("silu", "gelu", "gelu_tanh")
_PLAIN = (*_GATED, *(f"{name}_no_mul" for name in (*_GATED, "relu2")))


def activation(
    name: str,
    *,
    limit: float | None = None,
    alpha: float | None = None,
    beta: float | None = None,
    gate_cap: float | None = None,
    up_cap: float | None = None,
) -> Activation:
    """The first three options are vLLM's `swiglu_*`, and the caps its `activation_situ_*`."""
    alpha, beta = 1.0 if alpha is None else alpha, beta or 0.0
    with probing(f"the activation {name}"):
        if name == INTERLEAVING:
            return Activation("swiglu_oai")
        if name == "swigluoai_uninterleave" and beta == 1 and limit:
            return Activation("swiglu_oai", alpha=alpha, limit=limit)
        if (alpha, beta) == (1, 0):
            if name in ("silu", "swigluoai_uninterleave") and limit:
                return Activation("silu", limit=limit)
            if name in _PLAIN and limit is None:
                return Activation(name.removesuffix("_no_mul"), gated=name in _GATED)
            if name == "swiglustep":
                return Activation("swiglu_step", limit=limit)  # 7 by default, there as here
            if name == "situ" and limit is None:
                return Activation("situ", gate_cap=gate_cap, up_cap=up_cap)
    raise Unserved(f"the activation {name} with alpha {alpha}, beta {beta} and limit {limit}")
