"""Chooses the kernels that a problem is built with, and those that serve a token count. Needs no GPU.

The rules look at rows per expert, the length of K and bytes of scratch. Their thresholds were measured on
an H100.
"""

from dataclasses import dataclass

from ..backend import LayerProblem
from ..formats.stored import WeightSpec
from .support import is_transposed

_SMS = 132  # what strips are cut for; a smaller chip only takes more rounds
_STRIP_WARPS = 16
_STRIP_SHARED_BYTES = 128 * 1024  # L1 has the rest, and holds the loads in flight
_TILE_ROWS = 256


@dataclass(frozen=True)
class Tiling:
    """A tile kernel: 256 weight rows by at most `cap` tokens."""

    cap: int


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
    """The kernels of one call. The switches are for tiles; neither they nor the caps change a bit."""

    up: Tiling | Strips
    down: Tiling | Strips
    overlap: bool = False  # down starts on the experts that up has finished
    weights_read_once: bool = False  # they are the first to leave L2
    discard_scratch: bool = False  # the combine drops it from L2 unwritten

    def __str__(self) -> str:
        switches = [name.replace("_", " ") for name, value in vars(self).items() if value is True]
        return ", ".join([f"up {self.up}", f"down {self.down}", *switches])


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


def choose_tiling(choices: tuple[Tiling, ...], rows_per_expert: float) -> Tiling:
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
    batches = _ceil_div(weights.k, batch * _unit_k(weights))
    items = _ceil_div(count, _SMS) * top_k if down else _ceil_div(count * top_k, _SMS)

    def rounds(segments: int) -> float:
        return _ceil_div(items * segments, _STRIP_WARPS) * (_ceil_div(batches, segments) + 0.1)

    return Strips(batch, min(range(1, min(batches, _STRIP_WARPS) + 1), key=rounds))


def layer_kernels(problem: LayerProblem) -> Kernels:
    w13, w2, fp8 = problem.w13, problem.w2, multiplies_in_fp8(problem)
    up, down = tilings(w13, fp8), tilings(w2, fp8)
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


def schedule(
    problem: LayerProblem, kernels: Kernels, tokens: int, sms: int, global_experts: int = 0
) -> Schedule:
    """`global_experts` counts those of other ranks too, if there are any."""
    if strips_serve(problem, kernels, tokens, sms):
        return Schedule(kernels.up_strips[0], kernels.down_strips[0])
    experts = problem.w2.experts
    rows = tokens * problem.top_k / max(experts, global_experts)  # of an average expert
    up, down = choose_tiling(kernels.up_tilings, rows), choose_tiling(kernels.down_tilings, rows)
    waves = experts * max(min(rows, 1), rows / up.cap) * _ceil_div(problem.w13.n, _TILE_ROWS) / sms
    y_bytes = 2 * rows * experts * problem.w2.n
    return Schedule(
        up,
        down,
        # It fills up's last wave, and stalls each of up's tiles a little, most where they decode.
        overlap=waves <= (7 if _is_decoded(problem.w13, multiplies_in_fp8(problem)) else 32),
        weights_read_once=reads_weights_once(rows),
        # Less is not worth the 0.7 us that it takes, and more has mostly left L2.
        discard_scratch=3e6 <= y_bytes <= 64e6,
    )
