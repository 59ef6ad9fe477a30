"""`Activation` in PyTorch operations."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from ..spec.activation import Activation


def _soft_cap(x: torch.Tensor, cap: float) -> torch.Tensor:
    """At least in float32, since the quotient may lie below fp16's range."""
    return (x.to(torch.promote_types(x.dtype, torch.float32)) / cap).tanh().mul(cap).type_as(x)


_FUNCTIONS: dict[str, Callable[[torch.Tensor, Any], torch.Tensor]] = {
    "silu": lambda x, _: functional.silu(x),
    "gelu": lambda x, _: functional.gelu(x),
    "gelu_tanh": lambda x, _: functional.gelu(x, approximate="tanh"),
    "relu": lambda x, _: x.relu(),
    "relu2": lambda x, _: x.relu().square(),
    "swiglu_oai": lambda x, f: x * torch.sigmoid(f.alpha * x),
    "swiglu_step": lambda x, f: functional.silu(x).clamp(max=f.limit),
    "situ": lambda x, f: _soft_cap(x, f.gate_cap) * x.sigmoid(),
    "sigmoid": lambda x, _: x.sigmoid(),
    "tanh": lambda x, _: x.tanh(),
    "hardswish": lambda x, _: functional.hardswish(x),
    "leaky_relu": lambda x, f: functional.leaky_relu(x, f.alpha),
    "identity": lambda x, _: x,
}


def activate(activation: Activation, rows: torch.Tensor, interleaved: bool = False) -> torch.Tensor:
    limit, gate = activation.limit, rows
    if activation.gated:
        gate, up = (rows[..., 0::2], rows[..., 1::2]) if interleaved else rows.chunk(2, -1)
    capped = gate if limit is None or activation.name == "swiglu_step" else gate.clamp(max=limit)
    result = _FUNCTIONS[activation.name](capped, activation)
    if not activation.gated:
        return result
    if limit is not None:
        up = up.clamp(-limit, limit)
    if activation.up_cap is not None:
        up = _soft_cap(up, activation.up_cap)
    return result * (up + 1 if activation.name == "swiglu_oai" else up)
