"""Chooses the tiles of `csrc/sm80/` that serve a token count."""

import math

from ...spec.problems import LayerProblem
from ..gpu import Gpu
from ..rules import Kernels, Schedule, Tiling

# A tile multiplies only the tokens that it has, but a narrow one has more stages, and may share its SM. The
# wide one is as wide as the registers allow; the kernel narrows it where two stages would not fit the chip.
TILINGS = NARROW, WIDE = Tiling(32), Tiling(128)
_WIDE_WEIGHTS_PER_CLOCK = 11  # that a wide tile with few tokens decodes, in its slowest format


def choose_tiling(rows: float, deviations: float = 2) -> Tiling:
    """Loads scatter like Poisson's around `rows`. Narrow if that holds an expert so far above the mean."""
    return NARROW if rows + deviations * math.sqrt(rows) <= NARROW.tile_n else WIDE


def schedule_tiles(
    problem: LayerProblem, kernels: Kernels, rows: float, gpu: Gpu, is_shard: bool
) -> Schedule:
    """Where wide tiles keep up with memory, they serve as soon as narrow ones might read an expert twice."""
    weights_per_byte = problem.w13.traits.packing / problem.w13.dtype.itemsize
    keeps_up = gpu.bytes_per_clock * weights_per_byte <= _WIDE_WEIGHTS_PER_CLOCK
    tiling = choose_tiling(rows, deviations=5 if keeps_up else 1)
    return Schedule(tiling, tiling)
