"""Ranks tilings by a cost model that was fitted to an H100 and an H200. `rows` are an average expert's."""

import math
from itertools import product

from ...common.memory import ceil_div
from ...spec.problems import LayerProblem
from ...spec.projection import Projection
from ..gemv import Gemv
from ..gpu import Gpu
from ..rules import Kernels, Schedule, Tiling, Tilings, shared_layer, tile_precision
from .kernels import PAIRED, is_decoded, shared_tilings, tiles, y_bytes

_LOADED_BYTES, _DECODED_WEIGHTS, _COMBINED_BYTES = 40, 72, 7  # that an SM gets through in a clock
_PAIRED_SHARE = 0.85  # of those clocks, where one CTA's epilogue hides behind another's loop
_TAIL_TILES, _LAST_SWEEP_CLOCKS = 0.28, 13000  # while most SMs are done
# What is added to the weights' time in DRAM, as a share of it.
_WIDTH_COST = 0.072  # by tiles of 128 tokens: wider ones have fewer stages in flight
_KEEPING_COST = 0.021  # if they stay in L2, and evict all else
_REREAD_COST = 0.26  # if they do not, for each further tile of an expert
_SWEEP, _ROOM, _CROWD = 1 / 14, 0.17, 0.25  # of L2: y that a sweep aims at, that stays, and that evicts
_HEAVY_Y, _FULL_SWEEP = 0.2, 0.9  # of the weights, and of a sweep: combiners then fall behind
_OVERLAP_WAVES = 32  # overlap fills the last, and stalls each a little
_QUEUED_ROWS, _QUEUED_WAVES = 24, 5  # up has gathers that wait behind the weights, and a short last wave
_SHARED_SHARE = 0.25  # of the SMs: with more tiles, a shared expert fills enough of up's last wave


def _clocks(
    gpu: Gpu, weights: Projection, precision: str | None, rows: float, tiling: Tiling, once: bool, y: bool
) -> float:
    """About the longer of the SMs' and DRAM's. `once` is `weights_read_once`; `y` is read again."""
    decoded, size = is_decoded(weights, precision), weights.dtype.itemsize / weights.traits.packing
    busy = -math.expm1(-rows)  # the share of experts that have rows
    parts = (1 + (rows / busy / tiling.tile_n) ** 3) ** (1 / 3)  # of such an expert, as loads scatter
    products = gpu.products_per_clock * (2 if precision else 1)
    each = rows / busy / parts / products + size / _LOADED_BYTES + decoded / _DECODED_WEIGHTS
    tail = _TAIL_TILES * each * weights.n * weights.k / tiles(weights) / tiling.splits
    count = weights.experts * busy * weights.n * weights.k
    sm_clocks = count * parts * each * (_PAIRED_SHARE if tiling in PAIRED else 1)

    width = max(tiling.tile_n / 128, gpu.wants_long_fetches and not decoded)  # those need no more stages
    again = (parts - 1) * _REREAD_COST if once else _KEEPING_COST
    dram_bytes = count * size * (1 + _WIDTH_COST * width**2 + again)
    if written := y * y_bytes(weights, rows) * tiling.splits:
        held = written / (tiles(weights) if tiling.combines else 1) / gpu.l2_bytes
        dram_bytes += 2 * written * (min(1, max(0, held / _ROOM - 1)) if once else 1)
    if tiling.combines:
        sm_clocks, tail = sm_clocks + written / _COMBINED_BYTES, tail + _LAST_SWEEP_CLOCKS
    return (sm_clocks**4 + (dram_bytes / gpu.bytes_per_clock) ** 4) ** 0.25 / gpu.sms + tail


def _waves(weights: Projection, tiling: Tiling, rows: float, gpu: Gpu) -> float:
    return weights.experts * max(min(rows, 1), rows / tiling.tile_n) * tiles(weights) / gpu.sms


def schedule_matmul(weights: Projection, tilings: Tilings, rows: float, gpu: Gpu) -> tuple[Tiling, bool]:
    choices = product(tilings, (True, False))
    return min(choices, key=lambda each: _clocks(gpu, weights, None, rows, each[0], each[1], False))


def schedule_tiles(
    problem: LayerProblem, kernels: Kernels, rows: float, gpu: Gpu, is_shard: bool
) -> Schedule:
    w13, w2, precision, has_y = problem.w13, problem.w2, tile_precision(problem), not problem.arrival.batched

    def clocks(choice: tuple[Tiling, Tiling, bool]) -> float:
        up, down, once = choice
        if down.combines and (is_shard or not once):  # a shard's combiners would find mostly empty tokens
            return math.inf
        sides = (w13, up, False), (w2, down, has_y)
        return sum(_clocks(gpu, weights, precision, rows, its, once, y) for weights, its, y in sides)

    up, down, once = min(product(kernels.up_tilings, kernels.down_tilings, (True, False)), key=clocks)
    y, waves = y_bytes(w2, rows) / gpu.l2_bytes, _waves(w13, up, rows, gpu)
    sweeps = y / tiles(w2) / _SWEEP * down.combines  # that one tile of every expert would fill
    is_plain = not is_decoded(w2, precision)
    # Long fetches wait in L2, where y evicts them. Two stages in flight still saturate DRAM.
    crowded = once and gpu.wants_long_fetches and y > _CROWD and is_plain
    is_heavy = sweeps > 1 and is_plain and 2 * rows > _HEAVY_Y * w2.k * w2.dtype.itemsize
    return Schedule(
        up,
        down,
        overlap=waves <= _OVERLAP_WAVES,
        guess_first_tile=True,
        weights_read_once=once,
        discard_scratch=once and y >= _SWEEP and (down.combines or y <= 1),
        up_stages_in_flight=2 * (crowded and rows >= _QUEUED_ROWS and waves >= _QUEUED_WAVES),
        down_stages_in_flight=1 if is_heavy else 2 * (crowded or sweeps > _FULL_SWEEP),
        sweep_width=max(1, round(1 / sweeps)) if sweeps else 0,
    )


def shared_sms(problem: LayerProblem, chosen: Schedule, tokens: int, rows: float, gpu: Gpu) -> int:
    """Those that up leaves to a shared expert's few tiles, if down then uses them or they cost little."""
    if (shared := shared_layer(problem)) is None or isinstance(up := chosen.up, Gemv):
        return 0
    count = ceil_div(tokens, shared_tilings(shared)[0].tile_n) * tiles(shared.w13)
    is_cheap = chosen.overlap or count * _waves(problem.w13, up, rows, gpu) <= gpu.sms
    return count if count <= _SHARED_SHARE * gpu.sms and is_cheap else 0
