"""The two operations under all of the functions: each picks a back end, and is visible to `torch.compile`."""

import functools
from typing import Any

import torch

from ... import ops, stock_dispatch
from ...cutlass.stock import blocks as stock
from ...formats.blocks import Converter, Groups, Matmul, Operand, zeros_for
from ...memory import packed
from ...reference import blocks as reference

_GROUPS_SCHEMA = ", ".join(f"Tensor? {name}" for name in Groups._fields)


@functools.cache
def _matmul(
    backend: str, device: torch.device, format: torch.dtype | str, out_dtype: torch.dtype, n: int, k: int
) -> Matmul:
    return stock_dispatch.first(
        backend,
        device,
        cutlass=lambda: stock.Matmul(device, format, out_dtype, n, k),
        fallback=lambda: reference.Matmul(format),
    )


@functools.cache
def _converter(backend: str, device: torch.device) -> Converter:
    return stock_dispatch.first(
        backend, device, cutlass=lambda: stock.Converter(device), fallback=reference.Converter
    )


def _groups(fields: tuple[torch.Tensor | None, ...]) -> Groups | None:
    return None if fields[0] is None else Groups._make(f if f is None else f.contiguous() for f in fields)


def _run_matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    a_scales: torch.Tensor | None,
    b_scales: torch.Tensor | None,
    alphas: torch.Tensor | None,
    format: str,
    out_dtype: torch.dtype,
    backend: str,
    *fields: torch.Tensor | None,
) -> torch.Tensor:
    n, k, groups = b.shape[1], b.shape[2] * (1 + (format == "nvfp4")), _groups(fields)
    kernel = _matmul(backend, a.device, a.dtype if format == "dense" else format, out_dtype, n, k)
    out = (a.new_empty if groups is None else a.new_zeros)((len(a), n), dtype=out_dtype)
    if len(a):
        left, right = (
            Operand(packed(x), s if s is None else packed(s)) for x, s in ((a, a_scales), (b, b_scales))
        )
        kernel(left, right, alphas if alphas is None else alphas.contiguous(), groups, out)
    return out


def _run_quantize(
    x: torch.Tensor, global_scales: torch.Tensor, backend: str, *fields: torch.Tensor | None
) -> tuple[Any, ...]:
    return tuple(
        _converter(backend, x.device).quantize(packed(x), global_scales.contiguous(), _groups(fields))
    )


ops._define(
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
    format: str,
    a: Operand,
    b: Operand,
    alphas: torch.Tensor | None,
    groups: Groups | None,
    out_dtype: torch.dtype,
    backend: str,
) -> torch.Tensor:
    """`format` is dense, nvfp4 or mxfp8."""
    run = torch.ops.moe_kernels.block_scaled_mm if ops.is_observed(a.data, b.data, alphas) else _run_matmul
    request = stock_dispatch.resolve(backend)
    return run(
        a.data, b.data, a.scales, b.scales, alphas, format, out_dtype, request, *(groups or _NO_GROUPS)
    )


def quantize(
    x: torch.Tensor, global_scales: torch.Tensor, groups: Groups | None, backend: str
) -> tuple[torch.Tensor, torch.Tensor]:
    run = torch.ops.moe_kernels.quantize_nvfp4 if ops.is_observed(x, global_scales) else _run_quantize
    data, scales = run(x, global_scales, stock_dispatch.resolve(backend), *(groups or _NO_GROUPS))
    return data.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e4m3fn)
