"""The grouped GEMM. A program multiplies one tile of an expert's tokens by one tile of its weight rows."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..common.memory import ceil_div
from ..spec.activation import Activation
from ..spec.projection import Projection
from ..spec.weights import ExpertWeights
from .activation import activate, activate_gated
from .chip import Chip
from .decode import decode
from .launch import Launch, as_constant, follow_predecessor
from .numerics import dot, narrow, widen
from .plan import ENTRY
from .tiles import Tile, choose_tile, sums_in_steps, tallest_tile

_BAND = tl.constexpr(16)  # token tiles that pass over the weights together, and share them in L2
_RUN = tl.constexpr(8)  # gate rows, then as many up rows: an MMA gives rows 8 apart to one thread


class Matrices(NamedTuple):
    """A `Projection` as a constant of the kernel. Strides count elements of the stored type."""

    codes: str
    packing: int
    group_scale: str  # empty if there is none
    experts: int
    n: int
    k: int
    expert_stride: int
    row_stride: int
    column_stride: int
    interleaved: bool
    block_rows: int  # the rows and columns under one block scale; N and K if there are none
    block_columns: int
    precision: str  # tl.dot's; "tf32" also widens both operands to float32
    sums_in_steps: bool


@triton.jit
def _weight_rows(
    part: tl.tensor, W: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rows of this part of N, and which of them exist."""
    lane = tl.arange(0, ROWS)
    if GATED and not W.interleaved:
        channel = part * (ROWS // 2) + lane // (2 * _RUN) * _RUN + lane % _RUN
        row = channel + lane // _RUN % 2 * (W.n // 2)
        real = channel < W.n // 2
    else:
        row = part * ROWS + lane
        real = row < W.n
    if W.n % ROWS == 0:
        real = tl.full((ROWS,), True, tl.int1)
    return row, real


@triton.jit
def _split_gate_and_up(sums: tl.tensor, W: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    TOKENS: tl.constexpr = sums.shape[0]
    CHANNELS: tl.constexpr = sums.shape[1] // 2
    if not W.interleaved:
        sums = sums.reshape(TOKENS, CHANNELS // _RUN, 2, _RUN).permute(0, 1, 3, 2)
    return sums.reshape(TOKENS, CHANNELS, 2).split()


@triton.jit
def _load_columns(
    rows: tl.tensor,
    real: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    STRIDE: tl.constexpr,
    COUNT: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """`COUNT` columns from `start` of the rows at these pointers; zero from `end` on, if `RAGGED`."""
    column = tl.arange(0, COUNT)[None, :]
    mask = real[:, None]
    if RAGGED:
        mask &= column < end - start
    pointers = rows[:, None] + column.to(tl.int64) * STRIDE
    return tl.load(pointers + tl.cast(start, tl.int64) * STRIDE, mask, 0.0)


@triton.jit
def _multiply(
    tokens: tl.tensor,
    live: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    real: tl.tensor,
    W: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Sums `[tokens, rows]` over K. The arguments point to the start of each row; `live` and `real` mask."""
    DEPTH: tl.constexpr = TILE.depth
    DTYPE: tl.constexpr = tl.float32 if W.precision == "tf32" else tokens.dtype.element_ty
    PRECISION: tl.constexpr = W.precision
    GROUPED: tl.constexpr = W.group_scale != ""
    # A block's float scale multiplies the sum of each step, so no step may cross a block's edge.
    SCALED_STEPS: tl.constexpr = not GROUPED and scales is not None
    SPAN: tl.constexpr = W.block_columns if SCALED_STEPS else W.k
    SPAN_STEPS: tl.constexpr = (SPAN + DEPTH - 1) // DEPTH
    STEPS: tl.constexpr = W.k // SPAN * SPAN_STEPS + (W.k % SPAN + DEPTH - 1) // DEPTH
    RAGGED: tl.constexpr = SPAN % DEPTH != 0 or W.k % DEPTH != 0

    left, right = (real, live) if TILE.weights_first else (live, real)
    sums = tl.zeros((left.shape[0], right.shape[0]), tl.float32)
    if SCALED_STEPS:
        scale = tl.load(scales, real, 0.0)
    for step in range(STEPS):
        if not SCALED_STEPS or SPAN % DEPTH == 0:
            start = step * DEPTH
            end = W.k
        else:
            start = step // SPAN_STEPS * SPAN + step % SPAN_STEPS * DEPTH
            end = tl.minimum((step // SPAN_STEPS + 1) * SPAN, W.k)
        x = _load_columns(tokens, live, start, end, 1, DEPTH, RAGGED)
        if GROUPED:
            CODES: tl.constexpr = DEPTH // W.packing  # elements of a step's data
            GROUPS: tl.constexpr = DEPTH // W.block_columns
            w = _load_columns(data, real, step * CODES, W.k // W.packing, W.column_stride, CODES, RAGGED)
            groups = _load_columns(scales, real, step * GROUPS, W.k // W.block_columns, 1, GROUPS, RAGGED)
            w = decode(w, groups, W, DTYPE)
        else:
            w = decode(_load_columns(data, real, start, end, W.column_stride, DEPTH, RAGGED), None, W, DTYPE)
        if x.dtype != DTYPE:
            x = widen(x)

        if SCALED_STEPS:
            # Triton does not prefetch what no dot reads, so the next scale is loaded a step early.
            upcoming = tl.load(scales + tl.minimum(step + 1, STEPS - 1) // SPAN_STEPS, real, 0.0)
            sums += dot(w, x, None, PRECISION) * scale[:, None]
            scale = upcoming
        elif W.sums_in_steps:
            sums += dot(w, x, None, PRECISION)
        elif TILE.weights_first:
            sums = dot(w, x, sums, PRECISION)
        else:
            sums = dot(x, w, sums, PRECISION)
    return tl.trans(sums) if TILE.weights_first else sums


@triton.jit(do_not_specialize=["entries"])
def _grouped_gemm(
    tokens: tl.tensor,
    token_scales: tl.tensor,
    pair_weights: tl.tensor,
    data: tl.tensor,
    block_scales: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    entries: int,
    TOKEN_STRIDE: tl.constexpr,
    GATHER: tl.constexpr,
    ROW_SCALES: tl.constexpr,
    W: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = (W.n + TILE.rows - 1) // TILE.rows
    WIDTH: tl.constexpr = W.n // 2 if ACTIVATION.gated else W.n
    COLUMNS: tl.constexpr = TILE.rows // 2 if ACTIVATION.gated else TILE.rows
    band_start = tl.program_id(0) // (_BAND * PARTS) * _BAND
    band_height = tl.minimum(entries - band_start, _BAND)
    in_band = tl.program_id(0) % (_BAND * PARTS)
    entry = table + (band_start + in_band % band_height) * ENTRY
    part = in_band // band_height

    follow_predecessor(CHAINED)
    expert = tl.load(entry).to(tl.int64)
    position = tl.load(entry + 1).to(tl.int64) + tl.arange(0, TILE.tokens)
    count = tl.load(entry + 2)
    if count <= 0:
        return
    live = tl.arange(0, TILE.tokens) < count
    source = position
    target = position
    if GATHER:
        pair = tl.load(order + position, live, 0)
        source = (pair // GATHER).to(tl.int64)
    elif order is not None:
        target = tl.load(order + position, live, 0).to(tl.int64)
    column = part * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    if order is None and expert == W.experts:  # rows after the last group
        zeros = narrow(tl.zeros((live.shape[0], COLUMNS), tl.float32), out.dtype.element_ty)
        tl.store(out + target[:, None] * WIDTH + column, zeros, live[:, None] & (column < WIDTH))
        return

    row, real = _weight_rows(part, W, ACTIVATION.gated, TILE.rows)
    scales = block_scales
    if block_scales is not None:
        GRID_ROWS: tl.constexpr = (W.n + W.block_rows - 1) // W.block_rows
        GRID_COLUMNS: tl.constexpr = (W.k + W.block_columns - 1) // W.block_columns
        scales = block_scales + (expert * GRID_ROWS + row // W.block_rows) * GRID_COLUMNS
    rows = data + expert * W.expert_stride + row.to(tl.int64) * W.row_stride
    sums = _multiply(tokens + source * TOKEN_STRIDE, live, rows, scales, real, W, TILE)

    if row_scales is not None:  # one for the expert, one for each half, or one for each row
        index = row % ROW_SCALES if W.interleaved else row // (W.n // ROW_SCALES)
        sums *= tl.load(row_scales + expert * ROW_SCALES + index, real, 0.0)[None, :]
    if token_scales is not None:
        sums *= tl.load(token_scales + source, live, 0.0)[:, None]
    if pair_weights is not None:
        sums *= tl.load(pair_weights + pair, live, 0.0)[:, None]
    if bias is not None:
        sums += widen(tl.load(bias + expert * W.n + row, real, 0.0))[None, :]
    if ACTIVATION.gated:
        gate, up = _split_gate_and_up(sums, W)
        result = activate_gated(gate, up, ACTIVATION)
    else:
        result = activate(sums, ACTIVATION)
    result = narrow(result, out.dtype.element_ty)
    tl.store(out + target[:, None] * WIDTH + column, result, live[:, None] & (column < WIDTH))


class Gemm:
    """One stack of weights and its activation, for tokens of one dtype on one chip."""

    def __init__(self, spec: Projection, activation: Activation, dtype: torch.dtype, chip: Chip) -> None:
        self.activation, self.chip = as_constant(activation), chip
        format = spec.traits
        # Such scales exceed fp16's range. tf32 holds both operands exactly.
        widened = format.group_scale == "e8m0" and dtype == torch.float16
        operand = torch.float32 if widened else dtype
        block = (1, format.group) if format.group_scale else spec.block or (spec.n, spec.k)
        codes = format.codes, format.packing, format.group_scale or ""
        layout = *spec.shape, *spec.strides, spec.interleaved, min(block[0], spec.n), min(block[1], spec.k)
        precision = "tf32" if widened else "ieee"
        self.matrices = Matrices._make((*codes, *layout, precision, sums_in_steps(spec, operand)))
        self.tallest = functools.partial(tallest_tile, spec, operand, chip)
        self.tile = functools.lru_cache(1024)(functools.partial(choose_tile, spec, operand, chip))

    def launch(
        self,
        tile: Tile,
        tokens: torch.Tensor,
        weights: ExpertWeights,
        out: torch.Tensor,
        table: torch.Tensor,
        *,
        order: torch.Tensor | None = None,
        gather: int = 0,
        token_scales: torch.Tensor | None = None,
        pair_weights: torch.Tensor | None = None,
    ) -> Launch:
        """Row i of the table is read from row i of `tokens` and written to row i of `out`.

        With an `order` it is written to row `order[i]`; or, if `gather` gives the slots of a token, read
        from row `order[i] // gather` and multiplied by `pair_weights[order[i]]`.
        """
        blocked = self.matrices.group_scale or weights.block is not None
        block_scales, row_scales = (weights.scale, weights.global_scale) if blocked else (None, weights.scale)
        matrices = self._readable(weights.data), self._readable(block_scales), row_scales, weights.bias
        tensors = tokens, token_scales, pair_weights, *matrices, out, table, order
        token_stride = self.matrices.k if token_scales is None else tokens.stride(0)
        scales_each = 0 if row_scales is None else row_scales.numel() // self.matrices.experts
        arguments = (
            *tensors,
            len(table),
            token_stride,
            gather,
            scales_each,
            self.matrices,
            self.activation,
            tile,
        )
        programs = len(table) * ceil_div(self.matrices.n, tile.rows)
        return Launch(_grouped_gemm, programs, arguments, tile.warps, tile.stages)

    def _readable(self, tensor: torch.Tensor | None) -> torch.Tensor | None:
        foreign = tensor is not None and tensor.dtype == torch.float8_e4m3fn and not self.chip.has_fp8
        return tensor.view(torch.uint8) if tensor is not None and foreign else tensor
