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

_LOADED_BYTES, _DECODED_WEIGHTS, _COMBINED_BYTES = 38, 64, 6.1  # that an SM gets through in a clock
_PAIRED_SHARE = 0.93  # of those clocks, where one CTA's epilogue hides behind another's loop
_TAIL_TILES, _LAST_SWEEP_CLOCKS = 0.27, 13000  # while most SMs are done
# What is added to the weights' time in DRAM, as a share of it.
_WIDTH_COST = 0.091  # by tiles of 128 tokens: wider ones have fewer stages in flight
_KEEPING_COST = 0.1  # if they stay in L2, and evict all else
_REREAD_COST = 0.36  # if they do not, for each further tile of an expert
_LONG_FETCH_LOSS = 2.3  # times as much is lost when L2 is full, since half of each fetch waits there
_SWEEP, _ROOM, _CROWD = 1 / 14, 0.26, 0.25  # of L2: y that a sweep aims at, that stays, and that evicts
_DISCARDED = 1 / 20  # of L2: less of h and y takes longer to discard than to write back
_HEAVY_Y, _FULL_SWEEP = 0.2, 0.9  # of the weights, and of a sweep: combiners then fall behind
_OVERLAP_WAVES = 32  # overlap fills the last, and stalls each a little
_BUSY_WAVES = 1.5  # with fewer, too few SMs load to saturate DRAM with two stages each
_SHARED_SHARE = 0.25  # of the SMs: with more tiles, a shared expert fills enough of up's last wave


def _clocks(
    gpu: Gpu, weights: Projection, precision: str | None, rows: float, tiling: Tiling, once: bool, y: bool
) -> float:
    """About the longer of the SMs' and DRAM's. `once` is `weights_read_once`. With `y`, results crowd L2."""
    decoded, size = is_decoded(weights, precision), weights.dtype.itemsize / weights.traits.packing
    busy = -math.expm1(-rows)  # the share of experts that have rows
    parts = (1 + (rows / busy / tiling.tile_n) ** 3) ** (1 / 3)  # of such an expert, as loads scatter
    products = gpu.products_per_clock * (2 if precision else 1)
    each = rows / busy / parts / products + size / _LOADED_BYTES + decoded / _DECODED_WEIGHTS
    tail = _TAIL_TILES * each * weights.n * weights.k / tiles(weights) / tiling.splits
    count = weights.experts * busy * weights.n * weights.k
    sm_clocks = count * parts * each * (_PAIRED_SHARE if tiling in PAIRED else 1)

    width = max(tiling.tile_n / 128, gpu.wants_long_fetches and not decoded)  # those need no more stages
    loss = _LONG_FETCH_LOSS if gpu.wants_long_fetches else 1
    again = (parts - 1) * _REREAD_COST * loss if once else _KEEPING_COST
    dram_bytes = count * size * (1 + _WIDTH_COST * width**2 + again)
    if written := y * y_bytes(weights, rows) * tiling.splits:
        excess = max(0, written / (tiles(weights) if tiling.combines else 1) / gpu.l2_bytes / _ROOM - 1)
        # Beside weights that leave L2 first, y leaves it in no order, at twice the cost.
        spilled = written * (min(excess, 1) if tiling.combines else min(excess, 2) * loss if once else 1)
        dram_bytes, tail = dram_bytes + spilled, tail + spilled / gpu.bytes_per_clock / gpu.sms
    if tiling.combines:
        sm_clocks, tail = sm_clocks + written / _COMBINED_BYTES, tail + _LAST_SWEEP_CLOCKS
    return (sm_clocks**4 + (dram_bytes / gpu.bytes_per_clock) ** 4) ** 0.25 / gpu.sms + tail


def _waves(weights: Projection, tiling: Tiling, rows: float, gpu: Gpu) -> float:
    return weights.experts * max(min(rows, 1), rows / tiling.tile_n) * tiles(weights) / gpu.sms


def schedule_matmul(weights: Projection, tilings: Tilings, rows: float, gpu: Gpu) -> tuple[Tiling, bool]:
    choices = product(tilings, (True, False))
    return min(choices, key=lambda each: _clocks(gpu, weights, None, rows, each[0], each[1], y=True))


def schedule_tiles(
    problem: LayerProblem, kernels: Kernels, rows: float, gpu: Gpu, is_shard: bool
) -> Schedule:
    w13, w2, precision, has_y = problem.w13, problem.w2, tile_precision(problem), not problem.arrival.batched

    def clocks(choice: tuple[Tiling, Tiling, tuple[bool, bool]]) -> float:
        up, down, (up_once, down_once) = choice
        if down.combines and (is_shard or not down_once):  # a shard's tokens would be mostly empty
            return math.inf
        first = _clocks(gpu, w13, precision, rows, up, up_once, y=False)
        return first + _clocks(gpu, w2, precision, rows, down, down_once, has_y)

    policies = (True, True), (True, False), (False, False)
    up, down, (once, down_once) = min(product(kernels.up_tilings, kernels.down_tilings, policies), key=clocks)
    y, waves = y_bytes(w2, rows) / gpu.l2_bytes, _waves(w13, up, rows, gpu)
    sweeps = y / tiles(w2) / _SWEEP * down.combines  # that one tile of every expert would fill
    is_plain = not is_decoded(w2, precision)
    # Long fetches wait in L2, where y and the guessed weights evict them. Two stages still saturate DRAM.
    is_exposed = gpu.wants_long_fetches and is_plain
    crowded = down_once and is_exposed and y > _CROWD
    is_heavy = sweeps > 1 and is_plain and 2 * rows > _HEAVY_Y * w2.k * w2.dtype.itemsize
    return Schedule(
        up,
        down,
        overlap=waves <= _OVERLAP_WAVES,
        guess_first_tile=once,
        weights_read_once=once,
        discard_scratch=once and y * (1 + w2.k / w2.n) >= _DISCARDED and (down.combines or y <= 1),
        up_stages_in_flight=2 * (once and is_exposed and waves >= _BUSY_WAVES),
        down_stages_in_flight=1 if is_heavy else 2 * (crowded or sweeps > _FULL_SWEEP),
        down_keeps_weights=once and not down_once,
        sweep_width=max(1, round(1 / sweeps)) if sweeps else 0,
    )


def shared_sms(problem: LayerProblem, chosen: Schedule, tokens: int, rows: float, gpu: Gpu) -> int:
    """Those that up leaves to a shared expert's few tiles, if down then uses them or they cost little."""
    if (shared := shared_layer(problem)) is None or isinstance(up := chosen.up, Gemv):
        return 0
    count = ceil_div(tokens, shared_tilings(shared)[0].tile_n) * tiles(shared.w13)
    is_cheap = chosen.overlap or count * _waves(problem.w13, up, rows, gpu) <= gpu.sms
    return count if count <= _SHARED_SHARE * gpu.sms and is_cheap else 0
