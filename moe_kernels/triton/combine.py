"""Adds up each token's weighted expert outputs in float32, in the order of its slots."""

import torch
import triton
import triton.language as tl

from ..common.memory import ceil_div, ceil_power_of_2
from .chip import Chip
from .launch import Launch, follow_predecessor
from .numerics import narrow, widen


@triton.jit(do_not_specialize=["tokens", "experts"])
def _combine(
    outputs: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    tokens: int,
    experts: int,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    follow_predecessor(CHAINED)
    PARTS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    token = (tl.program_id(0) // PARTS).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.program_id(0) % PARTS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        live = tl.load(ids + pair, token < tokens, experts) < experts
        row = widen(tl.load(outputs + pair * WIDTH + column, live & (column < WIDTH), 0.0))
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
    chip: Chip,
) -> Launch:
    """`outputs` has a row for every pair, and garbage where the id is `experts`."""
    tokens, width = out.shape
    height, columns = chip.tokens_per_program, min(ceil_power_of_2(width), 1024)
    arguments = (outputs, ids, weights, out, tokens, experts, len(outputs) // tokens, width, height, columns)
    return Launch(_combine, ceil_div(tokens, height) * ceil_div(width, columns), arguments)
