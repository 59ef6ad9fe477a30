"""`Activation` in PyTorch operations."""

from collections.abc import Callable

import torch
from torch.nn import functional

from ..spec.activation import Activation

_FUNCTIONS: dict[str, Callable[[torch.Tensor, float], torch.Tensor]] = {
    "silu": lambda x, _: functional.silu(x),
    "gelu": lambda x, _: functional.gelu(x),
    "gelu_tanh": lambda x, _: functional.gelu(x, approximate="tanh"),
    "relu": lambda x, _: x.relu(),
    "relu2": lambda x, _: x.relu().square(),
    "swiglu_oai": lambda x, alpha: x * torch.sigmoid(alpha * x),
    "sigmoid": lambda x, _: x.sigmoid(),
    "tanh": lambda x, _: x.tanh(),
    "hardswish": lambda x, _: functional.hardswish(x),
    "leaky_relu": functional.leaky_relu,
    "identity": lambda x, _: x,
}


def activate(activation: Activation, rows: torch.Tensor, interleaved: bool = False) -> torch.Tensor:
    limit, gate = activation.limit, rows
    if activation.gated:
        gate, up = (rows[..., 0::2], rows[..., 1::2]) if interleaved else rows.chunk(2, -1)
    capped = gate if limit is None else gate.clamp(max=limit)
    result = _FUNCTIONS[activation.name](capped, activation.alpha or 0.0)
    if not activation.gated:
        return result
    if limit is not None:
        up = up.clamp(-limit, limit)
    return result * (up + 1 if activation.name == "swiglu_oai" else up)
