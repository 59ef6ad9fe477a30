"""The layer: choose, sort, up, down and combine, with a rounding pass before each GEMM that runs in fp8."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..activation import IDENTITY
from ..backend import LayerCall, LayerProblem
from ..workspace import workspace_bytes
from .chip import Chip
from .combine import combine
from .gemm import Projection
from .launch import Launch, ceil_div
from .plan import ENTRY, sort_pairs, table_entries
from .quantize import quantize
from .routing import Choice, choose
from .tiles import Tile, busy_tiles, token_tile

FP8 = torch.float8_e4m3fn
_ALIGNMENT = 128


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
    scales: torch.Tensor  # of the fp8 tokens, later of the fp8 rows of `hidden`
    table: torch.Tensor
    hidden: torch.Tensor  # by row; rounded to fp8 in place
    outputs: torch.Tensor  # by pair; holds the fp8 tokens until the second GEMM


class Layer:
    def __init__(self, problem: LayerProblem, chip: Chip) -> None:
        self.problem, self.chip = problem, chip
        may_round = chip.has_fp8 and problem.precision != "16bit"
        self.up_dtype, self.down_dtype = (
            FP8 if may_round and weights.format == "fp8" else problem.dtype
            for weights in (problem.w13, problem.w2)
        )
        self.up = Projection(problem.w13, problem.activation, self.up_dtype, chip)
        self.down = Projection(problem.w2, IDENTITY, self.down_dtype, chip)

    def describe(self, tokens: int) -> str:
        routing = self.problem.routing
        schedule = self._schedule(max(tokens, 1), routing.experts if routing else self.problem.w2.experts)
        up, down = (str(dtype).removeprefix("torch.") for dtype in (self.up_dtype, self.down_dtype))
        return f"up {schedule.up.describe()} on {up}, down {schedule.down.describe()} on {down}"

    def __call__(self, call: LayerCall) -> None:
        for launch in self.launches(call):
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

    def _scratch(self, call: LayerCall, entries: int) -> Scratch | None:
        """None if these tokens need more than the workspace's bound, as float32 rows can."""
        problem, tokens = self.problem, len(call.x)
        pairs = tokens * problem.top_k
        parts = (
            (torch.int32, pairs, 1),
            (torch.float32, pairs, 1),
            (torch.int32, pairs, 1),
            (torch.float32, pairs, 1),
            (torch.int32, entries, ENTRY.value),
            (problem.dtype, pairs, problem.w2.k),
            (problem.dtype, pairs, problem.w2.n),
        )
        sizes = (
            ceil_div(dtype.itemsize * rows * width, _ALIGNMENT) * _ALIGNMENT for dtype, rows, width in parts
        )
        *starts, needed = itertools.accumulate(sizes, initial=0)
        memory = call.workspace
        bound = workspace_bytes(call.w13, call.w2, tokens, problem.top_k) if memory is None else len(memory)
        if needed > bound and tokens > 1:
            return None
        if memory is None or needed > bound:
            memory = torch.empty(needed, dtype=torch.uint8, device=call.x.device)
        typed = {dtype: memory[:needed].view(dtype) for dtype in {torch.int32, torch.float32, problem.dtype}}
        return Scratch(
            *(
                typed[dtype].as_strided(
                    (rows, width), (width, 1), (memory.storage_offset() + start) // dtype.itemsize
                )
                for (dtype, rows, width), start in zip(parts, starts, strict=True)
            )
        )

    def launches(self, call: LayerCall) -> Iterator[Launch]:
        problem, chip, experts = self.problem, self.chip, self.problem.w2.experts
        schedule = self._schedule(
            len(call.x), experts if call.expert_map is None else len(call.expert_map) or 1
        )
        scratch = self._scratch(call, schedule.entries)
        if scratch is None:
            for half in _halves(call):
                yield from self.launches(half)
            return
        ids, weights, order, scales, table, hidden, outputs = scratch

        if schedule.sort:
            yield choose(problem, call, Choice(ids, weights, None, None), chip)
            yield sort_pairs(ids, order, table, experts, schedule.up.tokens)
        else:
            yield choose(problem, call, Choice(ids, weights, order, table), chip)

        x = call.x
        if self.up_dtype == FP8:
            x = outputs.view(-1).view(FP8)[: x.numel()].view(x.shape)
            # A static scale describes the weighted token, but tokens are rounded before they are weighted.
            yield quantize(call.x, None if problem.weight_input else call.w13.input_scale, x, scales, chip)
        yield self.up.launch(
            schedule.up,
            x,
            call.w13,
            hidden,
            table,
            order=order,
            gather=problem.top_k,
            token_scales=scales if self.up_dtype == FP8 else None,
            pair_weights=weights if problem.weight_input else None,
        )

        rows = hidden
        if self.down_dtype == FP8:
            rows = hidden.view(FP8)
            yield quantize(hidden, call.w2.input_scale, rows, scales, chip)
        yield self.down.launch(
            schedule.down,
            rows,
            call.w2,
            outputs,
            table,
            order=order,
            token_scales=scales if self.down_dtype == FP8 else None,
        )
        yield combine(outputs, ids, None if problem.weight_input else weights, call.out, experts, chip)


def _halves(call: LayerCall) -> Iterator[LayerCall]:
    middle = len(call.x) // 2
    tensors = {name: getattr(call, name) for name in ("x", "out", "logits", "weights", "ids")}
    for half in (slice(middle), slice(middle, None)):
        yield dataclasses.replace(call, **{name: t[half] for name, t in tensors.items() if t is not None})
