"""The grouped GEMM without the layer."""

import dataclasses

import torch

from . import dispatch
from .activation import IDENTITY, Activation
from .backend import MatmulProblem
from .checks import FLOATS, INTEGERS, check_choice, check_tensor
from .runner import is_packed, packed
from .weights import ExpertWeights


def _as_activation(activation: Activation | str | None) -> Activation:
    if activation is None:
        return IDENTITY
    return activation if isinstance(activation, Activation) else Activation(activation, gated=False)


def _as_weights(b: torch.Tensor | ExpertWeights, bias: torch.Tensor | None) -> ExpertWeights:
    if not isinstance(b, ExpertWeights):
        if isinstance(b, torch.Tensor) and b.dim() == 2:
            raise ValueError(
                "b: expected [G, K, N]; PyTorch's forms with a 2-D b, which split K or N, are not served"
            )
        check_tensor("b", b, FLOATS, ("G", "K", "N"))
        return ExpertWeights.dense(b.mT, bias)
    if bias is None:
        return b
    if b.bias is not None:
        raise ValueError("bias: given twice, here and in b")
    check_tensor("bias", bias, FLOATS, b.shape[:2], b.device)
    return dataclasses.replace(b, bias=bias.contiguous())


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
    weights, activation = _as_weights(b, bias), _as_activation(activation)
    (groups, n, k), device = weights.shape, weights.device
    dtypes = (weights.data.dtype,) if weights.format == "dense" else FLOATS
    check_tensor("a", a, dtypes, (groups, "M", k) if offs is None else ("M", k), device)
    if activation.gated and n % 2:
        raise ValueError(f"b: expected an even N for a gated activation, got {n}")
    rows = a.shape[:-1].numel()
    if rows >= 2**31:
        raise ValueError(f"a: expected fewer rows than the limit of 2^31, got {rows}")
    if offs is None:
        offs = torch.arange(1, groups + 1, dtype=torch.int32, device=device) * a.shape[1]
    check_tensor("offs", offs, INTEGERS, (groups,), device)
    ends = offs.contiguous() if offs.dtype == torch.int32 else offs.clamp(0, rows).int()
    out_dtype = out_dtype or (a.dtype if out is None else out.dtype)
    check_choice("out_dtype", out_dtype, FLOATS)
    shape = (*a.shape[:-1], n // (1 + activation.gated))
    if out is not None:
        check_tensor("out", out, (out_dtype,), shape, device)
    result = out if out is not None and is_packed(out) else torch.empty(shape, dtype=out_dtype, device=device)

    problem = MatmulProblem(device, a.dtype, out_dtype, weights.spec(), activation)
    kernel = dispatch.matmul_kernel(problem, dispatch.resolve(backend)).served
    if rows:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            kernel(packed(a).view(rows, k), weights, ends, result.view(rows, -1))
    return result if out is None or out is result else out.copy_(result)
