"""The GEMV kernels of `csrc/gemv/`, for a few tokens: their shape and their shared memory."""

import functools
import math
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from ..common.memory import ceil_div
from ..jit import args
from ..spec.problems import LayerProblem
from ..spec.projection import Projection
from .chips import HOPPER, Chip
from .specs import is_transposed

WARPS = args.constant("kGemvWarps")
_STRIP = 16  # the weight rows of one MMA
_UNIT_BYTES = 64  # of a row's codes, which its four lanes read at once
_TURNS = args.constant("kGemvTurns")
_MAX_TOKENS = 4  # with all experts, tiles are as fast from 5 on
_MAX_SHARD_TOKENS = args.constant("kGemvTokens")
_MAX_PAIRS = args.constant("kGemvPairs")
_MAX_ROUND_PAIRS = 32  # a lane describes each
_ROUND_ROOM = 2.5  # times the pairs that a shard expects, which come in clumps if routing is by groups
SHORT_UNROLL, _LONG_UNROLL = 2, 4  # long turns take fewer instructions, and twice the memory
_TASK_TURNS = 1.1  # what starting a task and keeping its sums cost, in turns
_SHARD_TASKS, _SHARD_TASK_UNITS = 8, 8  # for each CTA and expert, unless they would be shorter than this
_LONG_INPUT_BYTES = 100 << 10  # that fit beside rings of long turns
_SMALL_CHIP_KB = 128  # below this, rings crowd out tokens, and memory is too slow to need long ones
_RESERVED_BYTES = 7 << 10  # by the driver, and for the routing and alignment


def _unit_k(weights: Projection) -> int:
    return _UNIT_BYTES * weights.traits.packing // weights.dtype.itemsize


def input_stride(weights: Projection) -> int:
    """Bytes between rows. Padding, here and below, spreads them over the banks."""
    return 2 * ceil_div(weights.k, _unit_k(weights)) * _unit_k(weights) + 16


def token_stride(problem: LayerProblem) -> int:
    """Of up's rows, which hold any scales too, and which a shared expert also reads."""
    group = problem.arrival.fp8_group
    scales = ceil_div(ceil_div(problem.w13.k, group), 32) * 128 if group else 0
    return max(input_stride(layer.w13) for layer in (problem, problem.shared) if layer) + scales


class Memory(NamedTuple):
    """As `GemvMemory` in `csrc/gemv/args.hpp`."""

    ring_bytes: int
    input: int
    partials: int
    shared_input: int
    shared_partials: int
    size: int


