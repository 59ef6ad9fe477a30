"""Rounds rows of activations to e4m3 or int8, each under its own scale or all under a static one."""

import torch
import triton
import triton.language as tl

from ..common.memory import ceil_div, ceil_power_of_2
from .chip import Chip
from .launch import Launch, follow_predecessor
from .numerics import E4M3_MAX, FLOAT32_MAX, FLOAT32_TINY, INT8_MAX, narrow, widen


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["static_scale"])
def _quantize(
    source: tl.tensor,
    static_scale: tl.tensor,
    target: tl.tensor,
    scales: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    TARGET_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = target.dtype.element_ty
    follow_predecessor(CHAINED)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    source += row * WIDTH + column
    target += row * TARGET_STRIDE + column
    if static_scale is not None:
        scale = tl.zeros((ROWS, 1), tl.float32) + tl.load(static_scale)
    else:
        largest = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, WIDTH, COLUMNS):
            real = (row < rows) & (start + column < WIDTH)
            size = tl.abs(widen(tl.load(source + start, real, 0.0)))
            if DTYPE.is_int():
                size = tl.where(size == size, size, float("inf"))  # a maximum would drop NaN
            largest = tl.maximum(largest, size)
        scale = tl.max(largest, 1, keep_dims=True) / (INT8_MAX if DTYPE.is_int() else E4M3_MAX)
    scale = tl.maximum(scale, FLOAT32_TINY)
    if DTYPE.is_int():  # no code stands for NaN or infinity, so the scale carries them
        scale = tl.where(scale <= FLOAT32_MAX, scale, float("nan"))
    tl.store(scales + row, scale, row < rows)
    for start in range(0, WIDTH, COLUMNS):
        real = (row < rows) & (start + column < WIDTH)
        values = narrow(widen(tl.load(source + start, real, 0.0)) * (1 / scale), DTYPE)
        tl.debug_barrier()  # in place, these bytes land on values that other warps have to read first
        tl.store(target + start, values, real)


def quantize(
    source: torch.Tensor,
    static_scale: torch.Tensor | None,
    target: torch.Tensor,
    scales: torch.Tensor,
    chip: Chip,
) -> Launch:
    """Each row of `target` may start where its row of `source` does."""
    rows, width = source.shape
    columns = min(ceil_power_of_2(width), 8192)
    height = max(2048 // columns, chip.tokens_per_program)
    arguments = (source, static_scale, target, scales, rows, width, target.stride(0), height, columns)
    return Launch(_quantize, ceil_div(rows, height), arguments, warps=4 if columns <= 2048 else 8)
