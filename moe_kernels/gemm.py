"""Grouped GEMMs without the layer."""

import dataclasses
from collections.abc import Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

import torch

from .common.checks import FLOATS, INTEGERS, check_choice, check_tensor, check_type
from .common.errors import Declined
from .common.torch_internals import is_autocasting
from .runtime import lists, ops, split_k
from .runtime.autocast import autocast
from .runtime.dispatch import resolve
from .runtime.runner import matmul_runner
from .spec.activation import Activation, as_activation
from .spec.tokens import Grouped
from .spec.weights import ExpertWeights

if TYPE_CHECKING:
    from .cutlass.stock import TileConfig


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
        raise ValueError(f"b: expected shape [K, N], or [G, K, N] with no empty dimension, got {list(shape)}")
    groups, k, n = shape
    if bias is not None:
        check_tensor("bias", bias, FLOATS, (groups, n), b.device)
        bias = bias.contiguous()
    return ExpertWeights("dense", (groups, n, k), b.mT, bias=bias)


def _split_matrix(
    a: torch.Tensor,
    b: torch.Tensor,
    offs: Any,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    activation: Activation,
    backend: str,
) -> torch.Tensor:
    """The forms with one matrix `b [K, N]`, whose groups share out K, or N if `a` is `[G, M, K]`."""
    check_tensor("b", b, FLOATS)
    (k, n), request = b.shape, resolve(backend)
    if is_autocasting():
        a = autocast(a, ExpertWeights("dense", (1, n, k), b.mT[None]))
    check_tensor("a", a, (b.dtype,), ("G", "M", k) if a.dim() == 3 else ("M", k), b.device)
    if offs is None:
        raise ValueError("offs: expected a tensor, since b is one matrix, got None")
    check_tensor("offs", offs, INTEGERS, (a.shape[0] if a.dim() == 3 else "G",), b.device)
    check_choice("out_dtype", out_dtype := out_dtype or a.dtype, FLOATS)
    if a.dim() == 3:
        if bias is not None or activation.gated:
            name = "bias" if bias is not None else "activation"
            raise ValueError(f"{name}: groups that share out N take neither a bias nor a gated activation")
        if 0 in a.shape:
            if a.shape[1]:
                raise ValueError(f"a: expected at least one group and one column, got shape {list(a.shape)}")
            return a.new_empty(0, n, dtype=out_dtype)
        # Its transpose is the usual form, with `a` as the weights.
        options: dict[str, Any] = {"out_dtype": out_dtype, "activation": activation, "backend": backend}
        return grouped_mm(b.mT, a.mT, offs, **options).mT.contiguous()
    if backend not in ("auto", "torch"):
        raise Declined(
            f"the {request} back end cannot serve this: it has no kernel for groups that share out K"
        )
    if bias is not None:
        check_tensor("bias", bias, FLOATS, (offs.shape[0], n), b.device)
    if activation.gated and n % 2:
        raise ValueError(f"b: expected an even N for a gated activation, got {n}")
    return split_k.run(a, b, offs, bias, out_dtype, activation)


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

    With one matrix `b [K, N]`, `offs` cuts K for `a [M, K]`, which gives `[G, M, N]`, or N for
    `a [G, M, K]`, which gives `[M, N]`.
    """
    check_type("a", a, torch.Tensor)
    if out_dtype is None and isinstance(out, torch.Tensor):
        out_dtype = out.dtype
    if isinstance(b, torch.Tensor) and b.dim() == 2:
        return ops.deliver(
            _split_matrix(a, b, offs, bias, out_dtype, as_activation(activation), backend), out
        )
    weights, activation = _as_weights(b, bias), as_activation(activation)
    if is_autocasting():
        a = autocast(a, weights)
    if out_dtype is None:
        out_dtype = a.dtype
    tokens, request = Grouped(a, offs), resolve(backend)
    if ops.is_observed(a, weights.data, bias, out):
        arguments = ops.matmul_arguments(tokens, weights, activation, out_dtype, request)
        return ops.deliver(torch.ops.moe_kernels.grouped_mm(*arguments), out)
    return matmul_runner(tokens, weights, activation, out_dtype, request).run(tokens, (weights,), out)


def grouped_gemm(
    As: Sequence[torch.Tensor],
    Bs: Sequence[torch.Tensor],
    Cs: Sequence[torch.Tensor] | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    activation: Activation | str | None = None,
    backend: str = "auto",
    config: "TileConfig | None" = None,
) -> list[torch.Tensor]:
    """`activation(alpha * A @ B + beta * C)` for each `A [M, K]`, `B [K, N]` and `C [M, N]`.

    Sizes and strides are free; all have one dtype, except that e4m3 operands go with a bf16 `C` and
    result. `Cs` is not read if `beta` is zero. `config` pins one of `cutlass.stock.tile_configs()`.
    """
    tensors: list[torch.Tensor] = []
    for name, matrices in (("As", As), ("Bs", Bs), ("Cs", Cs))[: 2 if Cs is None else 3]:
        if not isinstance(matrices, Sequence):
            raise TypeError(f"{name}: expected a list of tensors, got {type(matrices).__name__}")
        if len(matrices) != len(As):
            raise ValueError(f"{name}: expected {len(As)} tensors, as As has, got {len(matrices)}")
        tensors += matrices
    for name, number in (("alpha", alpha), ("beta", beta)):
        if not isinstance(number, (float, int, Real)):  # the first two are much quicker to test
            raise TypeError(f"{name}: expected a number, got {type(number).__name__}")
    if beta and Cs is None:
        raise ValueError(f"Cs: expected a list of tensors for beta={beta}, got None")
    if (activation := as_activation(activation)).gated:
        raise ValueError("activation: expected an elementwise one; pass gated=False, or use grouped_mm")
    backend, count, alpha, beta = lists.request(backend, config), len(As), float(alpha), float(beta)
    if not count:
        return []
    if not beta:
        del tensors[2 * count :]
    return lists.run(tensors, count, alpha, beta, activation, backend, config)