@dataclass(frozen=True)
class Gemv:
    unroll: int  # the units in a turn
    splits: int  # parts that K is cut into, for different warps
    shard: bool = False  # it passes over other ranks' pairs, and so has room for more tokens

    @property
    def partial_stride(self) -> int:
        """Floats between the sums of one strip and pair, and the next."""
        return _STRIP * self.splits + 1

    def suits(self, weights: Projection) -> bool:
        """Whether it can be built for them: every split has work."""
        return 1 <= self.splits <= min(ceil_div(weights.k, self.unroll * _unit_k(weights)), WARPS)

    def ring_bytes(self, weights: Projection) -> int:
        """Of a warp. Each unit of a strip may be padded to 128 bytes."""
        unit = 2 * weights.data_shape[-1] if weights.traits.repacking else _STRIP * _UNIT_BYTES
        return _TURNS * self.unroll * ceil_div(unit, 128) * 128

    def terms_bytes(self, weights: Projection) -> int:
        """The most that `Turns` in `csrc/gemv/stream.cuh` takes."""
        words = (self.unroll if weights.block else weights.traits.is_quantized) + bool(weights.bias_dtype)
        return WARPS * _TURNS * (48 + 4 * _STRIP * words)

    def partial_bytes(self, weights: Projection, pairs: int, sms: int) -> int:
        strips = ceil_div(weights.n // _STRIP, sms) + 1  # the most that a CTA touches
        return 4 * strips * pairs * self.partial_stride


def can_read(weights: Projection) -> bool:
    unit = _unit_k(weights)
    whole_units = weights.k % unit == 0 or weights.traits.repacking is not None  # which pads
    whole_blocks = weights.block is None or weights.block[1] % unit == 0
    return whole_units and whole_blocks and weights.n % _STRIP == 0 and not is_transposed(weights)


def is_paired(chip: Chip, problem: LayerProblem) -> bool:
    """Whether down starts beside up, which pays where it is slow to decode, and its rings hold much of it."""
    w2, has_room = problem.w2, chip == HOPPER and not problem.shared and not problem.lora_rank
    units = ceil_div(w2.n // _STRIP, chip.sms) * problem.top_k * ceil_div(w2.k, _unit_k(w2))
    return has_room and bool(w2.traits.repacking) and units <= 2 * WARPS * _TURNS * SHORT_UNROLL


def _unroll(chip: Chip, weights: Projection) -> int:
    if chip.shared_kb < _SMALL_CHIP_KB and weights.traits.packing > 1:
        return 1  # wider formats are copied two units at a time
    return _LONG_UNROLL if chip == HOPPER and not weights.traits.repacking else SHORT_UNROLL


def choose(chip: Chip, weights: Projection, top_k: int, down: bool) -> tuple[Gemv, Gemv]:
    """K is cut so that one token takes the fewest turns. The second is for a shard, where a single expert
    must already keep most warps busy, and more rows of input need room."""
    strips, units = weights.n // _STRIP, ceil_div(weights.k, _unit_k(weights))
    unroll = _unroll(chip, weights)

    def items(visits: int) -> int:
        return ceil_div(strips, chip.sms) * visits if down else ceil_div(strips * visits, chip.sms)

    def turns(splits: int) -> float:
        return ceil_div(items(top_k) * splits, WARPS) * (ceil_div(units, splits * unroll) + _TASK_TURNS)

    splits = min(range(1, min(ceil_div(units, unroll), WARPS) + 1), key=turns)
    finer = max(splits, min(ceil_div(_SHARD_TASKS, items(1)), ceil_div(units, _SHARD_TASK_UNITS)))
    rows = _ROUND_ROOM * top_k if down else _MAX_SHARD_TOKENS
    has_room = rows * input_stride(weights) <= _LONG_INPUT_BYTES
    return Gemv(unroll, splits), Gemv(unroll if has_room else min(unroll, SHORT_UNROLL), finer, shard=True)


def for_shared(chip: Chip, shared: LayerProblem) -> tuple[Gemv, Gemv]:
    """Up and down of a shared expert."""
    return choose(chip, shared.w13, 1, down=False)[0], choose(chip, shared.w2, 1, down=True)[0]


@dataclass(frozen=True)
class Call:
    """Of both GEMVs. `share` of all experts are local."""

    chip: Chip
    problem: LayerProblem
    up: Gemv
    down: Gemv
    tokens: int
    sms: int
    share: float = 1.0

    @property
    def round_pairs(self) -> int:
        """The local pairs that are served at once. If more come, they take another round."""
        pairs = self.tokens * self.problem.top_k
        room = max(self.problem.top_k, math.ceil(_ROUND_ROOM * self.share * pairs))
        return min(pairs, room) if self.up.shard else pairs

    def _parts(self, down: bool) -> list[tuple[Gemv, Projection]]:
        """What the kernel of up, or of down, runs: the routed experts, then any shared expert."""
        layers = [(self.problem, self.up, self.down)]
        if (shared := self.problem.shared) is not None:
            layers.append((shared, *for_shared(self.chip, shared)))
        return [(second, layer.w2) if down else (first, layer.w13) for layer, first, second in layers]

    def _memory(self, down: bool) -> Memory:
        (gemv, weights), *shared = parts = self._parts(down)
        ring, tokens, pairs = max(each.ring_bytes(its) for each, its in parts), self.tokens, self.round_pairs
        if not all(its.traits.repacking for _, its in parts):  # swizzled rows start on a multiple
            ring = ceil_div(ring, 1024) * 1024
        inputs = pairs * input_stride(weights) if down else tokens * token_stride(self.problem)
        # In up, a shared expert reads the routed experts' tokens.
        shared_inputs = sum(tokens * input_stride(its) for _, its in shared) if down else 0
        partials = gemv.partial_bytes(weights, pairs, self.sms)
        shared_partials = sum(each.partial_bytes(its, tokens, self.sms) for each, its in shared)
        sizes = WARPS * ring, inputs, partials, shared_inputs, shared_partials
        return Memory(ring, *accumulate(ceil_div(size, 16) * 16 for size in sizes))

    @functools.cached_property
    def memory(self) -> tuple[Memory, Memory]:
        """Of up and down."""
        return self._memory(down=False), self._memory(down=True)

    def fits(self) -> bool:
        terms = (sum(gemv.terms_bytes(its) for gemv, its in self._parts(down)) for down in (False, True))
        most = max(memory.size + its for memory, its in zip(self.memory, terms, strict=True))
        has_room = most + _RESERVED_BYTES <= self.chip.shared_kb << 10
        tokens = _MAX_SHARD_TOKENS if self.up.shard else _MAX_TOKENS
        has_lanes = self.tokens * self.problem.top_k <= _MAX_PAIRS and self.round_pairs <= _MAX_ROUND_PAIRS
        return self.tokens <= tokens and has_lanes and has_room
