"""Chooses the tiles that a problem is built with: those that win at some token count, on any Hopper."""

from collections.abc import Iterator

import torch

from ...common.memory import ceil_div
from ...jit import args
from ...spec.problems import LayerProblem
from ...spec.projection import Projection
from ..rules import Tiling, Tilings, tile_precision

_PAIRED_K = 512  # up to this, a 16-bit tile of 4-bit weights is short beside its epilogue; in fp8, twice
_WIDEST_K = 512  # a shorter loop gains nothing from the widest tile
_COMBINED_K = 2048  # a longer one has little y beside its weights
_COMBINED_CHANNELS = 100_000  # of all experts: with fewer, y stays in L2 until a separate combine
_SPLIT_K = 4096  # from this on, down has few and long tiles
_SPLIT_STEP = 2 * 128  # each half of K is whole stages of fp8
_SPLIT_TOP_K = 8  # the combine holds both halves of every pair in registers
_COMBINED_TOP_K, _TILE_ROWS = args.constant("kCombinedPairs"), args.constant("kTileRows")


NARROW, SLIM, MEDIUM, WIDE = Tiling(64), Tiling(96), Tiling(128), Tiling(192)
BROAD = Tiling(160)  # leaves as many stages as MEDIUM, if a gate halves its results
PAIRED = Tiling(16), Tiling(32)  # two CTAs share an SM; 16-bit fragments leave room only for the first
COMBINING, SPLIT = Tiling(64, combines=True), Tiling(128, splits=2)


def is_decoded(weights: Projection, precision: str | None) -> bool:
    """Whether the weights pass through registers on their way to the tensor cores."""
    return weights.traits.is_quantized and (precision is None or weights.traits.packing > 1)


def tiles(weights: Projection) -> int:
    """That cover an expert's weights."""
    return ceil_div(weights.n, _TILE_ROWS)


def y_bytes(w2: Projection, rows: float) -> float:
    """Of down's output, where an average expert has so many `rows`."""
    return 2 * rows * w2.experts * w2.n


def legal_tilings(weights: Projection, precision: str | None, down: bool = False) -> Tilings:
    """Decoded weights and partial sums each take the registers of one step in width."""
    if precision and is_decoded(weights, precision):  # fp8 fragments are half as large
        return NARROW, SLIM if down else MEDIUM
    return (NARROW, MEDIUM, WIDE)[: 3 - is_decoded(weights, precision) - bool(weights.block or precision)]


def tilings(weights: Projection, precision: str | None, down: bool = False) -> Tilings:
    """A narrow tile leaves more stages to small weights, and a wide one draws less from L2."""
    legal = legal_tilings(weights, precision, down)
    if is_decoded(weights, precision) or (precision and not down):
        return legal
    return legal[1 : None if weights.k >= _WIDEST_K else 2]


def shared_tilings(shared: LayerProblem) -> tuple[Tiling, Tiling]:
    """Of its own up and down."""
    precision = tile_precision(shared)
    return legal_tilings(shared.w13, precision)[1], legal_tilings(shared.w2, precision, down=True)[1]


def _special_down_tilings(problem: LayerProblem) -> Iterator[Tiling]:
    w2, top_k, precision = problem.w2, problem.top_k, tile_precision(problem)
    if w2.traits.packing > 1 and w2.k <= _PAIRED_K * (2 if precision else 1):
        yield PAIRED[bool(precision)]
    if problem.norm_eps is not None or problem.arrival.batched:  # one needs whole rows of y, one has no y
        return
    if w2.k <= _COMBINED_K and w2.experts * w2.n >= _COMBINED_CHANNELS and top_k <= _COMBINED_TOP_K:
        yield COMBINING
    # A second y, and h's amax with its padding, fit the bytes of each row of h that 8 bits leave unused.
    has_room = precision and 2 * w2.n + w2.k // 16 <= w2.k and top_k <= _SPLIT_TOP_K
    has_room = has_room and problem.shared is None and not is_decoded(w2, precision)
    # In fp16, a part of a sum could overflow where the whole does not.
    may_cut = problem.dtype == torch.bfloat16 and not problem.batch_invariant
    if w2.k >= _SPLIT_K and w2.k % _SPLIT_STEP == 0 and has_room and may_cut:
        yield SPLIT


def layer_tilings(problem: LayerProblem) -> tuple[Tilings, Tilings]:
    w13, w2, precision = problem.w13, problem.w2, tile_precision(problem)
    up, down = tilings(w13, precision), (*tilings(w2, precision, down=True), *_special_down_tilings(problem))
    if problem.arrival.fp8_group and not precision:  # the producer needs the registers, to widen the tokens
        up = (NARROW,)
    elif WIDE in up and problem.activation.gated and not problem.weight_input:
        up = NARROW, BROAD
    return up, down
