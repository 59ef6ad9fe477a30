"""The layer: choose, sort, up, down and combine, with a rounding pass before each GEMM on 8-bit rows."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..common.checks import dtype_name
from ..common.memory import ceil_div
from ..spec.activation import IDENTITY
from ..spec.family import Stacks
from ..spec.problems import LayerProblem
from ..spec.projection import Projection
from ..spec.tokens import Chosen, Scored
from ..spec.workspace import workspace_bytes
from .chip import Chip
from .combine import combine
from .gemm import Gemm
from .launch import Launch
from .plan import ENTRY, sort_pairs, table_entries
from .quantize import quantize
from .routing import Choice, choose
from .tiles import MIN_DEPTH, Tile, busy_tiles, token_tile

_MAX_INT8_COLUMNS = 2**31 // (127 * 128)  # whose sum fits int32
_ALIGNMENT = 128
Memory = torch.Tensor | None


class Schedule(NamedTuple):
    up: Tile
    down: Tile  # of as many tokens
    sort: bool  # else every pair is a tile of its own
    entries: int


class Scratch(NamedTuple):
    """A pair is one slot of one token. Rows are the pairs sorted by expert."""

    ids: torch.Tensor  # by pair
    weights: torch.Tensor  # by pair
    order: torch.Tensor  # the pair of each row
    scales: torch.Tensor  # of the 8-bit tokens, later of the 8-bit rows of `hidden`
    table: torch.Tensor
    hidden: torch.Tensor  # by row; rounded to 8 bits in place
    outputs: torch.Tensor  # by pair; holds the 8-bit tokens until the second GEMM


def _input_dtype(problem: LayerProblem, weights: Projection, chip: Chip) -> torch.dtype:
    """What a GEMM's input is rounded to. Group scales then multiply the sums, so a group must fill an MMA."""
    precision = problem.input_precision(weights)
    if precision == "fp8" and chip.has_fp8 and (not weights.traits.group_scale or weights.group >= MIN_DEPTH):
        return torch.float8_e4m3fn
    return torch.int8 if precision == "int8" and weights.k <= _MAX_INT8_COLUMNS else problem.dtype


class Layer:
    def __init__(self, problem: LayerProblem, chip: Chip) -> None:
        self.problem, self.chip = problem, chip
        self.up_dtype, self.down_dtype = (_input_dtype(problem, w, chip) for w in (problem.w13, problem.w2))
        self.up = Gemm(problem.w13, problem.activation, self.up_dtype, chip)
        self.down = Gemm(problem.w2, IDENTITY, self.down_dtype, chip)

    def describe(self, tokens: int) -> str:
        routing = self.problem.routing
        schedule = self._schedule(max(tokens, 1), routing.experts if routing else self.problem.w2.experts)
        up, down = dtype_name(self.up_dtype), dtype_name(self.down_dtype)
        return f"up {schedule.up.describe()} on {up}, down {schedule.down.describe()} on {down}"

    def __call__(self, tokens: Scored | Chosen, stacks: Stacks, out: torch.Tensor, workspace: Memory) -> None:
        for launch in self.launches(tokens, stacks, out, workspace):
            launch.run(self.chip)

    def _schedule(self, tokens: int, choices: int) -> Schedule:
        """Tokens choose among `choices` experts, of which only some may be local."""
        problem, experts = self.problem, self.problem.w2.experts
        pairs = tokens * problem.top_k
        height = token_tile(pairs, choices, batch_invariant=problem.batch_invariant)
        height = min(height, self.up.tallest(pairs / choices), self.down.tallest(pairs / choices))
        busy = None if problem.batch_invariant else busy_tiles(pairs * experts // choices, experts, height)
        sort = tokens > 1 and 16 * pairs > choices  # else few pairs share an expert
        entries = table_entries(pairs, experts, height) if sort else pairs
        return Schedule(self.up.tile(height, busy), self.down.tile(height, busy), sort, entries)

    def _scratch(self, tokens: int, entries: int, memory: Memory) -> Scratch | None:
        """None if these tokens need more than the workspace's bound, as float32 rows can."""
        problem, pairs = self.problem, tokens * self.problem.top_k
        parts = (
            (torch.int32, pairs, 1),
            (torch.float32, pairs, 1),
            (torch.int32, pairs, 1),
            (torch.float32, pairs, 1),
            (torch.int32, entries, ENTRY.value),
            (problem.dtype, pairs, problem.w2.k),
            (problem.dtype, pairs, problem.w2.n),
        )
        sizes = (ceil_div(kind.itemsize * rows * n, _ALIGNMENT) * _ALIGNMENT for kind, rows, n in parts)
        *starts, needed = itertools.accumulate(sizes, initial=0)
        promised = workspace_bytes(problem.w13, problem.w2, tokens, problem.top_k)
        bound = promised if memory is None else len(memory)
        if needed > bound and tokens > 1:
            return None
        if memory is None or needed > bound:
            memory = torch.empty(needed, dtype=torch.uint8, device=problem.device)
        typed = {dtype: memory[:needed].view(dtype) for dtype in {torch.int32, torch.float32, problem.dtype}}
        offsets = (memory.storage_offset() + start for start in starts)
        views = zip(parts, offsets, strict=True)
        return Scratch(*(typed[t].as_strided((m, n), (n, 1), at // t.itemsize) for (t, m, n), at in views))

    def launches(
        self, tokens: Scored | Chosen, stacks: Stacks, out: torch.Tensor, workspace: Memory = None
    ) -> Iterator[Launch]:
        problem, chip, experts, (w13, w2) = self.problem, self.chip, self.problem.w2.experts, stacks
        schedule = self._schedule(len(out), experts if tokens.expert_map is None else len(tokens.expert_map))
        if (scratch := self._scratch(len(out), schedule.entries, workspace)) is None:
            for half in (slice(len(out) // 2), slice(len(out) // 2, None)):
                yield from self.launches(tokens.rows(half), stacks, out[half], workspace)
            return
        ids, weights, order, scales, table, hidden, outputs = scratch

        if schedule.sort:
            yield choose(problem, tokens, Choice(ids, weights, None, None), chip)
            yield sort_pairs(ids, order, table, experts, schedule.up.tokens)
        else:
            yield choose(problem, tokens, Choice(ids, weights, order, table), chip)

        x = tokens.x
        if self.up_dtype != problem.dtype:
            x = outputs.view(-1).view(self.up_dtype)[: x.numel()].view(x.shape)
            # A static scale describes the weighted token, but tokens are rounded before they are weighted.
            yield quantize(tokens.x, None if problem.weight_input else w13.input_scale, x, scales, chip)
        yield self.up.launch(
            schedule.up,
            x,
            w13,
            hidden,
            table,
            order=order,
            gather=problem.top_k,
            token_scales=scales if self.up_dtype != problem.dtype else None,
            pair_weights=weights if problem.weight_input else None,
        )

        rows = hidden
        if self.down_dtype != problem.dtype:
            rows = hidden.view(self.down_dtype)
            yield quantize(hidden, w2.input_scale, rows, scales, chip)
        row_scales = scales if self.down_dtype != problem.dtype else None
        yield self.down.launch(schedule.down, rows, w2, outputs, table, order=order, token_scales=row_scales)
        yield combine(
            outputs, ids, None if problem.weight_input else weights, out, experts, tokens.norm, chip
        )
