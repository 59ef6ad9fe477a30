"""One eager grouped GEMM: checks its tensors and hands them to its kernel."""

from collections.abc import Hashable

import torch

from . import dispatch
from .activation import Activation
from .backend import MatmulKernel, MatmulProblem
from .checks import FLOATS, INTEGERS, check_choice, check_tensor
from .memory import is_packed, made_current, overlap, packed
from .weights import ExpertWeights

MAX_ROWS = 2**31 - 1024  # so that rounding up to a tile stays within 32 bits

_kernels: dict[Hashable, MatmulKernel] = {}


def result_shape(
    a: torch.Tensor, weights: ExpertWeights, offs: torch.Tensor | None, activation: Activation
) -> tuple[int, ...]:
    """Checks that the operands fit together."""
    (groups, n, k), device = weights.shape, weights.device
    dtypes = (weights.data.dtype,) if weights.format == "dense" else FLOATS
    shape = a.shape
    if offs is None or len(shape) != 2 or shape[1] != k or a.dtype not in dtypes or a.device != device:
        check_tensor("a", a, dtypes, (groups, "M", k) if offs is None else ("M", k), device)
    if activation.gated and n % 2:
        raise ValueError(f"b: expected an even N for a gated activation, got {n}")
    width = n // 2 if activation.gated else n
    if offs is None:
        return groups, shape[1], width
    check_tensor("offs", offs, INTEGERS, (groups,), device)
    return shape[0], width


def run(
    a: torch.Tensor,
    weights: ExpertWeights,
    offs: torch.Tensor | None,
    activation: Activation,
    out_dtype: torch.dtype,
    out: torch.Tensor | None,
    backend: str,
) -> torch.Tensor:
    shape, device = result_shape(a, weights, offs, activation), a.device
    rows = shape[0] * shape[1] if offs is None else shape[0]
    if rows > MAX_ROWS:
        raise ValueError(f"a: expected no more rows than the limit of {MAX_ROWS}, got {rows}")
    key = a.dtype, out_dtype, weights._signature, activation, backend
    kernel = _kernels.get(key)
    if kernel is None:
        check_choice("out_dtype", out_dtype, FLOATS)
        problem = MatmulProblem(device, a.dtype, out_dtype, weights.spec(), activation)
        kernel = _kernels[key] = dispatch.matmul_kernel(problem, backend).served

    a = packed(a)
    if out is not None:
        check_tensor("out", out, (out_dtype,), shape, device)
    if out is not None and is_packed(out) and not overlap(out, a):
        result = out
    else:
        result = a.new_empty(*shape) if out_dtype == a.dtype else a.new_empty(*shape, dtype=out_dtype)
    if rows:
        if offs is None:
            ends = torch.arange(shape[1], rows + 1, shape[1], dtype=torch.int32, device=device)
            a, products = a.view(rows, -1), result.view(rows, -1)
        else:
            ends = offs.contiguous() if offs.dtype == torch.int32 else offs.clamp(0, rows).int()
            products = result
        if a.is_cuda and device.index != torch._C._cuda_getDevice():
            with made_current(device):
                kernel(a, weights, ends, products)
        else:
            kernel(a, weights, ends, products)
    return result if out is None or out is result else out.copy_(result)
