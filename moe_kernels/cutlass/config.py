"""Chooses the kernels that a problem is built with, and the ones that serve a token count. Needs no GPU."""

from dataclasses import dataclass

from ..backend import LayerProblem
from ..formats.stored import WeightSpec
from .support import is_transposed

MAX_STRIP_PAIRS = 128
_STRIP_SHARED_BYTES = 200 * 1024


@dataclass(frozen=True)
class Tiling:
    """A tile kernel: 256 weight rows by at most `cap` tokens."""

    cap: int
    cluster: int = 1  # CTAs that share a tile's weights by multicast
    ctas_per_sm: int = 1
    fence: int = 0


@dataclass(frozen=True)
class Strips:
    """A strip kernel."""

    warps: int
    batch: int  # 16-byte loads in flight for each lane and row
    ctas_per_sm: int = 2


@dataclass(frozen=True)
class Kernels:
    """All that one layer's library holds."""

    up_tilings: tuple[Tiling, ...]
    down_tilings: tuple[Tiling, ...]
    up_strips: tuple[Strips, ...]
    down_strips: tuple[Strips, ...]


@dataclass(frozen=True)
class Schedule:
    """The kernels of one call. Only strips have segments: the parts that K is cut into."""

    up: Tiling | Strips
    down: Tiling | Strips
    up_segments: int = 0
    down_segments: int = 0
    overlap: bool = False  # down starts on the experts that up has finished


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def multiplies_in_fp8(problem: LayerProblem) -> bool:
    return problem.precision != "16bit" and problem.w13.format == problem.w2.format == "fp8"


def tilings(weights: WeightSpec, fp8: bool = False) -> tuple[Tiling, ...]:
    if weights.block is not None and not fp8:
        return (Tiling(64),)  # fragments, partial sums and sums share the registers
    return (Tiling(128),)


def choose_tiling(choices: tuple[Tiling, ...], weights: WeightSpec, rows: float, sms: int) -> Tiling:
    return choices[0]


def _unit_k(weights: WeightSpec) -> int:
    return {"dense": 32, "fp8": 64}.get(weights.format, 128)


def _strips(weights: WeightSpec) -> Strips:
    return Strips(16, 4 if weights.format == "dense" else 2)


def _strips_can_read(weights: WeightSpec) -> bool:
    unit = _unit_k(weights)
    whole_units = weights.format not in ("dense", "fp8") or weights.k % unit == 0
    whole_blocks = weights.block is None or weights.block[1] % unit == 0
    return whole_units and whole_blocks and weights.n % 16 == 0 and not is_transposed(weights)


def layer_kernels(problem: LayerProblem) -> Kernels:
    w13, w2, fp8 = problem.w13, problem.w2, multiplies_in_fp8(problem)
    few_logits = problem.routing is None or problem.routing.experts <= 512  # they share the registers
    strips = few_logits and not problem.batch_invariant and _strips_can_read(w13) and _strips_can_read(w2)
    return Kernels(tilings(w13, fp8), tilings(w2, fp8), (_strips(w13),) * strips, (_strips(w2),) * strips)


def segments(weights: WeightSpec, shape: Strips, input_rows: int, pairs: int, down: bool, sms: int) -> int:
    """The cut of K that needs the fewest rounds of loads, or 0 if shared memory is too small for any."""
    units, strips = _ceil_div(weights.k, _unit_k(weights)), weights.n // 16
    batches, visits = _ceil_div(units, shape.batch), min(pairs, weights.experts)
    items = _ceil_div(strips, sms) * visits if down else _ceil_div(strips * visits, sms)
    room = _STRIP_SHARED_BYTES - input_rows * (2 * units * _unit_k(weights) + 16)
    segment_bytes = (_ceil_div(strips, sms) + (not down)) * pairs * 64
    fitting = [count for count in (1, 2, 4, 8, 16, 32) if count <= batches and count * segment_bytes <= room]

    def rounds(count: int) -> float:
        return _ceil_div(items * count, shape.warps) * (_ceil_div(batches, count) + 0.1)

    return min(fitting, key=rounds, default=0)


def schedule(problem: LayerProblem, kernels: Kernels, tokens: int, sms: int) -> Schedule:
    pairs = tokens * problem.top_k
    if kernels.up_strips and tokens <= 8 and pairs <= MAX_STRIP_PAIRS:
        up, down = kernels.up_strips[0], kernels.down_strips[0]
        up_segments = segments(problem.w13, up, tokens, pairs, False, sms)
        down_segments = segments(problem.w2, down, pairs, pairs, True, sms)
        if up_segments and down_segments:
            return Schedule(up, down, up_segments, down_segments)
    return Schedule(
        choose_tiling(kernels.up_tilings, problem.w13, pairs, sms),
        choose_tiling(kernels.down_tilings, problem.w2, pairs, sms),
        overlap=True,
    )
