"""Adds up each token's weighted expert outputs in float32, in the order of its slots."""

import torch
import triton
import triton.language as tl

from ..common.memory import ceil_div, ceil_power_of_2
from ..spec.norm import ExpertNorm
from .chip import Chip
from .launch import Launch, follow_predecessor
from .numerics import narrow, widen

_COLUMNS = 1024  # for each program, unless a norm needs the whole row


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
        row *= widen(tl.load(weight + expert.to(tl.int64) * STRIDE + column, real, 0.0))
    return row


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
    EPS: tl.constexpr,
    INPUT_WEIGHT_STRIDE: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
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
        if EPS is not None:
            row = _times(row, norm_input_weight, expert, column, real, INPUT_WEIGHT_STRIDE)
            row *= tl.rsqrt(tl.sum(row * row, 1, keep_dims=True) / WIDTH + EPS)
            row = _times(row, norm_weight, expert, column, real, WEIGHT_STRIDE)
        if weights is not None:
            row *= tl.load(weights + pair, live, 0.0)
        total += row
    total = narrow(total, out.dtype.element_ty)
    tl.store(out + token * WIDTH + column, total, (token < tokens) & (column < WIDTH))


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
    strides = (0 if factor is None or factor.dim() == 1 else width for factor in factors)
    sizes = tokens, experts, len(outputs) // tokens, width, height, columns
    arguments = outputs, ids, weights, out, *factors, *sizes, norm and norm.eps, *strides
    programs = ceil_div(tokens, height) * ceil_div(width, columns)
    return Launch(_combine, programs, arguments, warps=min(max(4, columns // _COLUMNS), 16))
