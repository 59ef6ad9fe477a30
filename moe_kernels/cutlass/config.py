"""Chooses the kernels that a problem is built with, and those that serve a token count. Needs no GPU.

The rules look at rows per expert, the length of K and bytes of scratch. Their thresholds were measured on
an H100.
"""

from dataclasses import dataclass

import torch

from ..backend import LayerProblem
from ..formats.stored import WeightSpec
from .support import is_transposed

_SMS = 132  # what strips are cut for; a smaller chip only takes more rounds
_STRIP_WARPS = 16
_STRIP_SHARED_BYTES = 128 * 1024  # L1 has the rest, and holds the loads in flight
_TILE_ROWS = 256
_COMBINED_ROWS = 80  # the most of an average expert for which down combines
_COMBINED_Y_BYTES = 16e6  # and the least y


@dataclass(frozen=True)
class Tiling:
    """A tile kernel: 256 weight rows by at most `cap` tokens."""

    cap: int
    combines: bool = False  # down sums each token's rows itself, while they are in L2
    segments: int = 1  # parts that down's K is cut into, for different tiles


_COMBINING, _SEGMENTED = Tiling(64, combines=True), Tiling(128, segments=2)


@dataclass(frozen=True)
class Strips:
    """A strip kernel."""

    batch: int  # 16-byte loads in flight for each lane and row
    segments: int  # parts that K is cut into, for different warps


@dataclass(frozen=True)
class Kernels:
    """All that one layer's library holds. It has strips for both projections or for neither."""

    up_tilings: tuple[Tiling, ...]
    down_tilings: tuple[Tiling, ...]
    up_strips: tuple[Strips, ...] = ()
    down_strips: tuple[Strips, ...] = ()


@dataclass(frozen=True)
class Schedule:
    """The kernels of one call, and settings for tiles. Neither those nor the caps affect the result."""

    up: Tiling | Strips
    down: Tiling | Strips
    overlap: bool = False  # down starts on the experts that up has finished
    guess_first_tile: bool = False  # up prefetches weights while the plan is made
    weights_read_once: bool = False  # they are the first to leave L2, as always in a down that combines
    discard_scratch: bool = False  # the combine drops it from L2 unwritten
    up_stages_in_flight: int = 0  # 0: no limit
    down_stages_in_flight: int = 0
    sweep_width: int = 0  # the weight tiles that a down which combines takes of each expert in turn

    def settings(self) -> dict[str, int]:
        return {name: value for name, value in vars(self).items() if name not in ("up", "down")}

    def __str__(self) -> str:
        settings = [
            name.replace("_", " ") + ("" if value is True else f" {value}")
            for name, value in self.settings().items()
            if value
        ]
        return ", ".join([f"up {self.up}", f"down {self.down}", *settings])


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def multiplies_in_fp8(problem: LayerProblem) -> bool:
    return problem.precision != "16bit" and problem.w13.format == problem.w2.format == "fp8"


def _is_decoded(weights: WeightSpec, fp8: bool) -> bool:
    """Whether the weights pass through registers on their way to the tensor cores."""
    return weights.format != "dense" and not fp8


def tilings(weights: WeightSpec, fp8: bool) -> tuple[Tiling, ...]:
    """A narrow cap leaves more stages to small weights, and a wide one draws less from L2."""
    partial_sums = weights.block is not None or fp8
    if _is_decoded(weights, fp8):
        return (Tiling(64),) if partial_sums else (Tiling(64), Tiling(128))
    if partial_sums or weights.k < 2048:  # no registers for more, or too short a loop to gain
        return (Tiling(128),)
    return Tiling(128), Tiling(192)


