"""`Activation` on a float32 tile. NaN stays NaN, so comparisons stand in for minimum and maximum."""

import triton
import triton.language as tl


@triton.jit
def _clamp(x: tl.tensor, low: tl.constexpr, high: tl.constexpr) -> tl.tensor:
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the difference cancels, and the series takes over."""
    return tl.where(tl.abs(x) < 0.05, x - x * x * x / 3, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION.limit is not None and ACTIVATION.name != "swiglu_step":
        x = tl.where(x > ACTIVATION.limit, ACTIVATION.limit, x)
    if ACTIVATION.name == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION.name == "swiglu_oai":
        x *= tl.sigmoid(x * ACTIVATION.alpha)
    elif ACTIVATION.name == "swiglu_step":
        x *= tl.sigmoid(x)
        x = tl.where(x > ACTIVATION.limit, ACTIVATION.limit, x)
    elif ACTIVATION.name == "situ":
        x = ACTIVATION.gate_cap * _tanh(x * (1 / ACTIVATION.gate_cap)) * tl.sigmoid(x)
    elif ACTIVATION.name == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION.name == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION.name == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION.name == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif ACTIVATION.name == "leaky_relu":
        x = tl.where(x < 0, x * ACTIVATION.alpha, x)
    elif ACTIVATION.name == "sigmoid":
        x = tl.sigmoid(x)
    elif ACTIVATION.name == "tanh":
        x = _tanh(x)
    elif ACTIVATION.name == "hardswish":
        x *= _clamp(x + 3, 0.0, 6.0) / 6
    else:
        tl.static_assert(ACTIVATION.name == "identity", "unknown activation")
    return x


@triton.jit
def activate_gated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION.limit is not None:
        up = _clamp(up, -ACTIVATION.limit, ACTIVATION.limit)
    if ACTIVATION.up_cap is not None:
        up = ACTIVATION.up_cap * _tanh(up * (1 / ACTIVATION.up_cap))
    if ACTIVATION.name == "swiglu_oai":
        up += 1
    return activate(gate, ACTIVATION) * up
