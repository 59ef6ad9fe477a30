"""`grouped_mm` of two matrices, whose groups share out K. We have no kernel for it.

PyTorch's own is no stand-in: it restricts strides, dtypes and the sizes of groups, the last by an assertion
on the device.
"""

from typing import Any

import torch

from ..reference.activation import activate
from ..reference.experts import split_k_products
from ..spec.activation import Activation
from . import ops

_SCHEMA = f"Tensor a, Tensor b, Tensor offs, Tensor? bias, ScalarType out_dtype, {ops.ACTIVATION_SCHEMA}"


def _empty(a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor, *rest: Any) -> torch.Tensor:
    _, out_dtype, _, gated, *_ = rest
    return a.new_empty(offs.shape[0], a.shape[0], b.shape[1] // (1 + gated), dtype=out_dtype)


def _run(a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor, *rest: Any) -> torch.Tensor:
    out, bias, activation = _empty(a, b, offs, *rest), rest[0], ops.read_activation(iter(rest[2:]))
    bias = a.new_zeros(len(offs), b.shape[1], dtype=torch.float32) if bias is None else bias.float()
    out.copy_(activate(activation, bias[:, None]))  # what an empty group gives
    for group, product in split_k_products(a, b, offs):
        out[group] = activate(activation, product + bias[group])
    return out


ops.define("grouped_mm_split_k", _SCHEMA, _run, _empty)


def run(
    a: torch.Tensor,
    b: torch.Tensor,
    offs: torch.Tensor,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
    activation: Activation,
) -> torch.Tensor:
    """Always through its operation, whose cost is small beside the loop's."""
    ops.is_observed(a, b, bias)  # refuses a forward-mode derivative
    return torch.ops.moe_kernels.grouped_mm_split_k(
        a, b, offs, bias, out_dtype, *ops.write_activation(activation)
    )