def _special_down_tilings(problem: LayerProblem) -> tuple[Tiling, ...]:
    w2, fp8 = problem.w2, multiplies_in_fp8(problem)
    # With a short K, y is large beside the weights. Decoding has no issue slots to spare.
    large_y = _y_bytes(w2, _COMBINED_ROWS, w2.n) >= _COMBINED_Y_BYTES
    if w2.k <= 1024 and large_y and problem.top_k <= 16 and not _is_decoded(w2, fp8):
        return (_COMBINING,)
    # With a long K there are few tiles. A second y fits the scratch that h leaves unused in fp8.
    has_room = fp8 and 2 * w2.n + w2.k // 16 <= w2.k and problem.top_k <= 8
    # In fp16, a part of a sum could overflow where the whole does not.
    may_cut = problem.dtype == torch.bfloat16 and not problem.batch_invariant
    if w2.k >= 4096 and w2.k % 256 == 0 and has_room and may_cut:
        return (_SEGMENTED,)
    return ()


def choose_tiling(choices: tuple[Tiling, ...], rows_per_expert: float) -> Tiling:
    choices = tuple(tiling for tiling in choices if tiling == Tiling(tiling.cap))
    least_rows = {64: 0, 128: 40, 192: 384}
    return next(
        (tiling for tiling in reversed(choices) if rows_per_expert >= least_rows[tiling.cap]), choices[0]
    )


def reads_weights_once(rows_per_expert: float) -> bool:
    """Whether nearly every expert is one tile wide. One policy serves all, since a mixture of the two
    evicts the halves of lines that TMA has prefetched for the next stage."""
    return rows_per_expert <= 40


def _unit_k(weights: WeightSpec) -> int:
    """The columns that a row's four lanes hold after one load each."""
    return {"dense": 32, "fp8": 64}.get(weights.format, 128)


def _strips_can_read(weights: WeightSpec) -> bool:
    unit = _unit_k(weights)
    whole_units = weights.format not in ("dense", "fp8") or weights.k % unit == 0
    whole_blocks = weights.block is None or weights.block[1] % unit == 0
    return whole_units and whole_blocks and weights.n % 16 == 0 and not is_transposed(weights)


def _strips(weights: WeightSpec, top_k: int, down: bool) -> Strips:
    """K is cut so that one token takes the fewest rounds of loads."""
    batch, count = 8 if weights.format == "dense" else 4, weights.n // 16
    items = _ceil_div(count, _SMS) * top_k if down else _ceil_div(count * top_k, _SMS)

    def batches(batch: int) -> int:
        return _ceil_div(weights.k, batch * _unit_k(weights))

    # Down can make one round before up has ended, so a little more is worth fitting into it.
    if down and weights.format == "fp8" and items * batches(6) <= _STRIP_WARPS < items * batches(batch):
        batch = 6

    def rounds(segments: int) -> float:
        return _ceil_div(items * segments, _STRIP_WARPS) * (_ceil_div(batches(batch), segments) + 0.1)

    return Strips(batch, min(range(1, min(batches(batch), _STRIP_WARPS) + 1), key=rounds))


def layer_kernels(problem: LayerProblem) -> Kernels:
    w13, w2, fp8 = problem.w13, problem.w2, multiplies_in_fp8(problem)
    up, down = tilings(w13, fp8), tilings(w2, fp8) + _special_down_tilings(problem)
    # Strips sum in another order than tiles do.
    if problem.batch_invariant or not (_strips_can_read(w13) and _strips_can_read(w2)):
        return Kernels(up, down)
    return Kernels(up, down, (_strips(w13, problem.top_k, False),), (_strips(w2, problem.top_k, True),))


