"""Rounds rows of activations to e4m3 or int8, each under its own scale or all under a static one."""

import torch
import triton
import triton.language as tl

from ..common.memory import ceil_power_of_2
from .batches import BATCHES, Batches, capacity_of, find_batch
from .chip import Chip
from .launch import Launch, follow_predecessor
from .numerics import E4M3_MAX, FLOAT32_MAX, FLOAT32_TINY, INT8_MAX, narrow, widen


@triton.jit
def _round_rows(
    source: tl.tensor,
    static_scale: tl.tensor,
    target: tl.tensor,
    scales: tl.tensor,
    live: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`source`, `target` and `scales` are columns of pointers, one for each row."""
    DTYPE: tl.constexpr = target.dtype.element_ty
    ROWS: tl.constexpr = live.shape[0]
    column = tl.arange(0, COLUMNS)[None, :]
    source += column
    target += column
    if static_scale is not None:
        scale = tl.zeros((ROWS, 1), tl.float32) + tl.load(static_scale)
    else:
        largest = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, WIDTH, COLUMNS):
            real = live & (start + column < WIDTH)
            size = tl.abs(widen(tl.load(source + start, real, 0.0)))
            if DTYPE.is_int():
                size = tl.where(size == size, size, float("inf"))  # a maximum would drop NaN
            largest = tl.maximum(largest, size)
        scale = tl.max(largest, 1, keep_dims=True) / (INT8_MAX if DTYPE.is_int() else E4M3_MAX)
    scale = tl.maximum(scale, FLOAT32_TINY)
    if DTYPE.is_int():  # no code stands for NaN or infinity, so the scale carries them
        scale = tl.where(scale <= FLOAT32_MAX, scale, float("nan"))
    tl.store(scales, scale, live)
    for start in range(0, WIDTH, COLUMNS):
        real = live & (start + column < WIDTH)
        values = narrow(widen(tl.load(source + start, real, 0.0)) * (1 / scale), DTYPE)
        tl.debug_barrier()  # in place, these bytes land on values that other warps have to read first
        tl.store(target + start, values, real)


@triton.jit(do_not_specialize=[*BATCHES, "capacity"], do_not_specialize_on_alignment=["static_scale"])
def _quantize(
    source: tl.tensor,
    static_scale: tl.tensor,
    target: tl.tensor,
    scales: tl.tensor,
    counts: tl.tensor,
    skipped: int,
    window: int,
    lanes: int,
    capacity: int,
    WIDTH: tl.constexpr,
    TARGET_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    follow_predecessor(CHAINED)
    expert, first, count = find_batch(counts, skipped, window, lanes, 1, ROWS)
    while first < count:
        row = first + tl.arange(0, ROWS)[:, None]
        rows, place = source + (expert * capacity + row) * WIDTH, expert * window + row
        _round_rows(
            rows, static_scale, target + place * TARGET_STRIDE, scales + place, row < count, WIDTH, COLUMNS
        )
        first += lanes * ROWS


def quantize(
    source: torch.Tensor,
    static_scale: torch.Tensor | None,
    target: torch.Tensor,
    scales: torch.Tensor,
    chip: Chip,
    batches: Batches | None = None,
) -> Launch:
    """Each row of `target` may start where its row of `source` does. Of `batches`, only `source` has gaps."""
    rows, width = source.shape[-2:]
    columns = min(ceil_power_of_2(width), 8192)
    height = max(2048 // columns, chip.tokens_per_program)
    programs, placed = (batches or Batches(None, 0, rows, rows)).arguments(1, height, chip)
    sizes = capacity_of(source) if batches else rows, width, target.stride(-2), height, columns
    arguments = source, static_scale, target, scales, *placed, *sizes
    return Launch(_quantize, programs, arguments, warps=4 if columns <= 2048 else 8)
