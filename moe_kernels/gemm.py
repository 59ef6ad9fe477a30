"""The grouped GEMM without the layer."""

import dataclasses

import torch

from . import matmul, ops
from .activation import ACTIVATIONS, IDENTITY, Activation
from .autocast import autocast, is_autocasting
from .checks import FLOATS, check_choice, check_tensor, check_type
from .dispatch import resolve
from .weights import ExpertWeights

_ELEMENTWISE = {None: IDENTITY} | {
    name: Activation(name, gated=False) for name in ACTIVATIONS if name != "swiglu_oai"
}


def _as_weights(b: torch.Tensor | ExpertWeights, bias: torch.Tensor | None) -> ExpertWeights:
    """Detaches nothing, so that autograd can tell when it is being asked for a gradient."""
    if isinstance(b, ExpertWeights):
        if bias is None:
            return b
        if b.bias is not None:
            raise ValueError("bias: given twice, here and in b")
        check_tensor("bias", bias, FLOATS, b.shape[:2], b.device)
        return dataclasses.replace(b, bias=bias.contiguous())
    check_tensor("b", b, FLOATS)
    shape = b.shape
    if len(shape) != 3 or 0 in shape:
        unserved = "; PyTorch's forms with a 2-D b, which split K or N, are not served" * (len(shape) == 2)
        raise ValueError(f"b: expected shape [G, K, N] with no empty dimension, got {list(shape)}{unserved}")
    groups, k, n = shape
    if bias is not None:
        check_tensor("bias", bias, FLOATS, (groups, n), b.device)
        bias = bias.contiguous()
    return ExpertWeights("dense", (groups, n, k), b.mT, bias=bias)


def grouped_mm(
    a: torch.Tensor,
    b: torch.Tensor | ExpertWeights,
    offs: torch.Tensor | None = None,
    *,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    activation: Activation | str | None = None,
    out: torch.Tensor | None = None,
    backend: str = "auto",
) -> torch.Tensor:
    """`activation(a[group's rows] @ b[group] + bias[group])` for every group.

    Either `a` is `[M, K]` and `offs [G]` says where each group's rows end, or it is `[G, M, K]`. `b` is
    `[G, K, N]` in either memory order, or `ExpertWeights` `[G, N, K]`. Rows after the last group are
    zero. A string `activation` is elementwise; a gated `Activation` halves N.
    """
    check_type("a", a, torch.Tensor)
    weights = _as_weights(b, bias)
    if not isinstance(activation, Activation):
        check_choice("activation", activation, _ELEMENTWISE)
        activation = _ELEMENTWISE[activation]
    if is_autocasting():
        a = autocast(a, weights)
    if out_dtype is None:
        out_dtype = out.dtype if isinstance(out, torch.Tensor) else a.dtype
    run = ops.grouped_mm if ops.is_observed(a, weights.data, bias, out) else matmul.run
    return run(a, weights, offs, activation, out_dtype, out, resolve(backend))