def strips_serve(problem: LayerProblem, kernels: Kernels, tokens: int, sms: int) -> bool:
    """Whether they can. From five tokens on, tiles are as fast."""
    pairs = tokens * problem.top_k

    def fits(weights: WeightSpec, strips: Strips, input_rows: int) -> bool:
        row_bytes = 2 * _ceil_div(weights.k, _unit_k(weights)) * _unit_k(weights) + 16
        partials = (_ceil_div(weights.n // 16, sms) + 1) * pairs * (16 * strips.segments + 1)
        return input_rows * row_bytes + 4 * partials <= _STRIP_SHARED_BYTES

    return (
        bool(kernels.up_strips)
        and tokens <= 4
        and pairs <= 32
        and fits(problem.w13, kernels.up_strips[0], tokens)
        and fits(problem.w2, kernels.down_strips[0], pairs)
    )


def _y_bytes(w2: WeightSpec, rows: float, channels: int) -> float:
    """`rows` are those of an average expert, here and below."""
    return 2 * rows * w2.experts * channels


def _has_shortest_k(w2: WeightSpec) -> bool:
    """Two stages, beside which y is at its largest."""
    return w2.k * w2.dtype.itemsize <= 256


def _gains_by_combining(w2: WeightSpec, rows: float) -> bool:
    # Wider experts read their weights twice, which only the shortest K makes up for.
    few_rows = rows <= _COMBINED_ROWS if _has_shortest_k(w2) else reads_weights_once(rows)
    stays_in_l2 = _y_bytes(w2, rows, _TILE_ROWS) <= 10e6
    return few_rows and stays_in_l2 and _y_bytes(w2, rows, w2.n) >= _COMBINED_Y_BYTES


def _stages_in_flight(problem: LayerProblem, rows: float, combines: bool) -> tuple[int, int]:
    """Of up and down. A limit shortens DRAM's queues, but costs time if a few long tiles run last."""
    w13, w2 = problem.w13, problem.w2
    if _is_decoded(w13, multiplies_in_fp8(problem)):  # smaller stages
        return (3 if w13.k <= 2048 and rows < 32 else 0), 0
    up = 2 if 24 <= rows <= 80 and w13.experts >= 32 and not (combines and _has_shortest_k(w2)) else 0
    if combines and _y_bytes(w2, rows, _TILE_ROWS) > (3.5e6 if _has_shortest_k(w2) else 6e6):
        return up, 1  # or the combiners fall behind, and y leaves L2
    return up, (2 if w2.k <= 1024 and rows <= 128 else 0)


def schedule(
    problem: LayerProblem, kernels: Kernels, tokens: int, sms: int, global_experts: int = 0
) -> Schedule:
    """`global_experts` counts those of other ranks too, if there are any."""
    if strips_serve(problem, kernels, tokens, sms):
        return Schedule(kernels.up_strips[0], kernels.down_strips[0])
    w13, w2 = problem.w13, problem.w2
    rows = tokens * problem.top_k / max(w2.experts, global_experts)
    up, down = choose_tiling(kernels.up_tilings, rows), choose_tiling(kernels.down_tilings, rows)

    def waves(weights: WeightSpec, tiling: Tiling) -> float:
        return weights.experts * max(min(rows, 1), rows / tiling.cap) * _ceil_div(weights.n, _TILE_ROWS) / sms

    # On a shard, the few warps that combine would go through mostly empty tokens.
    if _COMBINING in kernels.down_tilings and global_experts <= w2.experts and _gains_by_combining(w2, rows):
        down = _COMBINING
    elif _SEGMENTED in kernels.down_tilings and rows > 64 and waves(w2, down) <= 5:
        down = _SEGMENTED
    y_bytes = _y_bytes(w2, rows, w2.n)
    up_in_flight, down_in_flight = _stages_in_flight(problem, rows, down.combines)
    return Schedule(
        up,
        down,
        # It fills up's last wave, and stalls each of up's tiles a little, most where they decode.
        overlap=waves(w13, up) <= (7 if _is_decoded(w13, multiplies_in_fp8(problem)) else 32),
        # Enough experts have tokens, and the first wave covers several.
        guess_first_tile=0.25 <= rows <= 128 and w13.n <= 32 * _TILE_ROWS,
        # A few second reads cost less than evicting a y that would have stayed in L2.
        weights_read_once=reads_weights_once(rows) or (rows <= 80 and (down.combines or y_bytes <= 40e6)),
        # Less is not worth the 0.7 us that it takes, and more has mostly left L2.
        discard_scratch=down.combines or 3e6 <= y_bytes <= 64e6,
        up_stages_in_flight=up_in_flight,
        down_stages_in_flight=down_in_flight,
        sweep_width=max(1, round(2.5e6 / _y_bytes(w2, rows, _TILE_ROWS))) if down.combines else 0,
    )
