"""The two operations under all of the functions: each picks a back end, and is visible to `torch.compile`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ...common.checks import check_choice
from ...common.memory import packed
from ...formats.base import Format
from ...formats.blocks import OPERANDS, Groups, Operand, zeros_for
from ...runtime import dispatch, ops
from ...spec.problems import ConversionProblem, ScaledProblem

_GROUPS_SCHEMA = ", ".join(f"Tensor? {name}" for name in Groups._fields)


@functools.cache
def _kernel(problem: ScaledProblem | ConversionProblem, request: str) -> Any:
    return dispatch.kernel(problem, request).served


def _groups(fields: Sequence[torch.Tensor | None]) -> Groups | None:
    return None if fields[0] is None else Groups._make(f if f is None else f.contiguous() for f in fields)


def _run_matmul(a: torch.Tensor, b: torch.Tensor, *rest: Any) -> torch.Tensor:
    a_scales, b_scales, alphas, format, out_dtype, backend, *fields = rest
    check_choice("format", format, OPERANDS)
    n, k, groups = b.shape[1], b.shape[2] * OPERANDS[format].packing, _groups(fields)
    kernel = _kernel(ScaledProblem(a.device, OPERANDS[format], a.dtype, out_dtype, n, k), backend)
    out = (a.new_empty if groups is None else a.new_zeros)((len(a), n), dtype=out_dtype)
    if len(a):
        operands = (a, a_scales), (b, b_scales)
        left, right = (Operand(packed(x), s if s is None else packed(s)) for x, s in operands)
        kernel(left, right, alphas if alphas is None else alphas.contiguous(), groups, out)
    return out


def _run_quantize(
    x: torch.Tensor, global_scales: torch.Tensor, backend: str, *fields: torch.Tensor | None
) -> tuple[Any, ...]:
    converter = _kernel(ConversionProblem(x.device), backend)
    return tuple(converter.quantize(packed(x), global_scales.contiguous(), _groups(fields)))


ops.define(
    "block_scaled_mm",
    "Tensor a, Tensor b, Tensor? a_scales, Tensor? b_scales, Tensor? alphas, str format, "
    f"ScalarType out_dtype, str backend, {_GROUPS_SCHEMA}",
    _run_matmul,
    lambda a, b, *rest: a.new_empty((a.shape[0], b.shape[1]), dtype=rest[4]),
)
torch.library.custom_op(
    "moe_kernels::quantize_nvfp4",
    _run_quantize,
    mutates_args=(),
    schema=f"(Tensor x, Tensor global_scales, str backend, {_GROUPS_SCHEMA}) -> (Tensor, Tensor)",
).register_fake(lambda x, global_scales, backend, *fields: zeros_for(x, _groups(fields)))

_NO_GROUPS = (None,) * len(Groups._fields)


def matmul(
    format: Format, a: Operand, b: Operand, alphas: Any, groups: Groups | None, out_dtype: Any, backend: str
) -> torch.Tensor:
    run = torch.ops.moe_kernels.block_scaled_mm if ops.is_observed(a.data, b.data, alphas) else _run_matmul
    request = dispatch.resolve(backend, has_triton=False)
    tensors = a.data, b.data, a.scales, b.scales, alphas
    return run(*tensors, format.name, out_dtype, request, *(groups or _NO_GROUPS))


def quantize(
    x: torch.Tensor, global_scales: torch.Tensor, groups: Groups | None, backend: str
) -> tuple[torch.Tensor, torch.Tensor]:
    run = torch.ops.moe_kernels.quantize_nvfp4 if ops.is_observed(x, global_scales) else _run_quantize
    data, scales = run(x, global_scales, dispatch.resolve(backend, has_triton=False), *(groups or _NO_GROUPS))
    return data.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e4m3fn)
