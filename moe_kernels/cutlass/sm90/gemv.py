"""The GEMV kernels of `csrc/sm90/gemv.cuh`, for a few tokens: their shape and their shared memory."""

from dataclasses import dataclass

from ...common.memory import ceil_div
from ...jit import args
from ...spec.projection import Projection
from ..specs import is_transposed

WARPS = args.constant("kGemvWarps")
_STRIP = 16  # the weight rows of one MMA
_UNIT_BYTES = 64  # of a row's codes, which its four lanes load at once
_SMS = 132  # what K is split for; a smaller chip only takes more rounds
_SHARED_BYTES = 128 << 10  # L1 has the rest, and holds the loads in flight
_MAX_TOKENS = 4  # from five on, tiles are as fast
_MAX_PAIRS = 32  # a lane describes each
_UNROLL, _DECODED_UNROLL, _MAX_BYTEWISE_UNROLL = 8, 4, 6  # decoding needs some of the registers
_TASK_ROUNDS = 0.1  # what starting a task and keeping its sums cost, in rounds of loads


def _unit_k(weights: Projection) -> int:
    return _UNIT_BYTES * weights.traits.packing // weights.dtype.itemsize


@dataclass(frozen=True)
class Gemv:
    unroll: int  # 16-byte loads in flight for each lane and row
    splits: int  # parts that K is cut into, for different warps

    def input_stride(self, weights: Projection) -> int:
        """Bytes between rows of tokens. The padding, here and below, spreads them over the banks."""
        return 2 * ceil_div(weights.k, _unit_k(weights)) * _unit_k(weights) + 16

    @property
    def partial_stride(self) -> int:
        """Floats between the sums of one strip and pair, and the next."""
        return _STRIP * self.splits + 1

    def shared_bytes(self, weights: Projection, input_rows: int, pairs: int, sms: int) -> int:
        strips = ceil_div(weights.n // _STRIP, sms) + 1  # the most that a CTA touches
        return input_rows * self.input_stride(weights) + 4 * strips * pairs * self.partial_stride


def can_read(weights: Projection) -> bool:
    unit = _unit_k(weights)
    whole_units = weights.k % unit == 0 or weights.traits.repacking is not None  # which pads
    whole_blocks = weights.block is None or weights.block[1] % unit == 0
    return whole_units and whole_blocks and weights.n % _STRIP == 0 and not is_transposed(weights)


def choose(weights: Projection, top_k: int, down: bool) -> Gemv:
    """K is cut so that one token takes the fewest rounds of loads."""
    format, strips = weights.traits, weights.n // _STRIP
    unroll = _DECODED_UNROLL if format.is_quantized else _UNROLL
    items = ceil_div(strips, _SMS) * top_k if down else ceil_div(strips * top_k, _SMS)

    def loads(unroll: int) -> int:
        return ceil_div(weights.k, unroll * _unit_k(weights))

    # Down can make one round before up has ended, so a little more is worth fitting into it.
    bytewise = format.is_quantized and format.packing == 1
    if down and bytewise and items * loads(_MAX_BYTEWISE_UNROLL) <= WARPS < items * loads(unroll):
        unroll = _MAX_BYTEWISE_UNROLL

    def rounds(splits: int) -> float:
        return ceil_div(items * splits, WARPS) * (ceil_div(loads(unroll), splits) + _TASK_ROUNDS)

    return Gemv(unroll, min(range(1, min(loads(unroll), WARPS) + 1), key=rounds))


def fits(tokens: int, top_k: int, shared_bytes: tuple[int, int]) -> bool:
    return tokens <= _MAX_TOKENS and tokens * top_k <= _MAX_PAIRS and max(shared_bytes) <= _SHARED_BYTES
