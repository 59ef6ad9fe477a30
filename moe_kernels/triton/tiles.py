"""Chooses the GEMM's tile: a pure function of the weights, the chip and the load on each expert.

The sizes follow the pattern of vLLM's tuning tables for the H100 and H200. Light loads are bound by
reading weights, and want several small programs on each processor; heavy loads want one large tile.
"""

from typing import NamedTuple

import torch

from ..common.memory import ceil_div, ceil_power_of_2
from ..spec.projection import Projection
from .chip import Chip

_MIN_DEPTH = 32  # one fp8 MMA, and one mxfp4 group
_MAX_STAGES = 6


class Tile(NamedTuple):
    tokens: int
    rows: int  # of the weights, gate and up together
    depth: int  # columns of K in one step
    warps: int
    stages: int
    weights_first: bool  # the weights are the MMA's left operand, which may come from registers

    def describe(self) -> str:
        return f"{self.tokens} tokens x {self.rows} rows x {self.depth} deep ({self.stages} stages)"


def token_tile(pairs: int, experts: int, *, batch_invariant: bool = False) -> int:
    """About twice the mean load, so that few experts have their weights read twice."""
    if batch_invariant:
        return 64
    return next((size for size, load in ((16, 8), (32, 20), (64, 48)) if pairs <= load * experts), 128)


def busy_tiles(pairs: int, experts: int, tokens: int) -> int:
    """About how many tiles of `tokens` have work."""
    return max(min(pairs, experts), pairs // tokens)


def tallest_tile(weights: Projection, operand: torch.dtype, chip: Chip, load: float) -> int:
    """Summing in steps needs a second accumulator, and float32 twice the room. `load`: an expert's rows."""
    if operand.itemsize == 1 and weights.block is None and chip.capability == 90:
        # A tall program then has its processor to itself, which pays over a long K and many tiles.
        return 128 if weights.k >= 4096 and load >= 256 else 64
    return 64 if sums_in_steps(weights, operand) or operand.itemsize == 4 or chip.vendor == "hip" else 128


def sums_in_steps(weights: Projection, operand: torch.dtype) -> bool:
    """Whether each step's sum is added in float32. Hopper's fp8 tensor cores truncate while they sum, which
    loses much of a long run of products that share a sign."""
    return weights.block is not None or operand.itemsize == 1


def stage_bytes(weights: Projection, operand: torch.dtype, tokens: int, rows: int, depth: int) -> int:
    format = weights.traits
    groups = depth // format.group if format.group_scale else 0
    row_bytes = depth * weights.dtype.itemsize // format.packing + groups
    return rows * row_bytes + tokens * depth * operand.itemsize


def choose_tile(weights: Projection, operand: torch.dtype, chip: Chip, tokens: int, busy: int | None) -> Tile:
    """`operand` is the type that is multiplied. Without `busy_tiles`, the load has no say."""
    decoded = weights.dtype != operand
    scarce = busy is not None and busy * ceil_div(weights.n, 128) <= 2 * chip.processors
    line = 128 // operand.itemsize  # columns in 128 bytes

    if operand.itemsize == 4:
        rows, depth = 64, 32
    elif tokens <= 32 and (scarce or not weights.traits.is_quantized):
        rows, depth = 64, 256 if weights.traits.packing > 1 else 2 * line
    elif decoded:
        rows, depth = 128, 128 if tokens <= 32 else 64
    else:
        long = weights.k > 8 * line  # else a second program should hide the first one's epilogue
        has_registers = chip.capability in (80, 90, 100) and not sums_in_steps(weights, operand)
        rows, depth = 256 if tokens == 128 and long and has_registers else 128, line
    span = min(weights.k, weights.block[1]) if weights.block else weights.k
    depth = max(_MIN_DEPTH, min(depth, ceil_power_of_2(span)))
    rows = max(64, min(rows, ceil_power_of_2(weights.n)))

    # Shared memory is divided among as many programs as a processor has the work and the registers for.
    accumulators = tokens * rows * (2 if sums_in_steps(weights, operand) else 1)
    residents = (
        1 if rows == 256 or accumulators >= 128 * 256 else 2 if scarce or accumulators >= 128 * 128 else 3
    )
    stage = stage_bytes(weights, operand, tokens, rows, depth)
    stages = max(3, min(chip.shared_memory // residents // stage, _MAX_STAGES if scarce else 4))
    stages = 2 if chip.vendor == "hip" else min(stages, ceil_div(weights.k, depth) + 1)
    warps = 8 if tokens == 128 and not decoded else 4
    return Tile(tokens, rows, depth, warps, stages, tokens < 64 or decoded or sums_in_steps(weights, operand))
