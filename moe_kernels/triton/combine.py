"""Adds up each token's weighted expert outputs in float32, in the order of its slots."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..common.memory import ceil_div, ceil_power_of_2
from ..spec.norm import ExpertNorm
from .batches import BATCHES, Batches, capacity_of, find_batch
from .chip import Chip
from .launch import Launch, follow_predecessor
from .numerics import narrow, widen

_COLUMNS = 1024  # for each program, unless a norm needs the whole row


class _Norm(NamedTuple):
    eps: float
    input_weight_stride: int  # between experts
    weight_stride: int


@triton.jit
def _times(
    row: tl.tensor,
    weight: tl.tensor,
    expert: tl.tensor,
    column: tl.tensor,
    real: tl.tensor,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    if weight is not None:
        place = weight + expert.to(tl.int64) * STRIDE + column
        row *= widen(tl.load(tl.broadcast_to(place, row.shape), real, 0.0))
    return row


@triton.jit
def _normed(
    row: tl.tensor,
    input_weight: tl.tensor,
    weight: tl.tensor,
    expert: tl.tensor,
    column: tl.tensor,
    real: tl.tensor,
    WIDTH: tl.constexpr,
    NORM: tl.constexpr,
) -> tl.tensor:
    row = _times(row, input_weight, expert, column, real, NORM.input_weight_stride)
    row *= tl.rsqrt(tl.sum(row * row, 1, keep_dims=True) / WIDTH + NORM.eps)
    return _times(row, weight, expert, column, real, NORM.weight_stride)


@triton.jit(do_not_specialize=["tokens", "experts"])
def _combine(
    outputs: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    norm_input_weight: tl.tensor,
    norm_weight: tl.tensor,
    tokens: int,
    experts: int,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    NORM: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    follow_predecessor(CHAINED)
    PARTS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    token = (tl.program_id(0) // PARTS).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.program_id(0) % PARTS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        expert = tl.load(ids + pair, token < tokens, experts)
        live = expert < experts
        real = live & (column < WIDTH)
        row = widen(tl.load(outputs + pair * WIDTH + column, real, 0.0))
        if NORM is not None:
            row = _normed(row, norm_input_weight, norm_weight, expert, column, real, WIDTH, NORM)
        if weights is not None:
            row *= tl.load(weights + pair, live, 0.0)
        total += row
    total = narrow(total, out.dtype.element_ty)
    tl.store(out + token * WIDTH + column, total, (token < tokens) & (column < WIDTH))


@triton.jit(do_not_specialize=[*BATCHES, "capacity"])
def _norm_batches(
    out: tl.tensor,
    input_weight: tl.tensor,
    weight: tl.tensor,
    counts: tl.tensor,
    skipped: int,
    window: int,
    lanes: int,
    capacity: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    NORM: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    follow_predecessor(CHAINED)
    expert, first, count = find_batch(counts, skipped, window, lanes, 1, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    while first < count:
        row = first + tl.arange(0, ROWS)[:, None]
        place, real = out + (expert * capacity + row) * WIDTH + column, (row < count) & (column < WIDTH)
        values = _normed(
            widen(tl.load(place, real, 0.0)), input_weight, weight, expert, column, real, WIDTH, NORM
        )
        tl.store(place, narrow(values, out.dtype.element_ty), real)
        first += lanes * ROWS


def _constants(norm: ExpertNorm, width: int) -> _Norm:
    factors = norm.input_weight, norm.weight
    return _Norm(norm.eps, *(0 if factor is None or factor.dim() == 1 else width for factor in factors))


def _warps(columns: int) -> int:
    return min(max(4, columns // _COLUMNS), 16)


def norm_batches(out: torch.Tensor, norm: ExpertNorm, batches: Batches, chip: Chip) -> Launch:
    """In place, for rows that have no combine."""
    width, height = out.shape[2], chip.tokens_per_program
    programs, placed = batches.arguments(1, height, chip)
    sizes = capacity_of(out), width, height, (columns := ceil_power_of_2(width))
    arguments = out, norm.input_weight, norm.weight, *placed, *sizes, _constants(norm, width)
    return Launch(_norm_batches, programs, arguments, _warps(columns))


def combine(
    outputs: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor | None,
    out: torch.Tensor,
    experts: int,
    norm: ExpertNorm | None,
    chip: Chip,
) -> Launch:
    """`outputs` has a row for every pair, and garbage where the id is `experts`."""
    tokens, width = out.shape
    height, columns = chip.tokens_per_program, ceil_power_of_2(width)
    columns = min(columns, _COLUMNS) if norm is None else columns
    factors = (None, None) if norm is None else (norm.input_weight, norm.weight)
    sizes = tokens, experts, len(outputs) // tokens, width, height, columns
    arguments = outputs, ids, weights, out, *factors, *sizes, norm and _constants(norm, width)
    programs = ceil_div(tokens, height) * ceil_div(width, columns)
    return Launch(_combine, programs, arguments, _warps(columns))
